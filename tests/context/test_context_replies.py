"""Streams, stop strings, sampling settings and continued replies."""

import copy
from itertools import islice

import pytest
import torch
from chatting import agent_tokenizer, assistant, chat, chat_model, templated, tokens_read, user, with_template, writing
from erasing import assert_matches_stock, bits
from transformers import GenerationConfig

from vestige import Context, VestigeError

ASKED = [user("Tell me about the order.")]
PROMPT = templated(agent_tokenizer(), ASKED, reply=True)
END = agent_tokenizer().eos_token_id


def written(context):
    return context.ids[len(PROMPT) : -2]


def stock_reply(model, seed, **settings):
    torch.manual_seed(seed)
    output = model.generate(torch.tensor([PROMPT]), max_new_tokens=10, eos_token_id=END, pad_token_id=0, **settings)
    return [token for token in output[0, len(PROMPT) :].tolist() if token != END]


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0.3},
        {"temperature": 1.5, "top_k": 4},
        {"temperature": 0.7, "top_p": 0.3},
        {"temperature": 1.0, "min_p": 0.4},
        {"temperature": 1.0, "typical_p": 0.2},
        {"repetition_penalty": 0.2},
        {"suppress_tokens": [END], "repetition_penalty": 0.2, "no_repeat_ngram_size": 2},
        {"suppress_tokens": list(range(3, 1400))},
    ],
    ids=lambda settings: "+".join(settings),
)
def test_a_reply_is_the_one_that_transformers_generates(settings):
    context = chat(ASKED)
    context.generate(10, seed=5, **settings)
    sampling = {"do_sample": True, "top_k": 0} if "temperature" in settings else {}
    assert written(context) == stock_reply(chat_model(), 5, **sampling | settings)

    *others, _ = settings.items()
    without = chat(ASKED)
    without.generate(10, seed=5, **dict(others))
    assert without.ids != context.ids, "the last setting had no effect"


def test_the_models_generation_config_is_used_on_request_and_arguments_override_it():
    model = copy.deepcopy(chat_model())
    model.generation_config = GenerationConfig(do_sample=True, temperature=0.6, top_p=0.9, repetition_penalty=1.3)

    def reply(**settings):
        context = Context.from_messages(model, agent_tokenizer(), ASKED)
        context.generate(10, seed=3, **settings)
        return written(context)

    assert reply() == stock_reply(chat_model(), 3) != reply(generation_config=True)
    assert reply(generation_config=True) == reply(generation_config=model.generation_config) == stock_reply(model, 3)
    assert reply(generation_config=True, temperature=2) == stock_reply(model, 3, temperature=2.0)


@pytest.mark.parametrize("settings", [{}, {"temperature": 1.0, "seed": 1}])
def test_a_reply_in_parts_or_as_a_stream_is_the_reply_in_one_call(settings):
    whole, parts, streamed = (chat(ASKED) for _ in range(3))
    reply = whole.generate(6, **settings)
    with tokens_read() as sizes:
        handles = {parts.generate(count, **settings) for count in (1, 1, 4)}
    assert sizes[1:] == [1] * 6, "going on with a reply read something again"
    assert "".join(streamed.stream(6, **settings)) == reply.text
    assert bits(whole) == bits(parts) == bits(streamed)
    assert (len(handles), reply.finish_reason, parts.messages) == (1, "length", [*ASKED, assistant(reply.text)])


def test_a_finished_reply_is_followed_by_a_new_turn_unless_it_is_to_be_continued():
    context = chat(ASKED)
    with writing("It is"):
        reply = context.generate(9)
    assert reply.finish_reason == "stop"
    with writing(" late."):
        assert context.generate(9, continue_reply=True) == reply
    with writing("Sorry."):
        context.generate(1)
    with writing("Yes."):
        context.generate(9, continue_reply=False)
    assert [one["content"] for one in context.messages[1::2]] == ["It is late.", "Yes."]
    assert_matches_stock(context, chat_model(), context.ids)


def test_a_reply_can_be_begun_by_the_caller():
    context = chat([*ASKED, assistant("It is")])
    with writing(" late."):
        assert context.generate(9, continue_reply=True).text == "It is late."
    assert_matches_stock(context, chat_model(), templated(agent_tokenizer(), [*ASKED, assistant("It is late.")]))


@pytest.mark.parametrize("template", ["qwen3_8", "deepseekv3", "phi3"])
def test_a_continued_turn_keeps_its_other_fields_and_takes_in_no_framing(template):
    context = chat([*ASKED, assistant("It is", reasoning_content="PIN 4821.")], template=template)
    with writing(" late.", with_template(template)):
        assert context.generate(9, continue_reply=True).text == "It is late."
    assert context.messages[-1] == assistant("It is late.", reasoning_content="PIN 4821.")
    context.erase_text("4821", replies="keep")
    assert bits(context) == bits(chat([*ASKED, assistant("It is late.", reasoning_content="PIN .")], template=template))


@pytest.mark.parametrize(("cut", "left"), [("48", "PIN , then 21"), ("21", "PIN 48, then ")])
def test_tokens_cut_from_a_continued_turn_leave_its_message_too(cut, left):
    context = chat([*ASKED, assistant("PIN 48,")])
    with writing(" then 21"):
        context.generate(9, continue_reply=True)
    start = context.ids.index(agent_tokenizer().encode(cut)[0])
    context.erase(range(start, start + 2), replies="keep")
    assert context.messages[-1] == assistant(left)


@pytest.mark.parametrize(
    ("text", "stop", "kept"),
    [
        ("One.\nTwo.\n\nThree.", "\n\n", "One.\nTwo."),
        ("the order is late", ["late", "der i"], "the or"),
        ("ab ab abc", "abc", "ab ab "),
        ("STOP now", "STOP", ""),
        ("almost STO", "STOP", "almost STO"),
        ("naïve 東京 😀 end", "😀", "naïve 東京 "),
    ],
)
def test_a_stream_shows_no_part_of_a_stop_string_or_of_a_character(text, stop, kept):
    context, whole = chat(ASKED), chat(ASKED)
    with writing(text):
        pieces = list(context.stream(40, stop=stop))
    with writing(text):
        assert whole.generate(40, stop=stop).text == kept
    assert "".join(pieces) == kept and all(pieces) and (len(pieces) > 1 or not kept)
    assert context.text == agent_tokenizer().decode(templated(agent_tokenizer(), [*ASKED, assistant(kept)]))
    assert_matches_stock(context, chat_model(), context.ids)
    assert bits(context) == bits(whole)


def test_a_stream_writes_only_as_far_as_it_is_read_and_may_be_abandoned():
    context, whole = chat(ASKED), chat(ASKED)
    context.stream(9)
    assert context.messages == ASKED
    with writing("one two three four five six"):
        pieces = list(islice(context.stream(40), 2))
    assert context.messages == [*ASKED, assistant("".join(pieces))] and len(written(context)) == 2
    assert_matches_stock(context, chat_model(), context.ids)
    with writing("one two three four five six"):
        whole.generate(2)
    context.generate(3), whole.generate(3)
    assert bits(context) == bits(whole)


def test_looking_at_the_context_does_not_disturb_a_stream():
    context, whole = chat(ASKED), chat(ASKED)
    for _ in context.stream(5):
        assert_matches_stock(context, chat_model(), context.ids)
    whole.generate(5)
    assert bits(context) == bits(whole)


@pytest.mark.parametrize("pieces", [0, 1])
def test_a_stream_cannot_bring_back_what_was_erased_while_it_was_open(pieces):
    context = chat([user("The PIN is 4821."), *ASKED])
    with writing("The PIN is 4821."):
        stream = context.stream(20)
        list(islice(stream, pieces))
        context.erase(context.handles[0])
        with pytest.raises(VestigeError, match="has changed since this stream began"):
            next(stream)
    assert bits(context) == bits(chat(ASKED))


def test_a_stream_that_fails_keeps_what_it_had_shown():
    def fail(*_):
        raise MemoryError

    context = chat(ASKED)
    with writing("one two three"):
        stream = context.stream(20)
        shown = next(stream)
        with chat_model().lm_head.register_forward_hook(fail), pytest.raises(MemoryError):
            next(stream)
    assert_matches_stock(context, chat_model(), templated(agent_tokenizer(), [*ASKED, assistant(shown)]))


def test_a_regenerated_reply_keeps_its_settings():
    settings = {"temperature": 1.0, "seed": 2, "top_k": 9, "stop": ["e", "a"]}
    context, fresh = chat([user("The PIN is 4821."), *ASKED]), chat(ASKED)
    context.generate(12, **settings), fresh.generate(12, **settings)
    context.erase(context.handles[0], replies="regenerate")
    assert bits(context) == bits(fresh) and fresh.handles[-1].finish_reason == "stop"


@pytest.mark.parametrize("call", ["generate", "stream"])
@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"stop": ""}, "stop must be"),
        ({"stop": [3]}, "stop must be"),
        ({"top_k": -1}, "top_k must be"),
        ({"min_p": 2}, "min_p must be"),
        ({"topk": 3}, "Did you mean 'top_k'"),
        ({"generation_config": {"top_k": 3}}, "not dict"),
        ({"continue_reply": True}, "no reply to continue"),
    ],
)
def test_bad_settings_are_refused_at_once(call, settings, cause):
    context = chat(ASKED)
    with pytest.raises(VestigeError, match=cause):
        getattr(context, call)(3, **settings)
    assert context.messages == ASKED
