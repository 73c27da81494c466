"""Looks for erased text, and its distinctive parts, in other text. It cannot see a paraphrase."""

import base64
import re
import unicodedata
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import accumulate
from typing import Literal, NamedTuple

from vestige.core.decoding import UNSPACED, readings
from vestige.core.text import Span

Kind = Literal["text", "number", "word", "phrase"]

PHRASE_WORDS = 6
FRAGMENT = 6
"""So many characters in a row give away a longer number or code."""

# In a script that puts no spaces between words, each character counts as one.
_WORD = re.compile(f"[{UNSPACED}](?<=\\w)|[^\\W_{UNSPACED}]+")
_NUMBER = re.compile(r"\d+(?:(?:[ ,./-]|\) ?)\d+)*")
_DIGITS = re.compile(r"\d+")
_CODE = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[A-Za-z\d]{4,}")
_SPACED = f"[^\\W{UNSPACED}]"
_EMAIL = re.compile(rf"(?<!{_SPACED})(?<![.+-])(?:{_SPACED}|[.+-])+@(?:{_SPACED}|-)+(?:\.(?:{_SPACED}|-)+)+")
_VALUE = re.compile(r"""(?:\b(?:is|was|are) |[:=] ?|['"`])([^\W\d]{5,})(?=['"`.,;!)\n]|$)""")
_MID_SENTENCE = re.compile(r"(?<=[^\W_]|,) ([^\W\d_]{3,})")
_EMBEDDED = re.compile(f"(?<=[{UNSPACED}])[A-Za-z]{{3,}}|(?<![A-Za-z])[A-Za-z]{{3,}}(?=[{UNSPACED}])")
_PARTICLES = "的了是在有和与與或我你您他她它们們这這那吗嗎呢吧就都也还還很请請把被给給对對不没沒什么麼个個要会會能可好"
_HAN = f"(?:(?![{_PARTICLES}])[\u3400-\u9fff])"
"""A Chinese character other than those that do the grammar."""
_UNSPACED_VALUES = (
    # After "is", "is called", "lives in" or a colon, or in quotes, to the end of the clause.
    re.compile(f"(?:[是为為は:]|住在|คือ|[는은] )\\s?([{UNSPACED}]{{3,}}?)(?=です|だ|입니다|ครับ|ค่ะ|[^{UNSPACED}]|$)"),
    re.compile(
        f"(?:叫做?|(?:名字|姓名)[是为為:]|名前は|ชื่อ|[「『“\"'])([{UNSPACED}]{{2,}}?)(?=です|と|ครับ|ค่ะ|[^{UNSPACED}]|$)"
    ),
    re.compile("([\u4e00-\u9fff\u30a1-\u30fc]{2,5})(?:さん|様)"),
    # A common surname and a given name; a run that is too long to be one everyday word.
    re.compile(f"(?=([王李张張刘劉陈陳杨楊黄黃赵趙吴吳徐孙孫胡朱郭林罗羅郑鄭梁宋唐韩韓冯馮邓鄧曹彭]{_HAN}{{2}}))"),
    re.compile(f"(?=({_HAN}{{{PHRASE_WORDS - 1}}}))"),
)
"""Without spaces or capitals, these tell a name or a value from the words around it."""
_GRAMMAR = re.compile(
    "(?: (?:a|an|the|this|that|and|or|but|if|of|to|in|on|at|for|with|from|is|are|was|were|be|do|does|can|has|have"
    "|it|you|your|my|we|what|when|where|which|how|please)){1,3}"
)
"""A rewording takes out such words, and they stand in every other turn."""


_BASE64 = re.compile(r"[\w+/-]{8,}", re.ASCII)
_CHINESE_DIGITS = re.compile("[〇零一二三四五六七八九]{4,}")
_TO_DIGITS = str.maketrans("〇零一二三四五六七八九", "00123456789")
_FOLDABLE = re.compile(r"[\u00c0-\u024f\u1e00-\u1eff]|[^\D0-9]")
_RUN_TOGETHER = 7
"""Text of so many letters is looked for inside longer words too, as in `JaneDoe99`."""


def _folded(text: str) -> str:
    """As long as the text, with ASCII digits, and Latin letters without their accents."""

    def plain(match: re.Match[str]) -> str:
        return str(int(match[0])) if match[0].isdecimal() else unicodedata.normalize("NFD", match[0])[0]

    if text.isascii():
        return text
    return _FOLDABLE.sub(plain, _CHINESE_DIGITS.sub(lambda match: match[0].translate(_TO_DIGITS), text))


def _base64_in(text: str) -> Iterator[tuple[Span, str]]:
    """Only reported: a part of such a run cannot be cut without spoiling the rest."""
    for match in _BASE64.finditer(text):
        with suppress(ValueError):
            yield match.span(), base64.urlsafe_b64decode(match[0] + "==").decode()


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
    return {word.casefold() for word in words if not word.islower() and (word.istitle() or len(word) >= 5)}


def _phrases(words: list[str]) -> Iterator[tuple[str, ...]]:
    return zip(*(words[at:] for at in range(PHRASE_WORDS)), strict=False)


class ErasedText:
    """What to look for. It is made for one erase, and not kept."""

    def __init__(self, texts: Sequence[str]) -> None:
        self._whole: dict[str, set[tuple[str, ...]]] = {}
        """Each erased text's words, by the first of them."""
        self._unspaced: dict[int, set[tuple[str, ...]]] = {}
        """Names and values in a script without spaces, by their length."""
        self._addresses: set[str] = set()
        self._numbers: set[str] = set()
        self._words: set[str] = set()
        self._capitalised: set[str] = set()
        self._fragments: set[str] = set()
        self._phrases: set[tuple[str, ...]] = set()
        for text in texts:
            every = [_folded(one.text) for one in readings(text)]
            for form in every:
                self._add_whole(form)
            self._add_parts(min(reversed(every), key=len))  # The digits of an escape are no number.

    def _add_whole(self, text: str) -> None:
        written = _WORD.findall(text)
        words = [word.casefold() for word in written]
        is_grammar = _GRAMMAR.fullmatch(" " + " ".join(words[:1] + written[1:]))
        if len("".join(words).encode()) >= 3 and not is_grammar:
            self._whole.setdefault(words[0], set()).add(tuple(words))

    def _add_parts(self, text: str) -> None:
        written = _WORD.findall(text)
        words = [word.casefold() for word in written]
        self._phrases.update(_phrases(words))
        self._addresses.update(_EMAIL.findall(text.casefold()))

        for number in _NUMBER.findall(text):
            whole = "".join(_DIGITS.findall(number))
            # Cards and accounts go by their last four digits.
            self._numbers |= _forms_of_number(number) | ({whole[-4:]} if len(whole) >= 8 else set())
            self._fragments |= _fragments(whole)
        codes = {word for word in words if _CODE.fullmatch(word)}
        self._fragments.update(*map(_fragments, codes))
        self._words |= codes | _names(text) | {word for word in words if len(word) >= 14}
        self._words |= {value.casefold() for value in _VALUE.findall(text)}
        if not text.isascii():
            self._words |= {word.casefold() for word in _EMBEDDED.findall(text) if word.istitle() or len(word) >= 5}
            for value in (value for pattern in _UNSPACED_VALUES for value in pattern.findall(text)):
                if len(characters := tuple(_WORD.findall(value))) >= 2:  # A longer one is found as a phrase.
                    self._unspaced.setdefault(min(len(characters), PHRASE_WORDS), set()).add(characters[:PHRASE_WORDS])
        self._capitalised |= {word.casefold() for word in written if word.istitle()}

    @cached_property
    def _run_together(self) -> re.Pattern[str]:
        joined = ("".join(words) for texts in self._whole.values() for words in texts if len(words) <= PHRASE_WORDS)
        return re.compile(
            "|".join(re.escape(one) for one in joined if sum(map(str.isalpha, one)) >= _RUN_TOGETHER) or "(?!)"
        )

    def _numbers_in(self, text: str) -> Iterator[Found]:
        for match in _NUMBER.finditer(text) if self._numbers else ():
            forms = _forms_of_number(match[0]) | set(_DIGITS.findall(match[0]))
            if forms & self._numbers or any(_fragments(form) & self._fragments for form in forms):
                yield Found(*match.span(), "number")

    def _words_in(self, text: str) -> Iterator[Found]:
        words = [word.casefold() for word in _WORD.findall(text)]
        distinct = set(words)
        wanted = distinct & self._words
        if distinct & self._capitalised:
            wanted |= self._capitalised & _names(text)
        if self._fragments:
            coded = (word for word in distinct if len(word) >= FRAGMENT and not word.isalpha() and not word.isdigit())
            wanted |= {word for word in coded if _fragments(word) & self._fragments}

        hits: list[tuple[int, int, Kind]] = []
        spaced = f" {'  '.join(words)} "
        for whole in (one for word in distinct & self._whole.keys() for one in self._whole[word]):
            at = -len(whole)
            for before in spaced.split(f" {'  '.join(whole)} ")[:-1]:
                at += len(whole) + len(before.split())
                hits.append((at, len(whole), "text"))
        if inside := list(self._run_together.finditer("".join(words))):
            ends = list(accumulate(map(len, words)))
            edges = ((bisect_right(ends, one.start()), bisect_right(ends, one.end() - 1)) for one in inside)
            hits += [(first, last + 1 - first, "text") for first, last in edges]
        if not self._phrases.isdisjoint(_phrases(words)):
            hits += [(at, PHRASE_WORDS, "phrase") for at, one in enumerate(_phrases(words)) if one in self._phrases]
        for count, values in () if text.isascii() else self._unspaced.items():
            hits += [(at, count, "word") for at in range(len(words)) if tuple(words[at : at + count]) in values]
        if wanted:
            hits += [(at, 1, "word") for at, word in enumerate(words) if word in wanted]
        places = list(_WORD.finditer(text)) if hits else []
        return (Found(places[at].start(), places[at + count - 1].end(), kind) for at, count, kind in hits)

    def _parts_in(self, text: str) -> Iterator[Found]:
        yield from self._words_in(text)
        yield from self._numbers_in(text)
        if self._addresses and "@" in text:
            yield from (
                Found(*one.span(), "word") for one in _EMAIL.finditer(text) if one[0].casefold() in self._addresses
            )

    def find(self, text: str) -> list[Found]:
        """In order, in any reading of the text. Finds that overlap are given as one."""
        found = [
            Found(*reading.raw_span(start, stop), kind)
            for reading in readings(text)
            for start, stop, kind in self._parts_in(_folded(reading.text))
        ]
        found += [Found(*span, one.kind) for span, plain in _base64_in(text) for one in self._parts_in(_folded(plain))]
        merged: list[Found] = []
        for one in sorted(found, key=lambda one: (one.start, -one.stop, one.kind != "text")):
            if merged and one.start < merged[-1].stop:
                merged[-1] = merged[-1]._replace(stop=max(one.stop, merged[-1].stop))
            else:
                merged.append(one)
        return merged
