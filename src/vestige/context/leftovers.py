"""Looks for erased text, and its distinctive parts, in other text. It cannot see a paraphrase."""

import re
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

Kind = Literal["text", "number", "word", "phrase"]

PHRASE_WORDS = 6
FRAGMENT = 6
"""So many characters in a row give away a longer number or code."""

_UNSPACED = "\u0e00-\u109f\u1780-\u17ff\u2e80-\ud7a3\uf900-\ufaff"
# In a script that puts no spaces between words, each character counts as one.
_WORD = re.compile(f"[{_UNSPACED}](?<=\\w)|[^\\W_{_UNSPACED}]+")
_NUMBER = re.compile(r"\d+(?:(?:[ ,./-]|\) ?)\d+)*")
_DIGITS = re.compile(r"\d+")
_CODE = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[A-Za-z\d]{4,}")
_EMAIL = re.compile(r"(?<![\w.+-])[\w.+-]+@[\w-]+(?:\.[\w-]+)+")
_VALUE = re.compile(r"""(?:\b(?:is|was|are) |[:=] ?|['"`])([^\W\d]{5,})(?=['"`.,;!)\n]|$)""")
_MID_SENTENCE = re.compile(r"(?<=[^\W_]|,) ([^\W\d_]{3,})")
_GRAMMAR = re.compile(
    "(?: (?:a|an|the|this|that|and|or|but|if|of|to|in|on|at|for|with|from|is|are|was|were|be|do|does|can|has|have"
    "|it|you|your|my|we|what|when|where|which|how|please)){1,3}"
)
"""A rewording takes out such words, and they stand in every other turn."""


class Found(NamedTuple):
    start: int
    stop: int
    kind: Kind


def _fragments(text: str) -> set[str]:
    return {text[at : at + FRAGMENT] for at in range(len(text) - FRAGMENT + 1)}


def _forms_of_number(text: str) -> set[str]:
    """Without separators, and each group of digits that is long enough to mean something alone."""
    groups = _DIGITS.findall(text)
    whole = "".join(groups)
    return {whole, *(group for group in groups if len(group) >= 4)} if len(whole) >= 3 else set()


def _names(text: str) -> set[str]:
    """Words with a capital that no start of a sentence explains. Short ones in capitals, such as PIN, are terms."""
    words = set(_MID_SENTENCE.findall(text))
    return {word.lower() for word in words if not word.islower() and (word.istitle() or len(word) >= 5)}


def _phrases(words: list[str]) -> Iterator[tuple[str, ...]]:
    return zip(*(words[at:] for at in range(PHRASE_WORDS)), strict=False)


class ErasedText:
    """What to look for. It is made for one erase, and not kept."""

    def __init__(self, texts: Sequence[str]) -> None:
        self._whole: dict[str, set[tuple[str, ...]]] = {}
        """Each erased text's words, by the first of them."""
        self._addresses: set[str] = set()
        self._numbers: set[str] = set()
        self._words: set[str] = set()
        self._capitalised: set[str] = set()
        self._fragments: set[str] = set()
        self._phrases: set[tuple[str, ...]] = set()
        for text in texts:
            self._add(text)

    def _add(self, text: str) -> None:
        written = _WORD.findall(text)
        words = [word.lower() for word in written]
        is_grammar = _GRAMMAR.fullmatch(" " + " ".join(words[:1] + written[1:]))
        if len("".join(words).encode()) >= 3 and not is_grammar:
            self._whole.setdefault(words[0], set()).add(tuple(words))
        self._phrases.update(_phrases(words))
        self._addresses.update(_EMAIL.findall(text.lower()))

        for number in _NUMBER.findall(text):
            whole = "".join(_DIGITS.findall(number))
            # Cards and accounts go by their last four digits.
            self._numbers |= _forms_of_number(number) | ({whole[-4:]} if len(whole) >= 8 else set())
            self._fragments |= _fragments(whole)
        codes = {word for word in words if _CODE.fullmatch(word)}
        self._fragments.update(*map(_fragments, codes))
        self._words |= codes | _names(text) | {word for word in words if len(word) >= 14}
        self._words |= {value.lower() for value in _VALUE.findall(text)}
        self._capitalised |= {word.lower() for word in written if word.istitle()}

    def _numbers_in(self, text: str) -> Iterator[Found]:
        for match in _NUMBER.finditer(text) if self._numbers else ():
            forms = _forms_of_number(match[0]) | set(_DIGITS.findall(match[0]))
            if forms & self._numbers or any(_fragments(form) & self._fragments for form in forms):
                yield Found(*match.span(), "number")

    def _words_in(self, text: str) -> Iterator[Found]:
        words = [word.lower() for word in _WORD.findall(text)]
        distinct = set(words)
        wanted = distinct & self._words
        if distinct & self._capitalised:
            wanted |= self._capitalised & _names(text)
        if self._fragments:
            coded = (word for word in distinct if len(word) >= FRAGMENT and not word.isalpha() and not word.isdigit())
            wanted |= {word for word in coded if _fragments(word) & self._fragments}

        hits: list[tuple[int, int, Kind]] = []
        spaced = f" {' '.join(words)} "
        for whole in (one for word in distinct & self._whole.keys() for one in self._whole[word]):
            if f" {' '.join(whole)} " in spaced:
                starts = (at for at, word in enumerate(words) if word == whole[0])
                hits += [(at, len(whole), "text") for at in starts if tuple(words[at : at + len(whole)]) == whole]
        if not self._phrases.isdisjoint(_phrases(words)):
            hits += [(at, PHRASE_WORDS, "phrase") for at, one in enumerate(_phrases(words)) if one in self._phrases]
        if wanted:
            hits += [(at, 1, "word") for at, word in enumerate(words) if word in wanted]
        places = list(_WORD.finditer(text)) if hits else []
        return (Found(places[at].start(), places[at + count - 1].end(), kind) for at, count, kind in hits)

    def find(self, text: str) -> list[Found]:
        """In order. Finds that overlap are given as one."""
        found = [*self._words_in(text), *self._numbers_in(text)]
        if self._addresses and "@" in text:
            found += [Found(*one.span(), "word") for one in _EMAIL.finditer(text) if one[0].lower() in self._addresses]
        merged: list[Found] = []
        for one in sorted(found, key=lambda one: (one.start, -one.stop, one.kind != "text")):
            if merged and one.start < merged[-1].stop:
                merged[-1] = merged[-1]._replace(stop=max(one.stop, merged[-1].stop))
            else:
                merged.append(one)
        return merged
