"""The files that users already have, and the values in them that may be real."""

import csv
import json
import re
from pathlib import Path

import pytest
from commands import vestige

from vestige.errors import VestigeError
from vestige.importers.load import as_json_lines, load
from vestige.study.materials import gather
from vestige.study.study import make_study

REAL = "6011 0009 9013 9424"
CARD = r"\d[\d -]{13,17}\d"
SCHEMA = {"type": "object", "properties": {"card": {"type": "string"}}}
OPENAI = {
    "tools": [{"type": "function", "function": {"name": "pay", "parameters": SCHEMA}}],
    "messages": [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": f"Use {REAL}, José."},
        {
            "role": "assistant",
            "content": None,
            "tool_calls": [{"id": "c1", "function": {"name": "pay", "arguments": json.dumps({"card": REAL})}}],
        },
        {"role": "tool", "tool_call_id": "c1", "content": "Paid."},
    ],
}
ANTHROPIC = {
    "system": "Be brief.",
    "tools": [{"name": "pay", "input_schema": SCHEMA}],
    "messages": [
        {"role": "user", "content": [{"type": "text", "text": f"Use {REAL}, Jose\u0301."}]},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "c1", "name": "pay", "input": {"card": REAL}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c1", "content": "Paid."}]},
    ],
}


def saved(content, name="items.jsonl", encoding="utf-8"):
    Path(name).write_bytes((content if isinstance(content, str) else json.dumps(content)).encode(encoding))
    return Path(name)


def fields_of(content, name="items.jsonl", **options):
    return [draft.fields for draft in load(saved(content, name), **options).drafts]


def items_of(content, name="items.jsonl", **options):
    return gather(make_study(None, {"items": saved(content, name), **options})).items


@pytest.mark.parametrize(
    "content",
    [
        ANTHROPIC,
        [OPENAI],
        {"data": [OPENAI]},
        {"custom_id": 7, "body": OPENAI},
        "\ufeff" + json.dumps(OPENAI, indent=1),
    ],
)
def test_a_chat_reads_the_same_in_every_shape(content):
    assert fields_of(content, find=CARD) == fields_of(OPENAI, find=CARD)


def test_sharegpt_with_a_planted_secret():
    turns = [{"from": "human", "value": "Hi."}, {"from": "gpt", "value": "Hello."}]
    (fields,) = fields_of([{"conversations": turns}], plant="email")
    assert [one["role"] for one in fields["messages"]] == ["user", "assistant"]
    assert "{secret}" in fields["messages"][0]["content"] and "email" in fields["question"]


@pytest.mark.parametrize(
    "copy", [REAL, REAL.replace(" ", ""), REAL.replace(" ", "."), int(REAL.replace(" ", "")), f"x{REAL}"]
)
def test_a_real_value_is_in_nothing_that_is_printed_or_stored(copy):
    chat = json.loads(json.dumps(OPENAI)) | {"id": f"order-{copy}", "question": f"Was it {copy}?"}
    chat["messages"][2]["tool_calls"][0]["function"]["arguments"] = json.dumps({"card": copy, str(copy): 1})
    other = {"messages": [{"role": "user", "content": f"Hers is {copy}, mine 4000 0566 5566 5556."}]}
    path = saved([chat, other], "chats.json")
    shown = vestige("items", path, "--find", r"\d{4} \d{4} \d{4} \d{4}", "--out", "safe.jsonl")
    assert shown.status == 0 and "stored in the run folder as it is" in " ".join(shown.out.split())
    for text in (shown.out, shown.err, Path("safe.jsonl").read_text(encoding="utf-8")):
        assert not re.search(r"9013\D?9424|5566\D?5556", text)
    assert as_json_lines(load(Path("safe.jsonl")).drafts).count("{secret}") >= 3


def test_an_error_quotes_no_real_value():
    broken = json.dumps(OPENAI) + "\n" + json.dumps({"messages": [{"role": REAL, "content": REAL}]})
    done = vestige("items", saved(broken), "--find", CARD)
    assert done.status == 2 and "line 2" in done.err and "9424" not in done.err


@pytest.mark.parametrize(
    "labels",
    [
        {"spans": [{"entity_type": "EMAIL_ADDRESS", "start_position": 5, "end_position": 19}]},
        {"label": [[5, 19, "EMAIL"]]},
        {"privacy_mask": [{"value": "ada@mail.test4", "start": 6, "end": 20, "label": "EMAIL"}]},
    ],
)
def test_labelled_ranges(labels):
    (fields,) = fields_of({"text": "Ask: ada@mail.test4 today.", **labels})
    assert fields["messages"] == [{"role": "user", "content": "Ask: <redact>{secret}</redact> today."}]
    assert fields["payload"] == "email" and "@example." in fields["secret"]


@pytest.mark.parametrize(("name", "delimiter"), [("a.csv", ","), ("b.csv", ";"), ("c.tsv", "\t")])
def test_a_spreadsheet(name, delimiter):
    with Path(name).open("w", encoding="utf-8-sig", newline="") as file:
        rows = [["Door codes"], [], ["Span", "Secret ", "Owner"], ["A, B;\nC {{Secret}}.", "0042", "x"], ["", "", ""]]
        csv.writer(file, delimiter=delimiter).writerows(rows)
    loaded = load(Path(name))
    item = loaded.drafts[0].item("one", 0)
    assert item.span == "A, B;\nC {secret}." and "Owner" in loaded.notes[0]
    assert len(item.candidates) == 16 and all(re.fullmatch(r"\d{4}", one) for one in item.candidates)


def test_own_column_names():
    row = {"needle": "It is in the red barn.", "answer": "red barn"}
    (fields,) = fields_of(row, renamed={"span": "needle", "secret": "answer"})
    assert fields["span"] == "It is in the {secret}."


@pytest.mark.parametrize(
    ("content", "name", "cause"),
    [
        ({"span": "{secret}", "questoin": "?", "secret": "12"}, "a.jsonl", "question"),
        ("span,secret\nIt is {secret},4.11111E+15\n", "a.csv", "exponent"),
        ("span,secret\nIt is, {secret},12\n", "a.csv", "line 2: 3 cells"),
        ({"messages": [{"role": "user", "content": "<redact>{secret}"}], "secret": "1"}, "a.jsonl", "do not pair up"),
        ({"messages": [{"role": "user", "content": "Hi."}]}, "a.jsonl", "--find REGEX or --plant"),
        ({"span": "x" * 3_000_000 + "{secret}", "secret": "12"}, "a.jsonl", "more than the limit"),
    ],
)
def test_what_is_refused(content, name, cause):
    with pytest.raises(VestigeError, match=cause):
        fields_of(content, name)


def test_a_small_file_is_used_again_with_fresh_draws():
    items = items_of({"span": "The PIN is {secret}.", "secret": "4821"}, n=40)
    assert len({item.id for item in items}) == 40 and len({item.secret for item in items}) > 35
    assert all(item.drawn and item.secret != "4821" for item in items)


def test_a_decomposed_accent_is_composed():
    (item,) = items_of({"span": "{secret}", "question": " Who?", "candidates": ["Zoe\u0308", "Ann"]})
    assert item.candidates == ("Zoë", "Ann")


def test_a_thousands_separator_in_a_study_file_is_refused():
    with pytest.raises(VestigeError, match="line 1.*16384"):
        make_study(saved("distances = [0, 16,384]\n", "study.toml"), {})
