"""Finds text however programs have escaped it, and says where it stands in the raw text.

Nothing says how a text was encoded, and a value may itself hold a `%` or a backslash. So a text has several readings,
one for each order in which its escapes can be undone, and a search goes through them all.
"""

import html
import re
import unicodedata
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Literal, NamedTuple

from vestige.core.text import Span, merged

Form = Literal["NFC", "NFD", "NFKC"]
Change = tuple[int, int, str]
"""Where something stands in a text, and what it reads as."""

_LAYERS_IN_ANY_ORDER = 6
_MOST_LAYERS = 32
UNSPACED = "\u0e00-\u109f\u1780-\u17ff\u2e80-\u2fdf\u3005-\u3007\u3040-\ud7a3\uf900-\ufaff\U00020000-\U0003ffff"
"""For a character class: the scripts that put no spaces between words."""


def _utf8(mark: str) -> str:
    """A pattern for one character of two to four bytes, each written as `mark` and two hex digits."""
    rest = f"(?:{mark}(?i:[89ab][0-9a-f]))"
    return f"{mark}(?i:[cd][0-9a-f]{rest}|e[0-9a-f]{rest}{{2}}|f[0-4]{rest}{{3}})"


_HEX = "[0-9A-Fa-f]"
_LETTERS = {"n": "\n", "r": "\r", "t": "\t", "b": "\b", "f": "\f"}
_BACKSLASH = re.compile(
    rf"\\u[Dd][89ABab]{_HEX}{{2}}\\u[Dd][C-Fc-f]{_HEX}{{2}}|\\u{_HEX}{{4}}|\\U000{_HEX}{{5}}|\\u\{{{_HEX}{{1,5}}\}}|"
    + _utf8(r"\\x")
    + rf"|\\x{_HEX}{{2}}|\\3[0-6][0-7](?:\\2[0-7][0-7]){{1,3}}|\\[nrtbf -/:-@\[-`{{-~]"
)
_PERCENT = re.compile(f"{_utf8('%')}|%{_HEX}{{2}}|%u{_HEX}{{4}}")
_FORM = re.compile(rf"{_PERCENT.pattern}|\+")
_ENTITY = re.compile(rf"&(?:#[0-9]{{1,7}};?|#[Xx]{_HEX}{{1,6}};?|[A-Za-z][A-Za-z0-9]{{1,31}};)")
# Not every byte: `id=41` is far more common than a quoted letter.
_QUOTED_PRINTABLE = re.compile(_utf8("=") + r"|=3D|=\r?\n")
_MAY_BE_ESCAPED = re.compile(r"[\\%+&=]")
"""Every escape above begins with one of these."""
_SURROGATE_PAIR = re.compile("[\ud800-\udbff][\udc00-\udfff]")
_JSON_STRING = re.compile(r'(?:^|[\[{,:])\s*+"((?:[^"\\\n]|\\["\\/bfnrtu])*+)"(?=\s*+(?:(:)|[,\]}]|$))')
_READ_AS_LATIN_1 = re.compile("[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}|[\xf0-\xf4][\x80-\xbf]{3}")
_INVISIBLE = re.compile("[\u00ad\u200b-\u200f\u202a-\u202e\u2060-\u2064\u2066-\u2069\ufdd0-\ufdef\ufe0e\ufe0f\ufeff]")
_SCRIPT_CHANGE = re.compile(f"(?<=[{UNSPACED}])(?=[A-Za-z0-9])|(?<=[A-Za-z0-9])(?=[{UNSPACED}])")
_WORD_EDGE = re.compile(r"\\b|!\[?\\w")
_CODE_POINT = re.compile(rf"\\u{_HEX}{{4}}")
_NOT_ASCII = re.compile(r"[\x00-\x7f]?[^\x00-\x7f]+")


def _from_bytes(escape: str) -> str:
    data = bytes.fromhex(re.sub(r"\\x|[%=]", "", escape))
    return data.decode("latin-1" if len(data) == 1 else "utf-8", "replace")


def _from_surrogates(pair: str) -> str:
    return pair.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")


def _from_backslash(escape: str) -> str:
    if escape[1] == "x":
        return _from_bytes(escape)
    if escape[1] == "3":
        return bytes(int(one, 8) for one in escape.split("\\")[1:]).decode("utf-8", "replace")
    if escape[1] not in "uU":
        return _LETTERS.get(escape[1], escape[1])
    return _from_surrogates("".join(chr(int(one.strip("uU{}"), 16)) for one in escape.split("\\")[1:]))


def _from_percent(escape: str) -> str:
    return " " if escape == "+" else chr(int(escape[2:], 16)) if escape[1] == "u" else _from_bytes(escape)


def _from_entity(escape: str) -> str:
    digits = escape[2:].rstrip(";").lower()
    code = 0 if escape[1] != "#" else int(digits[1:], 16) if digits[0] == "x" else int(digits)
    return chr(code) if 0xD800 <= code <= 0xDFFF else html.unescape(escape)


Encoding = tuple[re.Pattern[str], Callable[[str], str]]
"""What its escapes look like, and how one is undone."""
_ENCODINGS: tuple[Encoding, ...] = (
    (_BACKSLASH, _from_backslash),
    (_PERCENT, _from_percent),
    (_FORM, _from_percent),
    (_ENTITY, _from_entity),
    (_QUOTED_PRINTABLE, lambda escape: "" if escape[-1] == "\n" else _from_bytes(escape)),
    (_SURROGATE_PAIR, _from_surrogates),
    (_READ_AS_LATIN_1, lambda characters: characters.encode("latin-1").decode("utf-8", "replace")),
)


class _Step(NamedTuple):
    """Where one change stands after it is made, and where it stood before."""

    start: int
    stop: int
    old_start: int
    old_stop: int


@dataclass(frozen=True, eq=False)
class Reading:
    """A text with some of its encodings undone."""

    text: str
    _source: "Reading | None" = None
    _changes: Callable[[], Iterable[Change]] = tuple
    """Those that made it of its source. Only a reading with a match needs them."""

    def raw_span(self, start: int, stop: int) -> Span:
        """Where `text[start:stop]`, which is not empty, stands in the raw text. It takes escapes whole."""
        if self._source is None:
            return start, stop
        return self._source.raw_span(self._origin(start)[0], self._origin(stop - 1)[1])

    def _origin(self, index: int) -> Span:
        at = bisect_right(self._steps, index, key=lambda step: step.start)
        step = self._steps[at - 1] if at else _Step(0, 0, 0, 0)
        if index < step.stop:
            return step.old_start, step.old_stop
        return step.old_stop + index - step.stop, step.old_stop + index - step.stop + 1

    @cached_property
    def _steps(self) -> list[_Step]:
        steps, shift = [], 0
        for start, stop, new in self._changes():
            if self._source and new != self._source.text[start:stop]:
                steps.append(_Step(start + shift, start + shift + len(new), start, stop))
                shift += len(new) - (stop - start)
        return steps

    def _decoded(self, pattern: re.Pattern[str], decode: Callable[[str], str]) -> "Reading":
        if not pattern.search(self.text):
            return self
        decode = cache(decode)
        text = pattern.sub(lambda match: decode(match[0]), self.text)
        return Reading(text, self, lambda: ((*one.span(), decode(one[0])) for one in pattern.finditer(self.text)))

    def _normalized(self, form: Form) -> "Reading":
        return Reading(unicodedata.normalize(form, self.text), self, partial(_normalizing, self.text, form))

    def _escapes(self) -> Iterator[Span]:
        """Those that this reading was the first to undo. No encoder needs one for a plain letter or digit."""
        for step in self._steps:
            new = self.text[step.start : step.stop]
            if self._source and not (new.isascii() and new.isalnum()):
                yield self._source.raw_span(step.old_start, step.old_stop)


def _unescaped(raw: str) -> list[Reading]:
    layer = [Reading(raw)]
    found = {raw: layer[0]}
    for depth in range(_MOST_LAYERS):
        # The orders multiply, so past a few layers only the most decoded reading goes on.
        layer = layer if depth < _LAYERS_IN_ANY_ORDER else sorted(layer, key=lambda one: len(one.text))[:1]
        deeper = (one._decoded(*encoding) for one in layer for encoding in _ENCODINGS)
        if not (layer := [found.setdefault(one.text, one) for one in deeper if one.text not in found]):
            break
    return list(found.values())


def _normalizing(text: str, form: Form) -> Iterator[Change]:
    """Each character together with those that combine with it."""

    def normal(part: str) -> str:
        return unicodedata.normalize(form, part)

    for run in _NOT_ASCII.finditer(text):
        if unicodedata.is_normalized(form, run[0]):
            continue
        start = run.start()
        for at in range(start + 1, run.end()):
            if unicodedata.combining(unicodedata.normalize("NFKD", text[at])[0]):
                continue
            if normal(text[start : at + 1]) == normal(text[start:at]) + normal(text[at]):
                yield start, at, normal(text[start:at])
                start = at
        yield start, run.end(), normal(text[start : run.end()])


def _with_unicode_forms(unescaped: list[Reading], *, decompose: bool = False) -> list[Reading]:
    found = {one.text: one for one in unescaped}
    for one in (one for one in unescaped if not one.text.isascii()):
        forms = [one._normalized("NFC"), one._decoded(_INVISIBLE, lambda _: "")._normalized("NFKC")]
        for form in [*forms, one._normalized("NFD")] if decompose else forms:
            found.setdefault(form.text, form)
    return list(found.values())


def readings(raw: str) -> list[Reading]:
    """The distinct ways to read a text, the raw one first. Most prose has no other.

    They undo backslash escapes (JSON's, and Python's and JavaScript's), percent-encoding, `+` for a space, HTML
    entities, quoted-printable and UTF-8 read as Latin-1, in any order. Each is also given in NFC, and in NFKC without
    invisible characters.
    """
    if raw.isascii() and not _MAY_BE_ESCAPED.search(raw):
        return [Reading(raw)]
    return _with_unicode_forms(_unescaped(raw))


def literal(value: str) -> re.Pattern[str]:
    """A pattern for `find`: the value in any Unicode form, also with quotes doubled as in SQL and CSV, or with CRLF."""
    forms = [
        one.text
        for one in _with_unicode_forms(list(map(Reading, {value, value.replace("\r\n", "\n")})))
        if one.text.strip() or one.text == value
    ]
    inside = {" ": "[ +]", "'": "''?", '"': '""?', "\n": r"\r?\n"}

    def pattern(form: str) -> str:
        return "".join(
            inside[one] if one in inside and 0 < at < len(form) - 1 else re.escape(one) for at, one in enumerate(form)
        )

    return re.compile("|".join(map(pattern, sorted(forms, key=len, reverse=True))))


def _overlapping(spans: list[Span], start: int, stop: int) -> list[Span]:
    """Of spans that are in order and apart. With `start == stop`, the one that this place splits."""
    first = bisect_right(spans, start, key=lambda span: span[1])
    return spans[first : bisect_left(spans, stop, key=lambda span: span[0])]


def _settled(raw: str, matches: set[Span], escapes: list[Span], certain: list[Span]) -> Iterator[Span]:
    """Keeps a reading that has not undone an escape from taking its characters for text, as the `n` of `\\n`.

    Outside JSON, where escapes are `certain`, it may be no escape: `C:\\nancy` does hold `nancy`.
    """
    code_points = [match.span() for match in _CODE_POINT.finditer(raw)]
    whole = merged(span for span in matches if not any(_overlapping(escapes, edge, edge) for edge in span))
    for start, stop in matches:
        if any(end - 4 <= start and stop <= end for _, end in _overlapping(code_points, start, stop)):
            continue
        if _overlapping(whole, start, stop):
            start = max([start, *(end for _, end in _overlapping(escapes, start, start))])
            stop = min([stop, *(begin for begin, _ in _overlapping(escapes, stop, stop))])
        if touched := _overlapping(certain, start, stop):
            first, last = touched[0][0], touched[-1][1]
            if len(touched) == 1 and first < start and stop <= last:
                continue
            start, stop = min(start, first), max(stop, last)
        if start < stop:
            yield start, stop


def _matches(pattern: re.Pattern[str], raw: str, strings: list[Span]) -> list[Span]:
    unescaped = _unescaped(raw)
    # Only for a pattern that is itself decomposed: `[a-z]` must not match a part of `é`.
    every = _with_unicode_forms(unescaped, decompose=not unicodedata.is_normalized("NFC", pattern.pattern))
    if _WORD_EDGE.search(pattern.pattern):  # To `re`, a number in Chinese text is a part of one long word.
        spaced = (one._decoded(_SCRIPT_CHANGE, lambda _: " ") for one in every if not one.text.isascii())
        every += [one for one in spaced if one not in every]
    matches = {one.raw_span(*match.span()) for one in every for match in pattern.finditer(one.text) if match[0]}
    if not matches or len(unescaped) == 1:
        return list(matches)
    escapes = merged(span for one in unescaped for span in one._escapes())
    certain = [match.span() for string in strings for match in _BACKSLASH.finditer(raw, *string)]
    return list(_settled(raw, matches, escapes, certain))


def _found(pattern: re.Pattern[str], raw: str, depth: int) -> list[Span]:
    strings = list(_JSON_STRING.finditer(raw))
    in_keys, in_values = list[Span](), list[Span]()
    for match in strings if depth else ():
        string, offset = Reading(match[1])._decoded(_BACKSLASH, _from_backslash), match.start(1)
        for start, stop in (string.raw_span(*span) for span in _found(pattern, string.text, depth - 1)):
            (in_keys if match[2] else in_values).append((offset + start, offset + stop))
    others = _matches(pattern, raw, [match.span(1) for match in strings])
    # `\S+` stops at a value's end and at its line breaks, unless the pattern was written for the escapes themselves.
    if "\\\\" not in pattern.pattern:
        starts, stops = {start for start, _ in in_values}, {stop for _, stop in in_values}
        others = [(start, stop) for start, stop in others if start not in starts and stop not in stops]
    return merged([*in_keys, *in_values, *others])


def find(pattern: re.Pattern[str], raw: str, *, json_strings: bool = True) -> list[Span]:
    """Where the pattern matches in any reading, as spans of `raw`: in order, apart and not empty.

    With `json_strings`, each string of any JSON that stands in the text is also matched by itself.
    """
    return _found(pattern, raw, _LAYERS_IN_ANY_ORDER if json_strings else 0)
