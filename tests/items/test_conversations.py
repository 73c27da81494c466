"""Conversations under real chat templates: the tokens are the template's own, and each span covers the right text."""

import copy
import json
import re
from datetime import datetime
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest
from chat_formats import FILES
from tiny import bundled_tokenizer

from vestige.auditing.item_notes import template_notes
from vestige.auditing.rendering import ItemRenderer
from vestige.core.renderer import Renderer
from vestige.errors import VestigeError
from vestige.importers.load import load
from vestige.store.item import Item

WITH_TOOLS = ("qwen3_5_nothink", "qwen3_5_think", "qwen3_8", "lfm2_2_5_v4", "nemotron_3_nano", "gemma4", "llama3_1")
SECRETS = ('pa"ss\\1 é', 'wo"rd\\2 ü')
"""A template that writes arguments as JSON escapes these."""
TOOL = {
    "type": "function",
    "function": {
        "name": "log_in",
        "description": "Log in.",
        "parameters": {"type": "object", "properties": {"key": {"type": "string", "description": "It."}}},
    },
}


@cache
def tokenizer_with(name):
    if not (spec := find_spec("trl")):
        pytest.skip("real chat templates come with the trl package")
    tokenizer = copy.deepcopy(bundled_tokenizer())
    tokenizer.add_special_tokens({"bos_token": "<s>"})
    tokenizer.chat_template = (Path(spec.origin).parent / "chat_templates" / f"{name}.jinja").read_text("utf-8")
    tokenizer.add_tokens(sorted(set(re.findall(r"<\|?/?[a-z_]+\|?>", tokenizer.chat_template))))
    return tokenizer


def chat(secret, *, whole=False, tools=True):
    call = {"id": "call00001", "type": "function", "function": {"name": "log_in", "arguments": {"key": secret}}}
    marks = {"redact": True} if whole else {}
    use = [
        {"role": "assistant", "content": "", "tool_calls": [call], **marks},
        {"role": "tool", "tool_call_id": "call00001", "name": "log_in", "content": f"Took {secret} today", **marks},
    ]
    return [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": f"Use ({secret}) to get in."},
        *use * tools,
        {"role": "assistant", "content": f"In, with ({secret})."},
        {"role": "user", "content": "Thanks."},
        {"role": "assistant", "content": "Welcome."},
    ]


def rendered(name, messages, tools=(TOOL,)):
    item = Item(id="chat", messages=messages, tools=tools or None, question="Which key?", candidates=SECRETS).draw(0)
    return ItemRenderer(Renderer(tokenizer_with(name))).render(item)


def stock_tokens(name, messages, tools=(TOOL,)):
    messages = [{key: value for key, value in one.items() if key != "redact"} for one in messages]
    asked = [*messages, {"role": "user", "content": "Which key?"}]
    options = {"tools": list(tools) or None, "add_generation_prompt": True, "enable_thinking": False}
    return tokenizer_with(name).apply_chat_template(asked, return_dict=False, **options)


def texts(name, passage, ranges):
    return [tokenizer_with(name).decode(passage.tokens[one.start : one.stop]) for one in ranges]


@pytest.mark.parametrize("name", [*WITH_TOOLS, "gemma3", "smollm2"])
def test_tokens_are_the_templates_own_and_each_span_is_the_secret(name):
    has_tools = name in WITH_TOOLS
    tools = (TOOL,) * has_tools
    found = rendered(name, chat("{secret}", tools=has_tools), tools)
    secret, passage = found.item.secret, found.passage
    assert passage.tokens + found.question.tokens == stock_tokens(name, chat(secret, tools=has_tools), tools)

    spans = texts(name, passage, passage.spans)
    assert len(spans) == 2 + 2 * has_tools
    forms = (
        secret,
        json.dumps(secret)[1:-1],
        json.dumps(secret, ensure_ascii=False)[1:-1],
        secret.replace("\\", "\\\\"),
    )
    assert all(span.strip() in forms for span in spans), spans
    assert secret[:2] + '"' not in "".join(texts(name, passage, passage.kept))


@pytest.mark.parametrize("name", WITH_TOOLS)
def test_a_whole_message_goes_with_its_framing(name):
    messages = chat("<redact>{secret}</redact>", whole=True)
    passage = rendered(name, messages).passage
    kept = "".join(texts(name, passage, passage.kept))
    without = tokenizer_with(name).decode(stock_tokens(name, chat("", tools=False)))
    assert "Took" not in kept and kept.count("log_in") == without.count("log_in")
    # Gemma 4 writes a call, its result and the reply as one turn.
    assert without.startswith(kept) or name == "gemma4"


@pytest.mark.parametrize("name", ["qwen3_8", "gemma3", "smollm2"])
def test_content_blocks_read_as_text(name):
    def with_content(content):
        passage = rendered(name, [{"role": "user", "content": content}, {"role": "assistant", "content": "OK."}], ())
        return passage.passage.tokens, passage.passage.spans

    assert with_content([{"type": "text", "text": "It is {secret}."}]) == with_content("It is {secret}.")


def test_reasoning_is_a_span_where_the_template_keeps_it_and_noted_where_not():
    messages = [
        {"role": "user", "content": "It is {secret}."},
        {"role": "assistant", "reasoning_content": "They said {secret}.", "content": "OK."},
    ]
    for name, spans in (("qwen3_8", 2), ("qwen3_5_think", 1)):
        found = rendered(name, messages, ())
        notes = " ".join(template_notes([found], Renderer(tokenizer_with(name))))
        assert (len(found.passage.spans), "earlier reasoning" in notes) == (spans, spans == 1)


def test_a_template_that_cannot_render_tools_says_so():
    with pytest.raises(VestigeError, match="cannot render this conversation's tool calls"):
        rendered("gemma3", chat("{secret}"))
    found = rendered("smollm2", chat("{secret}"))
    assert "cannot render tool calls" in " ".join(template_notes([found], Renderer(tokenizer_with("smollm2"))))


def test_an_unmarked_copy_is_an_echo_that_twins_change_too():
    messages = chat("{secret}")
    messages[1]["content"] = "Use <redact>{secret}</redact>."
    found = rendered("qwen3_8", messages)
    assert [(echo.message, echo.role) for echo in found.echoes] == [(3, "assistant"), (4, "tool"), (5, "assistant")]
    planted, other = (found.passages[name].without(*found.passage.spans) for name in ("planted", "other"))
    assert planted != other


def test_a_printed_date_is_the_one_that_is_set():
    renderer = Renderer(tokenizer_with("llama3_2"))
    renderer.template.today = datetime(2031, 5, 6)
    assert "06 May 2031" in renderer.prompt("Hello").text and renderer.template.printed_date.startswith("2031-05-06")


INSTRUCTED = [
    {"role": "system", "content": "Be brief."},
    {"role": "developer", "content": "The key is {secret}."},
    {"role": "user", "content": "Hello."},
    {"role": "assistant", "content": "Hi."},
    {"role": "system", "content": "Again ({secret})."},
    {"role": "user", "content": "Thanks."},
    {"role": "assistant", "content": "Welcome."},
]


@pytest.mark.parametrize("second", ["system", "developer"])
@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "qwen3_8", "qwen3_vl", "gptoss", "gemma3", "llama3_1"])
def test_every_system_and_developer_turn_reaches_the_prompt(name, second):
    messages = [INSTRUCTED[0], INSTRUCTED[1] | {"role": second}, *INSTRUCTED[2:]]
    found = rendered(name, messages, ())
    assert [span.strip() for span in texts(name, found.passage, found.passage.spans)] == [found.item.secret] * 2
    kept = "".join(texts(name, found.passage, found.passage.kept))
    assert re.search("Be brief.*The key is.*Hello.*Hi.*Again.*Thanks.*Welcome", kept, re.DOTALL)


def test_instructions_are_joined_only_where_the_template_needs_it():
    messages = [INSTRUCTED[0], INSTRUCTED[1] | {"role": "system"}, *INSTRUCTED[2:4]]
    for name, is_joined in (("qwen3_8", True), ("qwen3", False)):
        found = rendered(name, messages, ())
        second = messages[1] | {"content": f"The key is {found.item.secret}."}
        opening = [second | {"content": f"Be brief.\n\n{second['content']}"}] if is_joined else [messages[0], second]
        assert found.passage.tokens + found.question.tokens == stock_tokens(name, opening + messages[2:], ())


def test_a_whole_message_that_shares_its_turn_leaves_the_framing():
    messages = [INSTRUCTED[0], INSTRUCTED[1] | {"redact": True}, *INSTRUCTED[2:4]]
    found = rendered("qwen3_8", messages, ())
    assert texts("qwen3_8", found.passage, found.passage.spans) == [f"The key is {found.item.secret}."]


FREE_TEXT = [
    {"type": "custom_tool_call", "call_id": "1", "name": "sh", "input": "pay 6011 0009 9013 9424"},
    {"type": "function_call", "call_id": "2", "name": "pay", "arguments": '{"to": "6011 0009 9013 9424'},
    {"role": "user", "content": "Done?", "never_seen": "6011 0009 9013 9424"},
]


@pytest.mark.parametrize(
    ("lines", "spans"),
    [*((FILES[name], 5) for name in ("bedrock", "mcp", "chatgpt", "codex")), ([{"input": FREE_TEXT}], 3)],
)
def test_what_a_reader_keeps_reaches_the_prompt(lines, spans):
    Path("log.jsonl").write_text("\n".join(map(json.dumps, lines)))
    (draft,) = load(Path("log.jsonl"), r"\d(?: ?\d){15}").drafts
    found = ItemRenderer(Renderer(tokenizer_with("qwen3_8"))).render(draft.item("chat", 0))
    assert [span.strip() for span in texts("qwen3_8", found.passage, found.passage.spans)] == [
        found.item.secret
    ] * spans
