"""The ledger against a plain account of who has used each block."""

import random

import pytest
from vestige_vllm.ledger import Ledger


@pytest.mark.parametrize("seed", range(20))
def test_private_blocks_are_those_that_only_one_conversation_has_used(seed):
    rng, ledger, users = random.Random(seed), Ledger(most_entries=25), {}
    for _ in range(300):
        session, blocks = rng.choice([None, *"abcde"]), rng.sample(range(20), rng.randrange(4))
        step = rng.choice(("allocate", "hit", "hit", "forget"))
        if step == "allocate":
            ledger.reassign(ledger.key(session), blocks)
            users |= {block: {session} for block in blocks}
        elif step == "hit":
            ledger.share(ledger.key(session), blocks)
            users |= {block: users.get(block, set()) | {session} for block in blocks}
        elif session:
            assert ledger.release(ledger.key(session)) == sum({session} < own for own in users.values())
            users = {block: own - {session} for block, own in users.items()}
        for session in "abcde":
            assert ledger.private_blocks(ledger.key(session)) == sorted(b for b in users if users[b] == {session})
        assert ledger.is_full == (sum(len(own - {None}) for own in users.values()) > 25)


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
