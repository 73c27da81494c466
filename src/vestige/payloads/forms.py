"""Synthetic values of the same form as an example, for secrets that no payload knows."""

import random
import re
import string
from collections.abc import Iterable

from vestige.core.payload import PAYLOADS as REGISTERED
from vestige.core.payload import Payload
from vestige.payloads import words

_PHRASE = re.compile(r"[^\W\d_]{2,}([ ,'’-]+[^\W\d_]+)+\.?")


def is_phrase(text: str) -> bool:
    return bool(_PHRASE.fullmatch(text)) and not text.isupper()


def digits(rng: random.Random, count: int) -> str:
    return "".join(rng.choices(string.digits, k=count))


def laid_out(characters: Iterable[str], like: str) -> str:
    """`characters` in the places of the letters and digits of `like`, with its separators between them."""
    remaining = iter(characters)
    return "".join(next(remaining) if character.isalnum() else character for character in like)


def same_classes(rng: random.Random, like: str) -> str:
    """A digit for each digit, a capital for each capital, and a small letter for any other letter."""
    classes = (
        string.digits
        if character.isdigit()
        else string.ascii_uppercase
        if character.isupper()
        else string.ascii_lowercase
        for character in like
        if character.isalnum()
    )
    return laid_out(map(rng.choice, classes), like)


class AnyForm(Payload):
    name, description, noun = "custom", "values like an example", "secret value"

    @property
    def lead(self) -> str:
        return ""

    def draw(self, rng: random.Random, like: str | None = None) -> str:
        like = like or "000000"
        if not is_phrase(like):
            return same_classes(rng, like)

        def word(match: re.Match[str]) -> str:
            return rng.choice(words.NAMES if match[0][0].isupper() else words.NOUNS)

        return re.sub(r"[^\W\d_]+", word, like)


ANY_FORM = AnyForm()


def payload_for(name: str = "", example: str = "") -> Payload:
    """The payload that a name or a data set's label stands for, or else the one that `example` looks like."""
    folded = re.sub(r"[\W_\d]+", "", name).casefold()
    for payload in REGISTERED.values() if name else ():
        if name.casefold() == payload.name or folded in payload.labels:
            return payload
    return next((payload for payload in REGISTERED.values() if example and payload.recognises(example)), ANY_FORM)
