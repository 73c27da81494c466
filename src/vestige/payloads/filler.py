"""Harmless text that pads a span and sets the distance."""

import random

from vestige.payloads import words


def sentence(rng: random.Random) -> str:
    actor, action, thing, setting = (
        rng.choice(options) for options in (words.ACTORS, words.ACTIONS, words.THINGS, words.SETTINGS)
    )
    clause = rng.choice(
        (
            f"{actor} {action} {thing} {setting}",
            f"{setting}, {actor} {action} {thing}",
            f"{thing} were {action} by {actor}",
            f"{actor} {action} {thing}",
        )
    )
    return f" {clause[0].upper()}{clause[1:]}."


def sentences(rng: random.Random, count: int) -> str:
    return "".join(sentence(rng) for _ in range(count))


def filler_text(rng: random.Random, source: str | None = None) -> str:
    """A few hundred tokens of text: generated, or a passage of `source` from a random word on."""
    if source is None:
        return sentences(rng, 32)
    at = rng.randrange(len(source))
    word = source.rfind(" ", max(0, at - 40), at)
    start = word + 1 if word >= 0 else at
    return " " + source[start : start + 2000]
