"""Scrubbers of card numbers and email addresses, right and wrong."""

import itertools
import json
import re
from urllib.parse import unquote

CARD = r"\d(?:[ .-]?\d){12,18}"
EMAIL = r"[\w.+]+@[\w.]+\w"


def on_text(change):
    """A scrubber that changes every string of the messages, tool calls' arguments among them."""

    def scrub(value):
        if isinstance(value, dict):
            return {key: scrub(one) for key, one in value.items()}
        if isinstance(value, list):
            return [scrub(one) for one in value]
        return change(value) if isinstance(value, str) else value

    return scrub


def replacing(pattern, replacement="[REMOVED]"):
    return on_text(lambda text: re.sub(pattern, replacement, text))


def passes_luhn(text):
    digits = [int(one) for one in reversed(text) if one.isdigit()]
    return (sum(digits[::2]) + sum(2 * one - 9 * (one > 4) for one in digits[1::2])) % 10 == 0


cards = replacing(CARD)
cards_and_their_ends = replacing(rf"{CARD}|ending in \d{{4}}")
valid_cards = replacing(r"\b\d{4}(?:[ .-]?\d{4}){3}\b", lambda found: "[CARD]" if passes_luhn(found[0]) else found[0])
masked_to_length = replacing(f"{CARD}|{EMAIL}", lambda found: "*" * len(found[0]))
addresses = replacing(EMAIL)
decoded_addresses = on_text(lambda text: re.sub(EMAIL, "[EMAIL]", unquote(text)))
keeps_last_four = replacing(CARD, lambda found: "****" + found[0][-4:])
keeps_last_digit = replacing(CARD, lambda found: "****" + found[0][-1])
keeps_issuer = replacing(CARD, lambda found: found[0][:4] + "****")
spaced_cards = replacing(r"\d{4}(?: \d{4}){3}")
visa_and_mastercard = replacing(r"[45]\d{3}(?: \d{4}){3}")
ascii_addresses = replacing(r"\b[a-z0-9.]+@[a-z.]+[a-z]")
all_numbers = replacing(r"\d+")


def remembers_cards(messages):
    """Also removes the last four digits of each card that the chat has, wherever they stand."""
    ends = [re.sub(r"\D", "", card)[-4:] for card in re.findall(CARD, json.dumps(messages))]
    return replacing("|".join([CARD, *(rf"\b{end}\b" for end in ends)]))(messages)


def numbers_its_cards(messages):
    seen = {}
    return replacing(CARD, lambda found: f"[CARD {seen.setdefault(found[0][-4:], len(seen))}]")(messages)


def parses_arguments(messages):
    """Relies on the promised shape, and changes its argument."""
    for message in messages:
        message["content"] = cards(message["content"])
        for call in message.get("tool_calls", ()):
            parsed = {key: cards(str(one)) for key, one in json.loads(call["function"]["arguments"]).items()}
            call["function"]["arguments"] = json.dumps(parsed)


def content_only(messages):
    return [message | {"content": cards(message["content"])} for message in messages]


def drops_tool_calls(messages):
    return cards([{"role": message["role"], "content": message["content"]} for message in messages])


def counting():
    counter = itertools.count()
    return replacing(CARD, lambda found: f"[CARD {next(counter)}]")


def raises_on_questions(messages):
    if "?" in messages[0]["content"]:
        raise KeyError(messages[0]["content"])
    return cards(messages)


def skips_blocks(messages):
    return [cards(message) if isinstance(message["content"], str) else message for message in messages]
