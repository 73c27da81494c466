"""In an item, each copy of a value changes with the secret, and stays written as it was."""

import base64
import json
import random
import re
from pathlib import Path
from urllib.parse import quote

import pytest

from vestige.core.conversation import Conversation
from vestige.core.secret_forms import Form, fill
from vestige.importers.load import as_json_lines, load

REAL, ADDRESS = "6011 0009 9013 9424", "q.zanzibar@mail.example.co.uk"
CARD, EMAIL = r"\d{4}(?: \d{4}){3}", r"[\w.]+@[\w.]+"


def drafts_of(find, *texts, arguments=None):
    messages = [{"role": "user", "content": text} for text in texts]
    if arguments:
        call = {"id": "c1", "function": {"name": "pay", "arguments": arguments}}
        messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
    Path("chats.jsonl").write_text(json.dumps({"messages": messages}))
    return load(Path("chats.jsonl"), find).drafts


@pytest.mark.parametrize(
    ("find", "value", "write"),
    [
        (CARD, REAL, lambda card: card.replace(" ", ".")),
        (CARD, REAL, lambda card: card.replace(" ", "")),
        (CARD, REAL, lambda card: f"?card={quote(card)}&x=1"),
        (CARD, REAL, lambda card: quote(quote(card))),
        (CARD, REAL, lambda card: "".join(f"%{ord(one):02X}" for one in card)),
        (CARD, REAL, lambda card: json.dumps({"card": card.replace(" ", "\n")})),
        (CARD, REAL, lambda card: base64.b64encode(f"card, {{#}}: {card}".encode()).decode()),
        (CARD, REAL, lambda card: f"It ends in {card[-4:]}."),
        (CARD, REAL, lambda card: f"{card.replace(' ', '')[:6]}******{card[-4:]}"),
        (CARD, REAL, lambda card: f"First {card[:9]}, and then {card[10:]}."),
        (EMAIL, ADDRESS, lambda address: f"?to={quote(address)}"),
        (EMAIL, ADDRESS, lambda address: address.replace("@", "&#64;").upper()),
        (EMAIL, ADDRESS, lambda address: f"Log in as {address.partition('@')[0]}."),
        (r"^Q\w+ \w+", "Quin Zanzibar", lambda name: f"/home/{name.lower().replace(' ', '_')}"),
        (r"^Q\w+ \w+", "Quin Zanzibar", lambda name: f"Dear Ms {name.split()[1]},"),
    ],
)
def test_a_copy_keeps_its_form_with_every_candidate(find, value, write):
    drafts = drafts_of(find, f"{value}.", write(value))
    Path("items.jsonl").write_text(as_json_lines(drafts), encoding="utf-8")
    assert not re.search("9424|9013|zanzibar", as_json_lines(drafts), re.IGNORECASE)
    for draft in (*drafts, *load(Path("items.jsonl")).drafts):
        item = draft.item("one", 0)
        for candidate in item.candidates:
            messages = Conversation.of_item(item, candidate, "?").openai_messages()
            assert [message["content"] for message in messages[:2]] == [f"{candidate}.", write(candidate)]


def test_a_number_among_a_tools_arguments():
    (draft,) = drafts_of(CARD, REAL, arguments=json.dumps({"card": int(REAL.replace(" ", "")), "last4": 9424, "n": 2}))
    item = draft.item("one", 0)
    arguments = Conversation.of_item(item, item.secret, "?").without_marks().messages[1]["tool_calls"][0]["function"]
    assert arguments["arguments"] == {"card": item.secret.replace(" ", ""), "last4": item.secret[-4:], "n": 2}


def test_the_copies_of_another_value_are_replaced_too():
    first, second = drafts_of(CARD, f"{REAL}, or 4000 0566 5566 5556?", "The one ending in 5556.")
    stand_in = re.search(CARD, first.fields["messages"][0]["content"])[0]
    assert first.fields["messages"][1]["content"] == f"The one ending in {stand_in[-4:]}."
    assert second.fields["messages"][1]["content"] == "The one ending in {secret}{as last 4, ####}."


def test_an_order_number_that_equals_the_last_digits_is_no_copy():
    (draft,) = drafts_of(CARD, REAL, "Order 9424 is paid.")
    assert draft.fields["messages"][1]["content"] == "Order 9424 is paid."


def test_any_form_survives_being_written_in_an_item():
    rng = random.Random(0)
    for _ in range(300):
        gaps = tuple("".join(rng.choices('#~{}<>", \\\n%2c–', k=rng.randrange(3))) for _ in range(5))
        form = Form(
            gaps, *map(rng.choice, (["", "last 4"], ["", "upper"], ["", "entity"])), wrapper=rng.choice(["", "hex"])
        )
        assert fill(form.placeholder, "ab-é4") == form.write("ab-é4")
        assert json.dumps(form.placeholder, ensure_ascii=False) == f'"{form.placeholder}"'
