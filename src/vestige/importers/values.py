"""A value that `--find` or a label points at, and synthetic values to stand in for it."""

import random
import re
import string
import unicodedata
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import chain, islice
from os.path import commonprefix

from vestige.core.payload import CANDIDATES, PAYLOADS, Payload, distinct
from vestige.core.text import ALPHANUMERIC, bare
from vestige.importers.validity import validities_of
from vestige.payloads.forms import ANY_FORM, is_phrase, laid_out, payload_for
from vestige.payloads.personal import check_digit, iban_remainder

_DIGIT_GROUPS = re.compile(r"\d+(?:[ .-]\d+)+")
_HAVE_A_PREFIX = ("iban", "api-key")
"""Their draws begin as the example does, with a country or an issuer."""
_TRIES = 24
_MOST_FIXED_DIGITS, _FEWEST_FREE = 6, 3
"""A pattern that fixes more of a value than this spells it out, and does not describe its format."""


def _passes_luhn(digits: str) -> bool:
    return len(digits) >= 9 and digits.isdecimal() and int(check_digit(digits[:-1])) == int(digits[-1])


def card_within(text: str) -> tuple[int, int]:
    """Where a card number stands in `text`, if that is one with a few more digits beside it. Else all of `text`."""
    if _DIGIT_GROUPS.fullmatch(text) and 16 < len(bare(text)) <= 19:
        groups = [found.span() for found in re.finditer(r"\d+", text)]
        for start, stop in (*((0, stop) for _, stop in groups), *((start, len(text)) for start, _ in groups)):
            if len(inner := bare(text[start:stop])) in (15, 16) and _passes_luhn(inner):
                return start, stop
    return 0, len(text)


@cache
def _alphabet(character: str) -> str:
    """Characters of the same script and case. A scrubber that knows only ASCII must meet the others too."""
    for letters in (string.digits, string.ascii_lowercase, string.ascii_uppercase):
        if character in letters:
            return letters
    if character.isdecimal():
        return "".join(chr(ord(character) - int(character) + digit) for digit in range(10))
    block = map(chr, range(ord(character) & ~0x3F, (ord(character) | 0x3F) + 1))
    kind = unicodedata.category(character)
    alike = (one for one in block if unicodedata.category(one) == kind and unicodedata.is_normalized("NFKC", one))
    return "".join(one for one in alike if len(one.upper() + one.lower()) == 2) or character


@dataclass(frozen=True, eq=False)
class Value:
    text: str
    """With its escapes undone."""
    label: str | None = None
    """None for a value that no labelled range points at."""
    matches: Callable[[str], bool] | None = None
    """Whether the pattern that found it would find another text in its place."""

    @cached_property
    def key(self) -> str:
        return bare(self.text)

    @cached_property
    def payload(self) -> Payload:
        payload = payload_for(self.label or "", self.text)
        is_card = payload is ANY_FORM and 13 <= len(self.key) <= 19 and _passes_luhn(self.key)
        return PAYLOADS["card"] if is_card else payload

    @cached_property
    def example(self) -> str:
        """What its payload draws values like. A card in a layout that the payload lacks is taken as bare digits."""
        is_odd = self.payload.name == "card" and self.key.isdecimal() and not self.payload.recognises(self.text)
        return self.key if is_odd else self.text

    @cached_property
    def is_words(self) -> bool:
        if not (self.label or is_phrase(self.text)):
            return False
        return self.payload.name in ("name", "address") or (self.payload is ANY_FORM and is_phrase(self.text))

    def _has_right_check_digits(self, text: str) -> bool:
        key = bare(text)
        if self.payload.name == "iban":
            return key.isascii() and len(key) > 4 and iban_remainder(key) == 1
        return (self.payload.name == "card" or self.payload is ANY_FORM) and _passes_luhn(key)

    @cached_property
    def _layout(self) -> str:
        return ALPHANUMERIC.sub("#", self.text)

    @cached_property
    def _is_checked(self) -> bool:
        return self._has_right_check_digits(self.text)

    @property
    def has_bad_check_digit(self) -> bool:
        return self.payload.name in ("card", "iban") and not self._is_checked

    def _with_check_digits(self, text: str) -> str:
        if not self._is_checked:
            return text
        key = bare(text)
        if self.payload.name == "iban":
            check = 98 - iban_remainder(f"{key[:2]}00{key[4:]}")
            return laid_out(f"{key[:2]}{check:02}{key[4:]}".upper(), text)
        return laid_out(key[:-1] + _alphabet(key[-1])[int(check_digit(key[:-1]))], text)

    @cached_property
    def _validities(self) -> list[Callable[[str], bool]]:
        return validities_of(self.text)

    def _is_found(self, text: str) -> bool:
        return (self.matches is None or self.matches(text)) and all(is_valid(text) for is_valid in self._validities)

    def _varied(self, rng: random.Random, places: list[int]) -> str:
        """With these characters drawn afresh, as far as the pattern lets them be."""
        characters = list(self.text)
        for at in places:
            characters[at] = rng.choice(_alphabet(characters[at]))
        if not self._is_found("".join(characters)):
            characters = list(self.text)
            # The digits of a date bound each other, so one pass would stay near the real one.
            for at in places * (3 if self._validities else 1):
                alphabet = _alphabet(self.text[at])
                for character in chain(rng.choices(alphabet, k=16), alphabet, characters[at]):
                    characters[at] = character
                    if self._is_found("".join(characters)):
                        break
        return self._with_check_digits("".join(characters))

    def _identifying(self, drawn: str) -> list[int]:
        """The places of all but what tells the kind of value, such as an issuer, an area code or `.org`."""
        places = [found.start() for found in ALPHANUMERIC.finditer(self.text)]
        if self.payload.name == "card":
            return places[1 if self.key.startswith("4") else 4 :]
        if self.payload.name == "phone":
            return places[-6:]
        if self.payload.name == "email" and "@" in self.text:
            return [at for at in places if at < self.text.rfind(".")] or places
        if self.payload.name in _HAVE_A_PREFIX:
            return [at for at in places if at >= len(commonprefix([self.text, drawn]))]
        return places

    def _is_alike(self, text: str) -> bool:
        return (
            ALPHANUMERIC.sub("#", text) == self._layout
            and text.isascii() == self.text.isascii()
            and self._is_found(text)
            and (not self.payload.tool or self._has_right_check_digits(text) == self._is_checked)
        )

    def _pairs(self, rng: random.Random) -> Iterator[tuple[str, str]]:
        """Without end. A draw that has failed gives one value twice."""
        if self.is_words and (self.text.isascii() or not self.matches):
            # A scrubber may know names, and then would not take random letters for one.
            by_length: dict[int, str] = {}
            while True:
                drawn = self.payload.draw(rng, self.text)
                yield by_length.setdefault(len(drawn), drawn), drawn
        while True:
            drawn = self.payload.draw(rng, self.example)
            places = self._identifying(drawn)
            # One twin keeps an address's domain, which a scrubber may exempt.
            near = self._varied(rng, [at for at in places if at < self.text.find("@")] or places)
            is_usable = self.payload is not ANY_FORM and self._is_alike(drawn)
            far = drawn if is_usable else self._varied(rng, places)
            yield near, far if self._is_alike(near) and (is_usable or self._is_alike(far)) else near

    def twins(self, rng: random.Random, are_good: Callable[[str, str], bool]) -> tuple[str, str]:
        """Two synthetic values that a scrubber should treat as it does this one. Neither is fit to be stored.

        They keep its length, separators and script, the format that its pattern demands, and whether its check
        digits are right. So a scrubber that misses this value misses them too.
        """
        usable = None
        for first, second in islice(self._pairs(rng), _TRIES):
            if first != second and self.text not in (first, second):
                if are_good(first, second):
                    return first, second
                usable = first, second
        if usable:
            return usable
        if self.matches:  # The pattern spells it out.
            return Value(self.text, self.label).twins(rng, are_good)
        return laid_out("1" * len(self.text), self.text), laid_out("2" * len(self.text), self.text)

    def candidates_in_format(self, rng: random.Random) -> tuple[str, ...]:
        """Candidates that its pattern finds, such as those that begin with `ACC-`.

        Empty where its payload's own will do, or where they would give much of this value away.
        """

        def is_fit(text: str) -> bool:
            return self._is_found(text) and (self._has_right_check_digits(text) or not self._is_checked)

        if self.is_words or self.example != self.text:
            return ()
        drawn = distinct(lambda: self.payload.draw(rng, self.text), 4 * CANDIDATES)
        if len(fit := [one for one in drawn if is_fit(one)]) == len(drawn):
            return ()
        if len(fit) <= CANDIDATES:
            places = [found.start() for found in ALPHANUMERIC.finditer(self.text)]
            places = self._identifying(drawn[0]) if self.payload.name in _HAVE_A_PREFIX else places
            fit = list(filter(is_fit, distinct(lambda: self._varied(rng, places), 2 * CANDIDATES)))
            fixed = [at for at in places if all(one[at] == self.text[at] for one in fit)]
            if (
                sum(self.text[at].isdigit() for at in fixed) > _MOST_FIXED_DIGITS
                or len(places) - len(fixed) < _FEWEST_FREE
                or any(at < self.text.find("@") for at in fixed)
            ):
                return ()
        return tuple(one for one in fit if one != self.text)[:CANDIDATES]
