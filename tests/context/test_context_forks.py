"""Forks, and where checkpoints lie."""

import copy

import pytest
from chatting import CARD, TOOLS, assistant, billing, chat, user
from erasing import bits, buffers, is_wiped

from vestige import Context, VestigeError

pytestmark = pytest.mark.filterwarnings("ignore::vestige.LeftoverWarning")

TURNS = [(user, assistant)[at % 2](f"This is turn {at}.") for at in range(16)]


@pytest.mark.parametrize("fork", [Context.fork, copy.copy, copy.deepcopy])
@pytest.mark.parametrize("eraser", [0, 1])
def test_erasing_in_one_branch_leaves_the_other_whole(fork, eraser):
    trunk = chat(billing(), TOOLS)
    branches = [trunk, fork(trunk)]
    storages = [{tensor.untyped_storage().data_ptr() for tensor in buffers(one)} for one in branches]
    assert not storages[0] & storages[1]
    assert branches[1]._engine.model is trunk._engine.model

    branches.pop(eraser).erase_text(CARD)
    (other,) = branches
    assert (other.messages, bits(other)) == (billing(), bits(chat(billing(), TOOLS)))
    assert other.sync(billing()[:4]).tokens_replayed == 0, "its checkpoints were lost"
    assert bits(other) == bits(chat(billing()[:4], TOOLS))


def test_a_handle_names_its_turn_in_both_branches():
    trunk = chat(billing())
    handle, branch = trunk.handles[1], trunk.fork()
    branch.erase(handle)
    assert CARD in handle.text and handle not in branch.handles


def test_a_branch_taken_during_a_stream_goes_on_with_the_reply():
    trunk = chat(TURNS[:1])
    stream = trunk.stream(6, temperature=1.0)
    next(stream)
    branch = trunk.fork()
    list(stream)
    branch.generate(len(trunk) - len(branch), temperature=1.0)
    assert bits(branch) == bits(trunk)


def test_each_turn_has_a_checkpoint_unless_turns_share_a_call():
    context = chat(TURNS)
    starts = [handle.span.start for handle in context.handles]
    assert context.checkpoints == starts[1:]
    shared = chat(TURNS, checkpoint_spacing=40).checkpoints
    assert set(shared) < set(starts) and all(40 <= b - a < 60 for a, b in zip([0, *shared], shared, strict=False))


def test_an_unmarked_turn_after_a_generated_reply_is_erased_without_reading_the_reply_again():
    context = chat(TURNS[:1])
    context.generate(8)
    secret = context.append("The PIN is 4821.", role="user")
    start, last = secret.span.start, context.append("Thanks.", role="user")
    receipt = context.erase(secret)
    assert (receipt.checkpoint, receipt.tokens_replayed) == (start, len(last.span))


def test_older_checkpoints_spill_to_the_host_and_are_restored_and_wiped_there():
    size = chat(TURNS)._state.checkpoints[0].size
    context = chat(TURNS, checkpoint_bytes=3 * size, host_checkpoint_bytes=12 * size)
    kept = list(context._state.checkpoints)
    assert [one.spilled for one in kept] == [True] * 12 + [False] * 3

    context.save("context.safetensors")
    loaded = Context.load("context.safetensors", context._engine.model, context._composer.renderer.tokenizer)
    assert [one.spilled for one in loaded._state.checkpoints] == [one.spilled for one in kept]

    start = context.handles[4].span.start
    assert context.erase(context.handles[4]).checkpoint == start
    assert bits(context) == bits(chat([*TURNS[:4], *TURNS[5:]]))
    assert [all(map(is_wiped, one.held)) for one in kept] == [one.position > start for one in kept]


def test_both_budgets_hold_and_the_last_turns_keep_their_checkpoints():
    size = chat(TURNS)._state.checkpoints[0].size
    context = chat(TURNS, checkpoint_bytes=2 * size, host_checkpoint_bytes=5 * size)
    assert [one.spilled for one in context._state.checkpoints] == [True] * 5 + [False] * 2
    assert context.checkpoints[-2:] == [handle.span.start for handle in context.handles[-2:]]


@pytest.mark.parametrize("options", [{"checkpoint_spacing": 0}, {"host_checkpoint_bytes": -1}])
def test_bad_options_are_refused(options):
    with pytest.raises(VestigeError, match=next(iter(options))):
        chat(TURNS, **options)
