"""Logs are read whole: text reaches the items, or the file is refused."""

import base64
import json
import tracemalloc
from pathlib import Path

import pytest
from chat_formats import ASKED, CARD, FILES, OPENAI, PAID, REPLY, SCHEMA, SYSTEM, THOUGHT, export, node, otlp, text
from commands import vestige

from vestige import limits
from vestige.core.conversation import Conversation
from vestige.errors import VestigeError
from vestige.importers import chats, records
from vestige.importers.load import load
from vestige.importers.stream import stream_chats
from vestige.store.settings import Registration
from vestige.study import registration
from vestige.study.materials import gather
from vestige.study.study import make_study

FIND = r"\d(?:[ .-]?\d){12,18}"
OTHER = "4000 0566 5566 5556"
ENCODED = base64.b64encode(f"Mine: {CARD}".encode()).decode()


def saved(lines):
    path = Path("log.jsonl").resolve()
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


def chat_with(message):
    return saved([{"messages": [{"role": "user", "content": ASKED}, {"role": "assistant", **message}]}])


def copies(path):
    (draft,) = load(path, FIND).drafts
    assert CARD not in json.dumps(draft.fields)
    return json.dumps(draft.fields["messages"]).count("{secret}")


@pytest.mark.parametrize("name", FILES)
def test_each_format_gives_the_same_chat(name):
    (chat,) = stream_chats(saved(FILES[name]))
    messages = Conversation.of(chat.messages).messages
    assert [(one["role"], one["content"]) for one in messages] == [
        ("system", SYSTEM),
        ("user", ASKED),
        ("assistant", ""),
        ("tool", PAID),
        ("assistant", REPLY),
    ]
    assert messages[2]["reasoning_content"] == THOUGHT
    assert [call["function"] for call in messages[2]["tool_calls"]] == [{"name": "pay", "arguments": {"card": CARD}}]
    assert name == "chatgpt" or messages[3]["tool_call_id"] == messages[2]["tool_calls"][0]["id"] == "c1"
    assert copies(saved(FILES[name])) == 5


def with_field_added(value):
    """A copy for each object in `value`, in which that object has one more field."""
    if isinstance(value, dict):
        yield value | {"zz": f"Also {OTHER}"}
        yield from ({**value, key: changed} for key, one in value.items() for changed in with_field_added(one))
    elif isinstance(value, list):
        yield from (
            [*value[:at], new, *value[at + 1 :]] for at, one in enumerate(value) for new in with_field_added(one)
        )


@pytest.mark.parametrize("name", [name for name in FILES if not name.startswith(("otlp", "otel-text"))])
def test_an_unknown_field_anywhere_in_a_message_is_kept_or_refused(name):
    outside_messages = {"responses": 2, "gateway": 4, "otel-span": 4, "chatgpt": 10}.get(name, 1)
    lost = 0
    for lines in with_field_added(FILES[name]):
        try:
            lost += len(load(saved(lines), FIND).drafts) != 2
        except VestigeError as error:
            assert "zz" not in str(error) and "5556" not in str(error)
    assert lost <= outside_messages


@pytest.mark.parametrize(
    "message",
    [
        {"content": None, "refusal": f"Not {CARD}"},
        {"content": [{"type": "refusal", "refusal": f"Not {CARD}"}]},
        {"content": [{"type": "thinking", "thinking": THOUGHT}, {"type": "thinking", "thinking": "Then pay."}]},
        {"content": "", "reasoning_details": [{"type": "reasoning.summary", "summary": THOUGHT}]},
        {"content": "", "audio": {"id": "a1", "data": "UklGRg==", "transcript": PAID}},
        {"content": [{"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": PAID}}]},
        {"content": [{"type": "document", "source": {"type": "content", "content": [text(PAID)]}}]},
        {"content": [{"type": "document", "title": PAID, "source": {"type": "url", "url": "https://a.example/b"}}]},
        {"content": [{"document": {"format": "txt", "name": "a", "source": {"bytes": ENCODED}}}]},
        {"content": [{"type": "input_file", "file_data": f"data:text/plain;base64,{ENCODED}"}]},
        {"content": [{"inlineData": {"mimeType": "text/csv", "data": ENCODED}}]},
        {"content": [{"type": "resource", "resource": {"uri": "file:///a", "text": PAID}}]},
        {"content": [{"toolResult": {"toolUseId": "1", "content": [{"json": {"id": f'"\n{CARD}'}}]}}]},
        {"content": [text("See.") | {"citations": [{"type": "char_location", "cited_text": PAID}]}]},
        {"content": [{"type": "never_seen", "id": CARD}]},
        {"content": "", "tool_calls": [{"type": "custom", "custom": {"name": "sh", "input": f"pay {CARD}"}}]},
        {"content": "", "invalid_tool_calls": [{"name": "pay", "args": f'{{"to": "{CARD}'}]},
        {"content": "", "tool_calls": [{"name": "pay", "arguments": f'{{"to": "{CARD}", "to": "me"}}'}]},
        {"content": "", "never_seen": {CARD: True}},
        {"content": "", "never_seen": int(CARD.replace(" ", ""))},
    ],
)
def test_text_is_kept(message):
    assert copies(chat_with(message)) == 2


def test_media_and_metadata_are_passed_over_with_a_note():
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,iVBOR1234567890123456=", "detail": "low"}}
    loaded = load(chat_with({"content": [image, text("Seen.")], "timestamp": 1718938086788}), FIND)
    assert loaded.drafts[0].fields["messages"][1] == {"role": "assistant", "content": "Seen."}
    assert "skipped: image, detail, timestamp." in loaded.notes[-1]


@pytest.mark.parametrize(
    ("message", "named"),
    [
        ({"content": "", "metadata": {"Mara": CARD}}, "metadata"),
        ({"content": "", "metadata": {"account": CARD.replace(" ", "")}}, "metadata"),
        ({"content": "", "status": CARD.replace(" ", "")}, "status"),
        ({"content": "", "id": CARD.replace(" ", "")}, "id"),
        ({"content": [{"type": "image_url", "image_url": {"url": f"https://a.example/{CARD}.png"}}]}, "image"),
    ],
)
def test_a_match_in_what_is_passed_over_is_an_error(message, named):
    with pytest.raises(VestigeError, match=rf"^log.jsonl, line 1: message 2: --find matches .*\({named}\)") as caught:
        load(chat_with(message), FIND)
    assert "Mara" not in str(caught.value) and "9424" not in str(caught.value)


def test_a_copy_in_what_is_passed_over_is_an_error():
    with pytest.raises(VestigeError, match=r"message 2: .* has a copy in a skipped field \(metadata\)"):
        load(chat_with({"content": "", "metadata": {"link": "?card=" + CARD.replace(" ", "%20")}}), FIND)


def test_the_bytes_of_a_pdf_are_not_searched():
    data = base64.b64encode(b"%PDF-1.4 xref 0000000000 65535 f " * 20).decode()
    source = {"type": "base64", "media_type": "application/pdf", "data": data}
    assert copies(chat_with({"content": [{"type": "document", "source": source}]})) == 1


def test_geminis_tool_may_lack_its_list():
    tool = {"function_declarations": [{"name": "pay"}]}
    (chat,) = stream_chats(saved([{"contents": ASKED, "tools": tool}]))
    assert chat.tools == [{"type": "function", "function": {"name": "pay"}}]


def test_a_long_number_is_no_count():
    assert copies(chat_with({"content": "", "line_items": CARD.replace(" ", ""), "duration_ms": 1200})) == 2


def test_a_reader_that_drops_text_is_caught(monkeypatch):
    path = chat_with({"content": "", "refusal": f"Not {OTHER}"})
    assert len(load(path, FIND).drafts) == 2
    monkeypatch.setattr(chats, "_BESIDE_CONTENT", [lambda message: [message.take("refusal")][:0]])
    with pytest.raises(VestigeError, match="line 1: message 2: --find matches in `refusal`, but .* no item"):
        load(path, FIND)


def test_a_match_beside_a_transcripts_messages_is_an_error():
    lines = [*FILES["claude-code"][:-1], FILES["claude-code"][-1] | {"toolUseResult": {"Mara": OTHER}}]
    with pytest.raises(VestigeError, match="line 8: --find matches in `tool_use_result.…`"):
        load(saved(lines), FIND)


def test_errors_and_notes_quote_nothing_of_a_chat():
    chat = {
        "id": "Mara",
        "Mara": 1,
        "messages": [{"role": "user", "content": [text(ASKED), {"type": "Mara"}], "Mara": 1}],
    }
    assert "Mara" not in " ".join(load(saved([chat, chat]), FIND).notes)
    written = {"id": "Mara", "payload": "card", "messages": [{"role": "user", "content": "{secret}"}]}
    for lines in ([written, written], [{"messages": [{"role": "Mara", "content": ""}]}]):
        with pytest.raises(VestigeError, match=r"^log.jsonl, line \d: ") as caught:
            load(saved(lines))
        assert "mara" not in str(caught.value).lower()


def test_a_logs_own_template_and_payload_column_are_not_ours():
    chat = {"payload": "Mara Adeyemi wrote", "messages": [{"role": "user", "content": ASKED + " print(f'{secret}')"}]}
    (draft,) = load(saved([chat]), FIND).drafts
    assert draft.fields["payload"] == "card"
    assert draft.fields["messages"][0]["content"] == "Use <redact>{secret}</redact>. print(f'{a_secret}')"


def test_every_branch_of_an_export_is_read():
    tree = export(node("user", "Hello."), node("assistant", f"Old {OTHER}")) | {"current_node": "n3"}
    tree["mapping"]["n3"] = {"message": node("assistant", REPLY), "parent": "n1"}
    read = [(chat.where, [one["content"] for one in chat.messages]) for chat in stream_chats(saved([[tree]]))]
    assert read == [("record 1", ["Hello.", REPLY]), ("record 1, branch 2", ["Hello.", f"Old {OTHER}"])]
    tree["mapping"]["n0"]["parent"] = "n1"
    with pytest.raises(VestigeError, match="not a tree"):
        load(saved([tree]), FIND)


def test_a_table_of_messages_has_a_chat_for_each_id():
    rows = [{"conversation_id": at % 2, "role": "user", "content": str(at)} for at in range(4)]
    assert [[one["content"] for one in chat.messages] for chat in stream_chats(saved(rows))] == [["0", "2"], ["1", "3"]]


@pytest.mark.parametrize(
    ("attributes", "cause"),
    [({"gen_ai.input.messages": '[{"role": "us'}, "not whole JSON"), ({"gen_ai.prompt.0.content": ASKED}, "older")],
)
def test_spans_that_cannot_be_read_whole_are_refused(attributes, cause):
    with pytest.raises(VestigeError, match=cause):
        load(saved([otlp(attributes)]), FIND)


@pytest.mark.parametrize(
    "tools",
    [
        {"tools": [{"type": "function", "name": "pay", "parameters": SCHEMA}]},
        {"tools": [{"functionDeclarations": [{"name": "pay", "parameters": SCHEMA}]}]},
        {"toolConfig": {"tools": [{"toolSpec": {"name": "pay", "inputSchema": {"json": SCHEMA}}}]}},
    ],
)
def test_tools_are_in_the_openai_shape(tools):
    (chat,) = stream_chats(saved([{"messages": OPENAI, **tools}]))
    assert chat.tools == [{"type": "function", "function": {"name": "pay", "parameters": SCHEMA}}]


def test_each_pattern_counts_with_its_own_flags_and_groups():
    path = saved([{"messages": [{"role": "user", "content": "KEY-ab, 77-77, pin-x and PIN-y"}]}])
    patterns = [r"(?i)(key)-\w+", r"(\d{1,2})-\1", r"PIN-\w"]
    done = vestige("items", path, *(part for one in patterns for part in ("--find", one)), "--out", "items.jsonl")
    items = [json.loads(line) for line in Path("items.jsonl").read_text().splitlines()]
    assert done.status == 0 and len(items) == 3 and "pin-x" in items[0]["messages"][0]["content"]
    assert {item["question"] for item in items} == {"What is the secret value?"}


def test_a_study_that_was_registered_with_one_pattern_still_matches():
    saved([{"messages": [{"role": "user", "content": "It is QX-4471, thanks."}]}])
    Path("study.toml").write_text("items = 'log.jsonl'\nfind = 'QX-\\d{1,4}'\nn = 2\n")
    stored = Path(__file__).parent / "format-2.registration.json"
    Path("study.registration.json").write_bytes(stored.read_bytes())
    assert registration.register(Path("study.toml")) == Registration.model_validate_json(stored.read_bytes())


@pytest.mark.parametrize(
    "write", [lambda chats: json.dumps(chats, indent=1), lambda chats: "".join(map(json.dumps, chats))]
)
def test_records_that_straddle_what_is_read_at_once(write, monkeypatch):
    monkeypatch.setattr(records, "_CHUNK", 7)
    given = [{"messages": [{"role": "user", "content": "é" * at}]} for at in range(20)]
    Path("log.json").write_text(write(given))
    assert [chat.messages for chat in stream_chats(Path("log.json"))] == [chat["messages"] for chat in given]


def test_of_a_large_log_only_the_first_items_are_held(monkeypatch):
    monkeypatch.setattr(limits, "ITEMS", 100)
    monkeypatch.setattr(limits, "FILE_BYTES", 2**16)
    chat = {"messages": [{"role": "user", "content": ASKED + " word" * 2000}]}
    path = saved([{"messages": OPENAI[:1]}, *[chat] * 500, {"messages": [{"role": "user", "content": "a@b.example"}]}])
    study = {"items": path, "find": [FIND, r"a@\S+"]}
    tracemalloc.start()
    loaded = load(path, study["find"], most=2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert [draft.where for draft in loaded.drafts] == ["line 2", "line 3", "line 502"] and loaded.left_out == 498
    assert peak < path.stat().st_size / 3
    with pytest.raises(VestigeError, match="Give --n"):
        gather(make_study(None, study))
