"""`sync` leaves the bits of `from_messages`, and reads little to get there."""

import pytest
from chatting import CARD, TOOLS, assistant, billing, chat, chat_model, tokens_read, user, with_template, writing
from erasing import bits, buffers, is_wiped
from tiny import bundled_tokenizer

from vestige import Context, LeftoverWarning
from vestige.core.conversation import as_json, with_arguments
from vestige.engine.storage import remainder

pytestmark = pytest.mark.filterwarnings("ignore::vestige.LeftoverWarning")

OLD = billing()
# Each new history, and how many messages it has in common with the old one at its start.
EDITS = {
    "new turn": ([*OLD, user("Thanks.")], 7),
    "last turns gone": (OLD[:5], 5),
    "deletion": ([*OLD[:2], *OLD[4:]], 2),
    "edit": ([*OLD[:5], user("How much is it?"), OLD[6]], 5),
    "argument": ([*OLD[:2], billing("none")[2], *OLD[3:]], 2),
    "compaction": ([OLD[0], user("So far: an order was renewed."), OLD[6]], 1),
    "swap": ([*OLD[:4], OLD[6], OLD[5], OLD[4]], 4),
    "system turn gone": (OLD[1:], 0),
}


@pytest.mark.parametrize("edit", EDITS)
def test_only_what_follows_the_first_changed_turn_is_read(edit):
    messages, unchanged = EDITS[edit]
    context = chat(OLD, TOOLS)
    handles, start = context.handles, [*(one.span.start for one in context.handles), len(context)][unchanged]
    with tokens_read() as sizes:
        receipt = context.sync(messages)
    assert bits(context) == bits(chat(messages, TOOLS))
    assert (receipt.checkpoint, receipt.tokens_replayed) == (start, len(context) - start) == (start, sum(sizes))
    assert (context.messages, context.handles[:unchanged]) == (messages, handles[:unchanged])


@pytest.mark.parametrize(
    "options", [{"checkpoint_spacing": 40, "checkpoint_interval": 64}, {"checkpoint_bytes": 0}, {"template": "qwen3_8"}]
)
def test_one_context_follows_any_run_of_edits(options):
    context = chat(OLD, **options)
    for messages, _ in EDITS.values():
        context.sync(messages)
        assert bits(context) == bits(chat(messages, **options))


def test_the_same_history_costs_nothing_in_any_clients_form():
    context = chat(OLD, TOOLS)
    handles = context.handles
    resent = [with_arguments(one, as_json) | {"content": one["content"] or None, "refusal": None} for one in OLD]
    with tokens_read() as sizes:
        receipt = context.sync(resent)
    assert (sizes, receipt.erased, receipt.leftovers, context.handles) == ([], (), (), handles)


def test_tools_stay_until_others_are_given():
    context = chat(OLD, TOOLS)
    context.sync(OLD[:2])
    assert context.tools == TOOLS
    context.sync(OLD[:2], tools=[])
    assert bits(context) == bits(chat(OLD[:2]))
    context.sync([])
    assert (context.ids, context.messages) == ([], [])


def test_a_template_that_rewrites_earlier_turns_is_read_again_from_the_rewritten_one():
    options = {"template": "qwen3", "thinking": True}
    first = [user("Hello."), assistant("Hi."), user("Which room?"), assistant("12.", reasoning_content="See notes.")]
    context = chat(first, **options)
    assert "See notes." in context.text
    start = context.handles[3].span.start
    assert context.sync([*first, user("Thanks.")]).checkpoint == start
    assert "See notes." not in context.text
    assert bits(context) == bits(chat([*first, user("Thanks.")], **options))
    context.sync(first)
    assert bits(context) == bits(chat(first, **options))


def test_a_reply_that_comes_back_as_text_is_read_as_the_tokenizer_splits_it():
    context = chat(OLD[:6], TOOLS)
    tokenizer, start = context._composer.renderer.tokenizer, len(context)
    spelt = [token for character in "About two days." for token in tokenizer.encode(character)]
    assert spelt != tokenizer.encode("About two days.")
    with writing(spelt):
        reply = context.generate(40)
    messages = [*OLD[:6], assistant(reply.text), user("Thanks.")]
    receipt = context.sync(messages)
    assert bits(context) == bits(chat(messages, TOOLS))
    assert (receipt.checkpoint, receipt.erased, receipt.leftovers, context.handles[6]) == (start, (), (), reply)
    # It is still known as the model's own.
    assert context.erase(context.handles[1]).replies_touched == (reply,)


def test_a_tool_call_that_comes_back_parsed_is_no_erasure():
    context = chat(OLD[:2], TOOLS, "qwen2_5")
    with writing(
        f'<tool_call>{{"name":"charge","arguments":{{"card":"{CARD}"}}}}</tool_call>', with_template("qwen2_5")
    ):
        reply = context.generate(99)
    receipt = context.sync(OLD[:4])
    assert bits(context) == bits(chat(OLD[:4], TOOLS, "qwen2_5"))
    assert (receipt.erased, receipt.leftovers, context.handles[2]) == ((), (), reply)


def test_a_deletion_is_reported_with_what_still_quotes_it():
    context = chat(OLD, TOOLS)
    span = context.handles[1].span
    with pytest.warns(LeftoverWarning, match=r"messages\[1\]\['tool_calls'\], messages\[2\]\['content'\]"):
        receipt = context.sync([OLD[0], *OLD[2:]])
    assert receipt.erased == (span,) and [one.message for one in receipt.leftovers] == [1, 2, 3]
    assert not context.sync([OLD[0], *OLD[5:]]).leftovers


def test_nothing_that_the_context_reaches_depends_on_what_was_taken_out():
    found = set()
    for card in (CARD, "5105 1051 0510 5100", "371449635398431 or else 30569309025904"):
        context = chat(billing(card), TOOLS)
        innocent = {id(tensor) for kept in context._state.checkpoints[:2] for tensor in kept.held}
        held = [tensor for tensor in buffers(context) if id(tensor) not in innocent]
        arrays = [array for segment in context._segments for array in segment.arrays]
        context.sync(billing("[card]"))
        assert all(map(is_wiped, held)) and not any(array.any() for array in arrays)
        skipped = [context._engine, context._composer.renderer]
        found.add(tuple(remainder(context, [], skip=skipped).digests.items()))
    assert len(found) == 1


def test_a_context_of_appends_and_cuts_becomes_the_history():
    context = Context(chat_model(), bundled_tokenizer())
    context.append("The PIN is 4821.", role="user")
    context.generate(3)
    context.append(" Plain text.")
    context.erase(range(3, 5), replies="keep")
    context.sync(OLD[5:])
    assert bits(context) == bits(Context.from_messages(chat_model(), bundled_tokenizer(), OLD[5:]))


def test_tokens_cut_out_of_a_message_do_not_come_back_with_its_own_messages():
    context = chat(OLD[:2], TOOLS)
    end = context.handles[1].span.stop
    context.erase(range(end - 22, end - 3))
    assert "42" not in context.text + str(context.messages)
    context.sync(context.messages)
    assert bits(context) == bits(chat([OLD[0], user("Renew it. My card is .")], TOOLS))


def test_a_sync_that_fails_in_the_model_has_still_erased():
    def fail(*_):
        raise MemoryError

    context = chat(OLD, TOOLS)
    with chat_model().lm_head.register_forward_hook(fail), pytest.raises(MemoryError):
        context.sync(billing("none"))
    assert "4242" not in context.text
    assert bits(context) == bits(chat(billing("none"), TOOLS))
