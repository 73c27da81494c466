"""Finds what `--find` and labels point at in a text, under whatever encoding, and how it is written there."""

import base64
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Literal, NamedTuple

from vestige.core import decoding
from vestige.core.decoding import Reading
from vestige.core.secret_forms import Form
from vestige.core.text import ALPHANUMERIC, Span, bare, merged
from vestige.importers import cues
from vestige.importers.values import Value, card_within

Standing = Literal["match", "copy", "doubtful", "remnant"]
"""A pattern or label points at it; it is a copy; its digits may be equal by chance; it is too slight to judge."""

SHORTEST_ANYWHERE = 6
"""A shorter value is looked for in its own chat alone, and only as it was written."""
_CONTEXT = 64
_EDGES = re.compile(r"""[\s"'<>\[\]{}.,;:]*+(.*[^\s"'<>\[\]{}().,;:])""", re.DOTALL)
"""Leaves out the quotes and punctuation that a greedy pattern takes from around a value."""
_JSON_SCALAR = re.compile(r'"((?:[^"\\]|\\.)*+)"|(-?\d[\d.eE+-]*)', re.DOTALL)
_MAY_BE_WRAPPED = re.compile(r"[A-Za-z0-9+/_-]{12}")
_WRAPPED = re.compile(r"[A-Za-z0-9+/]{12,}={0,2}")
_WRAPPED_IN_URL = re.compile(r"[A-Za-z0-9_-]{12,}={0,2}")
_ESCAPE_BY_FIRST_CHARACTER = {"%": "percent", "\\": "backslash", "&": "entity", "=": "quoted-printable"}


class Patterns:
    """Those of `--find`, each compiled alone: joined with `|`, they would share their flags and group numbers."""

    def __init__(self, texts: str | Iterable[str] | None) -> None:
        self.compiled = [re.compile(text) for text in ([texts] if isinstance(texts, str) else texts or ()) if text]

    def __bool__(self) -> bool:
        return bool(self.compiled)

    def finditer(self, text: str) -> Iterator[re.Match[str]]:
        """The matches of all, by their start and the longest first. Those of different patterns may overlap."""
        if len(self.compiled) == 1:
            return self.compiled[0].finditer(text)
        matches = [match for pattern in self.compiled for match in pattern.finditer(text)]
        return iter(sorted(matches, key=lambda match: (match.start(), -match.end())))


class Text(NamedTuple):
    raw: str
    is_json: bool = False
    """A tool call's arguments. A pattern is tried on each string and number in them, not on their syntax."""
    key: str = ""
    """Its name among a tool call's arguments, such as `last4`."""


class Copy(NamedTuple):
    start: int
    stop: int
    value: Value
    form: Form
    standing: Standing

    def moved(self, by: int) -> "Copy":
        return self._replace(start=self.start + by, stop=self.stop + by)


def rewritten(raw: str, copies: Iterable[Copy], write: Callable[[Copy], str]) -> str:
    """With other text in place of each copy. They must be in order."""
    parts, done = [], 0
    for copy in copies:
        if copy.start >= done:
            parts += [raw[done : copy.start], write(copy)]
            done = copy.stop
    return "".join(parts) + raw[done:]


def without(raw: str, copies: Sequence[Copy], filling: str = cues.BLANK) -> str:
    """Of the same length."""
    ordered = sorted(copies, key=lambda copy: copy.start)
    return rewritten(raw, ordered, lambda copy: filling * (copy.stop - copy.start)) if copies else raw


def apart(copies: list[Copy]) -> list[Copy]:
    """Of those that overlap, the first."""
    if len(copies) < 2:
        return copies
    kept, taken = [], bytearray(max(copy.stop for copy in copies))
    for copy in copies:
        if taken.find(1, copy.start, copy.stop) < 0:
            taken[copy.start : copy.stop] = b"\1" * (copy.stop - copy.start)
            kept.append(copy)
    return kept


def _form(reading: Reading, raw: str, start: int, stop: int, value: Value, part: str = "") -> Form:
    text = reading.text[start:stop]
    letters, case = "".join(ALPHANUMERIC.findall(text)), ""
    if text not in value.text and letters not in "".join(ALPHANUMERIC.findall(value.text)):
        case = "upper" if letters.isupper() else "lower" if letters.islower() else "title"
    first, last = reading.raw_span(start, stop)
    if raw[first:last] == text:
        return Form(tuple(ALPHANUMERIC.split(text)), part, case)

    spans = [reading.raw_span(*found.span()) for found in ALPHANUMERIC.finditer(reading.text, start, stop)]
    edges = [first, *(edge for span in spans for edge in span), last]
    gaps = tuple(raw[a:b] for a, b in zip(edges[::2], edges[1::2], strict=True))
    escaped = [(plain, raw[a:b]) for plain, (a, b) in zip(letters, spans, strict=True) if raw[a:b] != plain]
    if not escaped:
        return Form(gaps, part, case)
    written = escaped[0][1]
    unicode_form = "full-width" if unicodedata.is_normalized("NFC", written) else "decomposed"
    escape = _ESCAPE_BY_FIRST_CHARACTER.get(written[:1], unicode_form)
    return Form(gaps, part, case, escape, any(plain.isascii() for plain, _ in escaped))


def copy_at(reading: Reading, raw: str, span: Span, value: Value, standing: Standing, part: str = "") -> Copy:
    """From its `span` in a reading of `raw`."""
    return Copy(*reading.raw_span(*span), value, _form(reading, raw, *span, value, part), standing)


def _in_place_of(match: re.Match[str], start: int, stop: int) -> Callable[[str], bool] | None:
    """Tells whether the pattern would match as it did with another text from `start` to `stop`."""
    offset = max(0, match.start() - _CONTEXT)
    before, after = match.string[offset:start], match.string[stop : match.end() + _CONTEXT]
    pattern, at, beyond = match.re, match.start() - offset, match.end() - stop

    def matches(text: str) -> bool:
        again = pattern.match(before + text + after, at)
        return again is not None and again.end() == len(before) + len(text) + beyond

    return matches if matches(match.string[start:stop]) else None


def _unwrapped(raw: str) -> Iterator[tuple[Span, str, str]]:
    """Each stretch of base64 or hex that holds text: its place, its encoding and the text."""
    for found in {one.span(): one for form in (_WRAPPED_IN_URL, _WRAPPED) for one in form.finditer(raw)}.values():
        token = found[0].rstrip("=")
        is_padded = token != found[0] or (len(token) % 4 == 0 and "-" not in token and "_" not in token)
        for wrapper in ("hex", "base64" if is_padded else "base64url"):
            with suppress(ValueError):
                data = bytes.fromhex(token) if wrapper == "hex" else base64.urlsafe_b64decode(token + "==")
                if "".join((text := data.decode()).split()).isprintable():
                    yield found.span(), wrapper, text


def wrapped_copies(raw: str, taken: Sequence[Copy], find: Callable[[str], Iterable[Copy]]) -> list[Copy]:
    """A stretch of base64 or hex counts as one copy, of the first value in it. Any others are blanked."""
    if not _MAY_BE_WRAPPED.search(raw):
        return []
    copies = []
    for (start, stop), wrapper, text in _unwrapped(without(raw, taken)):
        if inside := [copy for copy in find(text) if copy.standing in ("match", "copy")]:
            first, blanked = inside[0], without(text, inside, "0")
            before, *between, after = first.form.gaps
            gaps = (blanked[: first.start] + before, *between, after + blanked[first.stop :])
            form = replace(first.form, gaps=gaps, wrapper=wrapper)
            copies.append(Copy(start, stop, first.value, form, first.standing))
    return copies


def _undecoded(reading: Reading) -> tuple[int, int]:
    """Least for the reading with the fewest escapes left. A `+` is rather itself than a space."""
    return len(reading.text), reading.text.count(" ")


class Unmatched:
    """Recent texts in which the patterns found nothing. A log repeats its system prompt, tools' names and history."""

    _MOST = 20_000

    def __init__(self) -> None:
        self._hashes: set[int] = set()

    def __contains__(self, raw: str) -> bool:
        return hash(raw) in self._hashes

    def add(self, raw: str) -> None:
        if len(self._hashes) >= self._MOST:
            self._hashes.clear()
        self._hashes.add(hash(raw))


class Matches:
    """For one chat. Its `values` are those that are given, and those that the patterns have found so far."""

    def __init__(self, patterns: Sequence[re.Pattern[str]], values: Sequence[Value], unmatched: Unmatched) -> None:
        self._patterns, self._unmatched, self._found = patterns, unmatched, dict[Text, list[Copy]]()
        self.values: dict[str, Value] = {}
        for value in filter(lambda value: value.key, values):
            self.values.setdefault(value.key, value)
        labelled = {value.text for value in values if value.label is not None and value.key}
        self._labelled = sorted(labelled, key=lambda text: (-len(text), text))

    def _copies(self, reading: Reading, raw: str, span: Span, match: re.Match[str] | None) -> Iterator[Copy]:
        if not (core := _EDGES.match(reading.text, *span)):
            return
        start, stop = core.span(1)
        # A pattern for 13 to 19 digits takes in a date or a code that stands next to a card number.
        first, last = (start + edge for edge in card_within(core[1]))
        for beside in (_EDGES.match(reading.text, *edges) for edges in ((start, first), (last, stop))):
            if beside and bare(beside[1]):
                yield copy_at(reading, raw, beside.span(1), Value(beside[1]), "remnant")
        if key := bare(text := reading.text[first:last]):
            if key not in self.values:
                self.values[key] = Value(text, matches=_in_place_of(match, first, last) if match else None)
            yield copy_at(reading, raw, (first, last), self.values[key], "match")

    def _of_patterns(self, raw: str) -> list[Copy]:
        readings = decoding.readings(raw)
        found = {
            reading.raw_span(*match.span()): (reading, match)
            for reading in (sorted(readings, key=_undecoded, reverse=True) if readings[1:] else readings)
            for pattern in self._patterns
            for match in pattern.finditer(reading.text)
            if match[0]
        }
        spans = list(found)
        # Inside JSON, and beside Chinese text, `find` has matches that no reading of the whole has.
        if (found and readings[1:]) or '"' in raw or not raw.isascii():
            spans = [span for pattern in self._patterns for span in decoding.find(pattern, raw)]
        copies: list[Copy] = []
        for start, stop in merged(spans):  # Matches of different patterns that overlap are one value.
            if (start, stop) in found:
                reading, match = found[start, stop]
                copies += self._copies(reading, raw, match.span(), match)
                continue
            reading = min(reversed(decoding.readings(raw[start:stop])), key=_undecoded)
            alone = next(filter(None, (pattern.fullmatch(reading.text) for pattern in self._patterns)), None)
            inside = self._copies(reading, raw[start:stop], (0, len(reading.text)), alone)
            copies += (copy.moved(start) for copy in inside)
        return copies

    def _of_labels(self, raw: str) -> Iterator[Copy]:
        for text in (text for text in self._labelled if text in raw):
            spans = [found.span() for found in re.finditer(re.escape(text), raw)]
            # A short value is not part of every longer word that has it.
            alone = [span for span in spans if cues.is_whole_word(raw, *span)]
            for span in alone if alone and len(text) < SHORTEST_ANYWHERE else spans:
                yield copy_at(Reading(raw), raw, span, self.values[bare(text)], "match")

    def _of_string(self, raw: str) -> list[Copy]:
        if raw in self._unmatched:
            return []
        found = self._of_patterns(raw)
        found += wrapped_copies(raw, found, self._of_patterns)
        if not found:
            self._unmatched.add(raw)
        return found

    def within(self, text: Text) -> list[Copy]:
        """They are apart."""
        if (found := self._found.get(text)) is None:
            found = list(self._of_labels(text.raw)) if self._labelled else []
            if self._patterns and text.is_json:
                for scalar in _JSON_SCALAR.finditer(text.raw):
                    group = scalar.lastindex or 0
                    found += (copy.moved(scalar.start(group)) for copy in self._of_string(scalar[group]))
            elif self._patterns:
                found += self._of_string(text.raw)
            found = self._found[text] = apart(found)
        return found
