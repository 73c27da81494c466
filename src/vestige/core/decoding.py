"""Finds text however programs have escaped it, and says where it stands in the raw text.

Nothing says how a text was encoded, and a value may itself hold a `%` or a backslash. So a text has several readings,
one for each order in which its escapes can be undone, and a search goes through them all.
"""

import html
import json
import re
import unicodedata
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

Span = tuple[int, int]
Change = tuple[int, int, str]
"""Where something stands in a text, and what it reads as."""

MAX_LAYERS = 6
"""How many encodings, one inside another, are undone."""


def _utf8(mark: str) -> str:
    """A pattern for one character of two to four bytes, each written as `mark` and two hex digits."""
    rest = f"(?:{mark}(?i:[89ab][0-9a-f]))"
    return f"{mark}(?i:[cd][0-9a-f]{rest}|e[0-9a-f]{rest}{{2}}|f[0-4]{rest}{{3}})"


_HEX = "[0-9A-Fa-f]"
_LETTERS = {"n": "\n", "r": "\r", "t": "\t", "b": "\b", "f": "\f"}
_BACKSLASH = re.compile(
    rf"\\u[Dd][89ABab]{_HEX}{{2}}\\u[Dd][C-Fc-f]{_HEX}{{2}}|\\u{_HEX}{{4}}|\\U000{_HEX}{{5}}|\\u\{{{_HEX}{{1,5}}\}}|"
    + _utf8(r"\\x")
    + rf"|\\x{_HEX}{{2}}|\\[nrtbf -/:-@\[-`{{-~]"
)
_PERCENT = re.compile(f"{_utf8('%')}|%{_HEX}{{2}}|%u{_HEX}{{4}}")
_FORM = re.compile(rf"{_PERCENT.pattern}|\+")
_ENTITY = re.compile(rf"&(?:#[0-9]{{1,7}}|#[Xx]{_HEX}{{1,6}}|[A-Za-z][A-Za-z0-9]{{1,31}});")
# Not every byte: `id=41` is far more common than a quoted letter.
_QUOTED_PRINTABLE = re.compile(_utf8("=") + r"|=3D|=\r?\n")
_INVISIBLE = re.compile("[\u00ad\u200b-\u200f\u202a-\u202e\u2060-\u2064\u2066-\u2069\ufe0e\ufe0f\ufeff]")
_NOT_ASCII = re.compile(r"[\x00-\x7f]?[^\x00-\x7f]+")


def _from_bytes(escape: str) -> str:
    data = bytes.fromhex(re.sub(r"\\x|[%=]", "", escape))
    return data.decode("latin-1" if len(data) == 1 else "utf-8", "replace")


def _from_backslash(escape: str) -> str:
    if escape[1] == "x":
        return _from_bytes(escape)
    if escape[1] not in "uU":
        return _LETTERS.get(escape[1], escape[1])
    return str(json.loads(f'"{escape}"')) if escape.count("\\") == 2 else chr(int(escape[2:].strip("{}"), 16))


def _from_percent(escape: str) -> str:
    return " " if escape == "+" else chr(int(escape[2:], 16)) if escape[1] == "u" else _from_bytes(escape)


_ENCODINGS: tuple[tuple[re.Pattern[str], Callable[[str], str]], ...] = (
    (_BACKSLASH, _from_backslash),
    (_PERCENT, _from_percent),
    (_FORM, _from_percent),
    (_ENTITY, html.unescape),
    (_QUOTED_PRINTABLE, lambda escape: "" if escape[-1] == "\n" else _from_bytes(escape)),
)


class _Step(NamedTuple):
    """Where one change stands after it is made, and where it stood before."""

    start: int
    stop: int
    old_start: int
    old_stop: int


@dataclass(frozen=True)
class Reading:
    """A text with some of its encodings undone."""

    text: str
    _source: "Reading | None" = None
    _steps: tuple[_Step, ...] = ()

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

    def _changed(self, changes: Iterable[Change]) -> "Reading":
        parts, steps, at, length = [], [], 0, 0
        for start, stop, new in changes:
            if new != self.text[start:stop]:
                parts += [self.text[at:start], new]
                length += start - at + len(new)
                steps.append(_Step(length - len(new), length, start, stop))
                at = stop
        return Reading("".join(parts) + self.text[at:], self, tuple(steps)) if steps else self

    def _escapes(self) -> Iterator[Span]:
        """Those that this reading was the first to undo. No encoder needs one for a plain letter or digit."""
        for step in self._steps:
            new = self.text[step.start : step.stop]
            if self._source and not (new.isascii() and new.isalnum()):
                yield self._source.raw_span(step.old_start, step.old_stop)


def _decoded(text: str, pattern: re.Pattern[str], decode: Callable[[str], str]) -> Iterator[Change]:
    return ((*match.span(), decode(match[0])) for match in pattern.finditer(text))


def _unescaped(raw: str) -> list[Reading]:
    layer = [Reading(raw)]
    found = {raw: layer[0]}
    for _ in range(MAX_LAYERS):
        deeper = (one._changed(_decoded(one.text, *encoding)) for one in layer for encoding in _ENCODINGS)
        layer = [found.setdefault(one.text, one) for one in deeper if one.text not in found]
    return list(found.values())


def _normalized(text: str, form: Literal["NFC", "NFD", "NFKC"]) -> Iterator[Change]:
    """Each character together with those that combine with it."""

    def normal(part: str) -> str:
        return unicodedata.normalize(form, part)

    for run in () if unicodedata.is_normalized(form, text) else _NOT_ASCII.finditer(text):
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
        visible = one._changed(_decoded(one.text, _INVISIBLE, lambda _: ""))
        forms = [one._changed(_normalized(one.text, "NFC")), visible._changed(_normalized(visible.text, "NFKC"))]
        for form in [*forms, one._changed(_normalized(one.text, "NFD"))] if decompose else forms:
            found.setdefault(form.text, form)
    return list(found.values())


def readings(raw: str) -> list[Reading]:
    """The distinct ways to read a text, the raw one first. Most prose has no other.

    They undo backslash escapes (JSON's, and Python's and JavaScript's), percent-encoding, `+` for a space, HTML
    entities and quoted-printable, in any order. Each is also given in NFC, and in NFKC without invisible characters.
    """
    return _with_unicode_forms(_unescaped(raw))


def literal(value: str) -> re.Pattern[str]:
    """A pattern for `find`: the value in any Unicode form, also with quotes doubled as in SQL and CSV, or with CRLF."""
    forms = [one.text for one in _with_unicode_forms([Reading(value)]) if one.text.strip() or one.text == value]
    inside = {" ": "[ +]", "'": "''?", '"': '""?', "\n": r"\r?\n"}

    def pattern(form: str) -> str:
        return "".join(
            inside[one] if one in inside and 0 < at < len(form) - 1 else re.escape(one) for at, one in enumerate(form)
        )

    return re.compile("|".join(map(pattern, sorted(forms, key=len, reverse=True))))


def _merged(spans: Iterable[Span]) -> list[Span]:
    merged: list[Span] = []
    for start, stop in sorted(spans):
        if merged and start < merged[-1][1]:
            merged[-1] = (merged[-1][0], max(stop, merged[-1][1]))
        else:
            merged.append((start, stop))
    return merged


def _overlapping(spans: list[Span], start: int, stop: int) -> list[Span]:
    """Of spans that are in order and apart. With `start == stop`, the one that this place splits."""
    first = bisect_right(spans, start, key=lambda span: span[1])
    return spans[first : bisect_left(spans, stop, key=lambda span: span[0])]


def _json_escapes(raw: str) -> list[Span]:
    """Only in a text that is JSON is a backslash sure to begin an escape."""
    try:
        json.loads(raw)
    except (ValueError, RecursionError):
        return []
    return [match.span() for match in _BACKSLASH.finditer(raw)]


def _settled(raw: str, matches: dict[Span, str], escapes: list[Span]) -> Iterator[Span]:
    """Keeps a reading that has not undone an escape from taking its characters for text, as the `n` of `\\n`."""
    certain = _json_escapes(raw)
    whole = _merged(span for span in matches if not any(_overlapping(escapes, edge, edge) for edge in span))
    starts, stops = map(set, zip(*matches, strict=True))
    for (start, stop), text in matches.items():
        breaks = [(a, b) for a, b in _overlapping(certain, start, stop) if raw[a + 1] in "nrt" and raw[a:b] in text]
        if any((start < a and a in stops) or (b < stop and b in starts) for a, b in breaks):
            continue  # It runs over a line's end, at which the decoded match stops.

        if _overlapping(whole, start, stop):
            start = max([start, *(b for _, b in _overlapping(escapes, start, start))])
            stop = min([stop, *(a for a, _ in _overlapping(escapes, stop, stop))])
        if touched := _overlapping(certain, start, stop):
            first, last = touched[0][0], touched[-1][1]
            if len(touched) == 1 and first < start and stop <= last:
                continue  # The digits of an escape.
            start, stop = min(start, first), max(stop, last)
        if start < stop:
            yield start, stop


def find(pattern: re.Pattern[str], raw: str) -> list[Span]:
    """Where the pattern matches in any reading, as spans of `raw`: in order, apart and not empty."""
    unescaped = _unescaped(raw)
    # Only for a pattern that is itself decomposed: `[a-z]` must not match a part of `é`.
    every = _with_unicode_forms(unescaped, decompose=not unicodedata.is_normalized("NFC", pattern.pattern))
    matches = {
        one.raw_span(*match.span()): match[0] for one in every for match in pattern.finditer(one.text) if match[0]
    }
    if not matches or len(unescaped) == 1:
        return _merged(matches)
    return _merged(_settled(raw, matches, _merged(span for one in unescaped for span in one._escapes())))
