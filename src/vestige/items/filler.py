"""Harmless text that pads a span and sets the distance."""

import random

from vestige.items import words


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


def filler_text(rng: random.Random, tokens: int, source: str | None = None) -> str:
    """Text of at least `tokens` words: generated, or `source` from a random word on, repeated if short."""
    if source is None:
        return sentences(rng, tokens // 4 + 1)
    start = source.rfind(" ", 0, rng.randrange(len(source))) + 1
    # No tokenizer in use averages 16 characters a token; the caller checks the count.
    length = 16 * tokens
    return (
        " " + (source[start : start + length] + f" {source[:length]}" * (length // len(source) + 1))[:length]
    )
