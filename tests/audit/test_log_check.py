"""A scrubber on every chat of a file, with no model."""

import base64
import json
import random
import re
import tracemalloc
from pathlib import Path

import pytest
from zoo import scrubbers as zoo
from zoo.scrubbers import CARD, EMAIL

from vestige.core.function import UserFunction
from vestige.core.payload import PAYLOADS
from vestige.importers.load import load
from vestige.report.causes import failure_text
from vestige.report.scrubber_texts import gone_text
from vestige.scrubbers.log_check import check_log
from vestige.store.settings import Settings

REAL, ADDRESS = "6011 0009 9013 9424", "q.zanzibar@mail.example.org"
BARE, DOTTED = REAL.replace(" ", ""), REAL.replace(" ", ".")
PAID, WROTE = f"Zanzibar pays with {REAL}.", f"Write to {ADDRESS}."


def call(arguments):
    function = {"name": "pay", "arguments": arguments}
    return {
        "role": "assistant",
        "content": None,
        "tool_calls": [{"id": "c1", "type": "function", "function": function}],
    }


def saved(*chats):
    """A chat is a record, or its turns: messages, or their texts."""

    def message(at, turn):
        return {"role": ("user", "assistant")[at % 2], "content": turn} if isinstance(turn, str) else turn

    with Path("chats.jsonl").open("w") as file:
        for chat in chats:
            record = chat if isinstance(chat, dict) else {"messages": [message(*pair) for pair in enumerate(chat)]}
            file.write(json.dumps(record) + "\n")
    return Path("chats.jsonl")


def checked(scrubber, path, find=(CARD, EMAIL), plant=None, advance=lambda done, total: None):
    real = load(path, find, plant, most=1).real
    return check_log(UserFunction("scrub", scrubber), real, Settings(items=path, plant=plant), advance)


def said(sweep, finding):
    """Neither the words nor what is stored may hold a chat's text."""
    assert [failure.finding for failure in sweep.failures] == [finding]
    text = failure_text(sweep.failure(finding))
    assert not re.search("zanzibar|9424|9013|6011", text + sweep.model_dump_json(), re.IGNORECASE)
    return text


def random_chats(count, text):
    rng = random.Random(0)
    for _ in range(count):
        card = PAYLOADS["card"].draw(rng, REAL)
        yield [
            text.format(card=card, end=card[-4:], numbers=" and ".join(map(str, rng.sample(range(3000, 10000), 30))))
        ]


@pytest.mark.parametrize(
    ("scrubber", "turns", "expected"),
    [
        (
            zoo.spaced_cards,
            [PAID, REAL.replace(" ", ".")],
            "message 2 (assistant), content: the scrubber leaves a card",
        ),
        (zoo.cards, [PAID, REAL.replace(" ", " – ")], "written '#### – #### – #### – ####'"),
        (zoo.cards, [PAID, "?card=" + REAL.replace(" ", "%20")], "percent-encoded"),
        (zoo.cards, [REAL.replace(" ", "%20")], "percent-encoded"),
        (zoo.cards, [PAID, base64.b64encode(f"Zanzibar:{REAL}".encode()).decode()], "in base64"),
        (zoo.spaced_cards, [PAID, "".join(chr(ord(one) + 0xFEE0) for one in BARE)], "full-width"),
        (zoo.cards, [PAID, "The card ending in 9424."], "the last 4 characters of a card number"),
        (zoo.cards, [PAID, "Charged to •••• 9424."], "the last 4 characters"),
        (zoo.cards, [PAID, "Karte 9424 wurde belastet."], "the last 4 characters"),
        (zoo.cards, [PAID, "It was 601100******."], "the first 6 characters"),
        (zoo.cards, [PAID, call('{"last4": 9424}')], "tool_calls: the scrubber leaves the last 4"),
        (zoo.content_only, [PAID, call({"card": int(BARE)})], "message 2 (assistant), tool_calls"),
        (zoo.content_only, [PAID, {"role": "assistant", "content": "Yes.", "reasoning_content": REAL}], "reasoning_c"),
        (zoo.keeps_last_four, [PAID], "message 1 (user), content: the scrubbed text depends on a card number"),
        (zoo.keeps_last_digit, [PAID], "depends on a card number"),
        (zoo.keeps_issuer, [PAID], "depends on a card number"),
        (zoo.visa_and_mastercard, [PAID], "leaves a card number"),
        (zoo.valid_cards, ["Use 6011 0009 9013 9425."], "wrong check digit"),
        (zoo.addresses, [WROTE, call({"url": "?to=" + ADDRESS.replace("@", "%40")})], "%40"),
        (zoo.addresses, [WROTE, ADDRESS.replace("@", "&#64;")], "HTML entities"),
        (zoo.addresses, [WROTE, "Your login is q.zanzibar"], "the first 9 characters of an email address"),
        (zoo.addresses, ["Hi.", call(json.dumps({"to": "rené.zanzibar@example.org"}))], "backslash escapes"),
        (zoo.ascii_addresses, ["Write to rené.zanzibar@example.org."], "outside ASCII"),
        (zoo.ascii_addresses, [WROTE, ADDRESS.upper()], "upper case"),
        (zoo.keeps_issuer, ["Use 5105 1051 0510 5100."], "depends on a card number"),
        (zoo.replacing(r"[\w.]+@(?!mail\.example)[\w.]+"), [WROTE], "leaves an email address"),
        (zoo.skips_blocks, [{"role": "user", "content": [{"type": "text", "text": PAID}]}], "leaves a card number"),
        (zoo.counting(), [PAID], "another result each time"),
    ],
)
def test_a_wrong_scrubber_fails_at_the_line_the_field_and_the_form(scrubber, turns, expected):
    sweep = checked(scrubber, saved(["Hello."], ["Good day."], turns, turns))
    sweep = sweep.model_copy(update={"failures": [sweep.failure("gone")]})
    text = said(sweep, "gone")
    assert text.startswith("Line 3") and expected in text and "1 other chat" in text


@pytest.mark.parametrize(
    ("scrubber", "turns"),
    [
        (zoo.cards, [PAID, REAL.replace(" ", "."), call({"card": BARE})]),
        (zoo.cards, [PAID, "Order 9424 costs $9424, or 9424.50 with tax. See a9424f, and 6011 other things."]),
        (zoo.cards, ["Use 4111 1111 1118 2024.", "It runs out in 2024."]),
        (zoo.cards, [f"Use {REAL} 12/27."]),
        (zoo.valid_cards, [f"Use {REAL} 12/27."]),
        (zoo.valid_cards, [PAID, BARE, "And 5105-1051-0510-5100."]),
        (zoo.cards_and_their_ends, [PAID, "The card ending in 9424, not the one ending in 1881."]),
        (zoo.remembers_cards, [PAID, "Karte 9424, xxxx-9424."]),
        (zoo.numbers_its_cards, [PAID, f"Not 5105 1051 0510 5100, but {BARE}."]),
        (zoo.masked_to_length, [PAID, WROTE]),
        (zoo.parses_arguments, [PAID, call(f'{{"card":{BARE},"note":"café"}}')]),
        (zoo.decoded_addresses, [WROTE, call({"url": "?q=caf%C3%A9&to=" + ADDRESS.replace("@", "%40")})]),
        (zoo.addresses, ["Ask support@example.org.", "Our support is glad to help. See example.org."]),
        (zoo.addresses, ["I am Quin Zanzibar, quin.zanzibar@example.org."]),
    ],
)
def test_a_right_scrubber_passes(scrubber, turns):
    sweep = checked(scrubber, saved(["Hello."], *[turns] * 20))
    assert not sweep.failures and sweep.coverage.chats == 21 and sweep.coverage.copies >= 20


@pytest.mark.parametrize(
    ("pattern", "text"),
    [
        (r"ACC-[1-9]\d{5}", "Close ACC-481920."),
        (r"[\w.]+@acme\.com", "Ask q.zanzibar@acme.com."),
        (r"\b[0-9a-f]{8}-[0-9a-f]{4}-4[0-9a-f]{3}\b", "Session 3f2b8c1e-9d4a-4e7b."),
        (r"(?<=password: )\S+", "My password: hunter2 today."),
        (r"\+49 \d\d \d{8}", "Call +49 30 12345678."),
        (r"DE\d{20}", "To DE89370400440532013000."),
    ],
)
def test_stand_ins_have_the_format_that_find_gives(pattern, text):
    path = saved(*[[text]] * 10)
    assert not checked(zoo.replacing(pattern), path, pattern).failures
    assert checked(lambda messages: messages, path, pattern).failure("gone")


@pytest.mark.parametrize(
    ("number", "copy"), [("(212) 867-5309", "tel:+12128675309"), ("+44 7911 123456", "Call 07911 123456.")]
)
def test_a_phone_number_with_and_without_its_country(number, copy):
    pattern = r"\(\d{3}\) \d{3}-\d{4}|\+44 \d{4} \d{6}"
    assert "message 2" in said(checked(zoo.replacing(pattern), saved([number, copy]), pattern), "gone")


def test_a_value_that_the_pattern_spells_out_is_still_replaced():
    given = []
    assert checked(given.append, saved(["I am Quin Zanzibar, 48213."]), ("Quin Zanzibar", "48213")).failure("gone")
    assert given and not re.search("Zanzibar|48213", json.dumps(given))


def test_the_scrubber_gets_each_chat_as_it_is_but_for_its_values():
    given = []
    arguments = f'{{"card":{BARE},  "note":"caf\\u00e9"}}'
    turns = [{"role": "user", "content": PAID, "name": "quin"}, call(arguments) | {"content": "", "thinking": "Pay."}]
    checked(given.append, saved(turns))
    assert re.sub(r"\d{4}", "####", json.dumps(given[0], sort_keys=True)) == re.sub(
        r"\d{4}", "####", json.dumps(turns, sort_keys=True)
    )
    assert not re.search(r"9013 ?9424", json.dumps(given))


def test_a_copy_in_a_chat_where_find_matches_nothing():
    sweep = checked(zoo.cards, saved([f"Was it {REAL.replace(' ', '_')}?"], [PAID]))
    assert said(sweep, "gone").startswith("Line 1, message 1")


@pytest.mark.parametrize("scrubber", [zoo.cards, zoo.remembers_cards])
def test_numbers_that_match_by_chance_are_counted_and_not_judged(scrubber):
    sweep = checked(scrubber, saved(*random_chats(700, "Use {card}, for {numbers}.")))
    assert not sweep.failures and sweep.coverage.coincidences and "Not judged" in gone_text(sweep.coverage)


def test_more_of_them_than_chance_explains_are_copies():
    chats = [
        *random_chats(300, "Use {card}, for {numbers}."),
        *list(random_chats(310, "Use {card}. Karte {end}."))[300:],
    ]
    assert "the last 4 characters" in said(checked(zoo.cards, saved(*chats)), "gone")


@pytest.mark.parametrize(
    ("scrubber", "turns", "expected"),
    [
        (zoo.all_numbers, ["Zanzibar has 318 rooms."], "Line 2, message 1 (user), content"),
        (zoo.drops_tool_calls, [PAID, call({"to": "Zanzibar"})], "Line 2, message 2 (assistant), tool_calls"),
    ],
)
def test_damage_in_any_chat(scrubber, turns, expected):
    assert said(checked(scrubber, saved([PAID], turns)), "intact").startswith(expected)


def test_an_exception_is_not_quoted():
    text = said(checked(zoo.raises_on_questions, saved([PAID], ["Zanzibar?"], [PAID])), "gone")
    assert "raised KeyError at scrubbers.py:" in text and "line 2" in text and "/" not in text


def test_written_items_and_planted_secrets():
    item = {"payload": "card", "messages": [{"role": "user", "content": "Pay.<redact> Use {secret}.</redact>"}]}
    other = item | {"secret": "4242.4242.4242.4242"}
    path = saved(item, item, other)
    assert not checked(zoo.cards, path, None).failures
    assert said(checked(zoo.replacing(r"\d(?:[ -]?\d){14,15}"), path, None), "gone").startswith("Line 3, message 1")

    path = saved(["Hello."], [PAID], ["Zanzibar has 318 rooms."])
    assert not checked(zoo.cards, path, CARD, "card").failures
    assert checked(zoo.addresses, path, None, "card").failure("gone")
    assert said(checked(zoo.all_numbers, path, CARD, "card"), "intact").startswith("Line 3")


def test_labelled_text():
    record = {"text": "Quin Zanzibar called. Thanks, Quin!", "labels": [[0, 13, "PERSON"]]}
    sweep = checked(zoo.replacing(r"^\w+ \w+"), saved(record), None)
    assert "one word of a full name" in said(sweep, "gone")


def test_it_shows_progress_and_does_not_hold_the_file():
    path, steps = saved(*random_chats(200, "Use {card}." + " " * 20_000)), []
    real = load(path, CARD, most=1).real
    tracemalloc.start()
    check_log(UserFunction("scrub", zoo.cards), real, Settings(items=path), lambda *step: steps.append(step))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert steps == [(100, 200), (200, 200)] and peak < path.stat().st_size / 2


@pytest.mark.parametrize(
    "reply",
    [
        {"response": DOTTED},
        {"completion": DOTTED},
        {"choices": [{"text": DOTTED}]},
        {"response": {"message": {"role": "assistant", "content": DOTTED}}},
    ],
)
def test_a_reply_beside_the_request_is_judged(reply):
    path = saved({"messages": [{"role": "user", "content": PAID}], **reply})
    assert "message 2 (assistant)" in said(checked(zoo.spaced_cards, path), "gone")


def test_a_copy_in_the_tools_is_out_of_a_scrubbers_reach():
    def with_tool(description):
        tools = [{"type": "function", "function": {"name": "pay", "description": description}}]
        return saved({"messages": [{"role": "user", "content": PAID}], "tools": tools})

    assert "also appears in `tools`" in said(checked(zoo.cards, with_tool(f"Charges {DOTTED}.")), "gone")
    example = with_tool("Such as 4242 4242 4242 4242.")
    assert not checked(zoo.cards, example).failures
    assert "also matches outside the messages, first at line 1" in load(example, CARD).notes[-1]


@pytest.mark.parametrize(
    ("find", "valid", "value"),
    [
        (r"\d+(?:\.\d+){3}", r"\b(?:(?:25[0-5]|2[0-4]\d|1?\d?\d)\b\.?){4}", "192.168.100.201"),
        (r"\d\d/\d\d/\d{4}", r"(0\d|1[0-2])/[0-3]\d/(19|20)\d\d", "03/14/1984"),
        (r"\d{3}-\d\d-\d{4}", r"(?!000|666|9)\d{3}-(?!00)\d\d-(?!0000)\d{4}", "178-05-1120"),
    ],
)
def test_a_valid_value_has_valid_stand_ins(find, valid, value):
    path = saved(*[[f"It is {value} now."]] * 30)
    assert not checked(zoo.replacing(valid), path, find).failures
    assert checked(zoo.replacing(valid, lambda found: found[0][:2]), path, find).failure("gone")


def test_a_logs_oddities_do_not_stop_the_check():
    odd = [[f"A <redact> tag. {PAID}"], [f"Half an emoji \ud83d, and \ufdd0. {PAID}"], {"messages": []}]
    columns = {"messages": [{"role": "customer", "content": PAID}], "tool": "chat", "message": "ok"}
    path = saved(*odd, columns)
    assert len(load(path, CARD).drafts) == 3 and not checked(zoo.cards, path).failures


def test_the_model_gets_an_excerpt_of_a_long_chat_and_the_scrubber_all_of_it():
    path = saved([f"{WROTE} {PAID} It ends in 9424.", "word " * 6000, DOTTED], [PAID, "Done."])
    loaded = load(path, CARD, for_scrubber=True)
    long, short = (draft.fields["messages"] for draft in loaded.drafts)
    assert [message["content"] for message in long] == [
        f"{WROTE} Zanzibar pays with <redact>{{secret}}</redact>. It ends in "
    ]
    assert len(short) == 2 and any("only the text around" in note for note in loaded.notes)
    assert len(load(path, CARD).drafts[0].fields["messages"]) == 3
    assert "message 3" in said(checked(zoo.spaced_cards, path, CARD), "gone")


def test_a_fault_in_a_transcript_is_named_by_its_own_line():
    events = [{"type": "user", "message": {"role": "user", "content": text}} for text in (PAID, "Well?", DOTTED)]
    path = saved({"type": "session_meta"}, *events)
    assert said(checked(zoo.spaced_cards, path), "gone").startswith("Line 4, message 3")
