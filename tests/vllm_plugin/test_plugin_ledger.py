"""The ledger against a plain account of who has used each block."""

import random

import pytest
from vestige_vllm.ledger import Ledger


@pytest.mark.parametrize("seed", range(20))
def test_private_blocks_are_those_that_only_one_conversation_has_used(seed):
    rng, ledger = random.Random(seed), Ledger(most_entries=25)
    users = {}  # By block: for each session, whether it is yet to be forgotten.

    def private(session):
        return sorted(block for block, own in users.items() if [one for one in own if own[one]] == [session])

    for _ in range(300):
        session, blocks = rng.choice([None, *"abcde"]), rng.sample(range(20), rng.randrange(4))
        key, step = ledger.key(session), rng.choice(("allocate", "hit", "hit", "hit", "forget", "forget", "drop"))
        if step == "allocate":
            ledger.reassign(key, blocks)
            users |= {block: {session: True} for block in blocks}
        elif step == "hit":
            ledger.share(key, blocks)
            users |= {block: users.get(block, {}) | {session: True} for block in blocks}
        elif session:
            users = {block: own for block, own in users.items() if block not in private(session)}
            shared = [own for own in users.values() if session in own]
            assert ledger.forget(key) == ledger.forget(key) == (len(shared), sum(None in own for own in shared))
            for own in shared:
                own[session] = False
                if step == "drop":
                    del own[session]
            if step == "drop":
                ledger.drop(key)
        for session in "abcde":
            assert ledger.private_blocks(ledger.key(session)) == private(session)
        assert ledger.is_full == (sum(len(own.keys() - {None}) for own in users.values()) > 25)


def test_a_dropped_conversation_is_unknown_if_its_receipt_would_miss_shared_blocks():
    ledger = Ledger(most_entries=1)
    alone, sharing, other = map(ledger.key, "abc")
    for key, block in ((alone, 1), (sharing, 2), (other, 2)):
        ledger.count_request(key, has_media=False)
        ledger.share(key, [block])
    ledger.drop(alone)
    ledger.drop(sharing)
    assert ledger.knows(alone) and not ledger.knows(sharing) and ledger.private_blocks(other) == [2]


def test_the_oldest_conversation_that_is_not_running_goes_first():
    ledger = Ledger(most_entries=1)
    a, b, c = map(ledger.key, "abc")
    for key in (a, b, c, a):
        ledger.share(key, [1])
    assert [ledger.oldest(running) for running in ([], [b], [a, b, c])] == [b, c, None]


def test_an_id_that_has_dropped_out_is_unknown_unless_it_has_blocks_and_its_media_are_remembered():
    ledger = Ledger(most_entries=10, most_ids=2)
    keys = picture, cached, *_ = list(map(ledger.key, "abcd"))
    for key in keys:
        ledger.count_request(key, has_media=key == picture)
    ledger.reassign(cached, [1])
    assert list(map(ledger.knows, keys)) == [False, True, True, True]
    assert list(map(ledger.had_media, keys)) == [True, False, False, False]
