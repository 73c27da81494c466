"""Finds the copies of a chat's values that no pattern matches: in another layout or encoding, whole or in part."""

import re
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from itertools import accumulate
from os.path import commonprefix

from vestige.core import decoding
from vestige.core.decoding import Reading
from vestige.core.text import Span, bare
from vestige.importers import cues
from vestige.importers.matches import (
    SHORTEST_ANYWHERE,
    Copy,
    Matches,
    Standing,
    Text,
    apart,
    copy_at,
    without,
    wrapped_copies,
)
from vestige.importers.values import Value

_SURE_DIGITS = 9
"""Fewer digits may equal those of a value by chance, in a large file."""
_WIDEST_SEPARATOR, _HEAD = 3, 4
_RUN = re.compile(r"(\d+|[^\W\d_\u2e80-\U0010ffff]+|[^\W\d_])")
"""Digits, letters, or one character of a script without spaces."""
_DIGITS, _TWO_DIGITS = re.compile(r"\d+"), re.compile(r"\d\W?\d")
_PROSE = re.compile(r"""(?:[A-Za-z]{0,11}+[ \n\0.,:;!?'"(){}])*+[A-Za-z]{0,11}""")
"""Plain words, in which no number can stand under any encoding."""

Classified = tuple[str, Standing] | None
"""Which part of a value a stretch of text is, as in `Form`, and how sure that is."""


class KnownValues:
    """Every value of a file, as its letters and digits alone, with its place in the order of finding."""

    def __init__(self) -> None:
        self.ordinals: dict[str, int] = {}
        self.heads: set[str] = set()
        self.lengths: list[int] = []
        self.are_all_numbers = True

    def add(self, key: str) -> int:
        if key not in self.ordinals and len(key) >= SHORTEST_ANYWHERE:
            self.heads.add(key[:_HEAD])
            self.are_all_numbers &= key.isdecimal()
            if len(key) not in self.lengths:
                self.lengths = sorted([*self.lengths, len(key)], reverse=True)
        return self.ordinals.setdefault(key, len(self.ordinals))

    def is_distinctive(self, text: str) -> bool:
        """Whether it is no coincidence that this text equals a value of another chat. A word or a short number may."""
        if not (key := bare(text)).isdecimal():
            return "@" in text or not key.isalpha()
        return len(key) >= len(str(1000 * len(self.ordinals) ** 2))


def _as_whole(value: Value, text: str, start: int, stop: int) -> Classified:
    is_long, is_verbatim = len(value.key) >= SHORTEST_ANYWHERE, text[start:stop] == value.text
    if value.key.isdecimal() and len(value.key) < _SURE_DIGITS:
        if (is_long or is_verbatim) and cues.is_unexplained_number(text, start, stop):
            return "", "doubtful"
        return ("", "remnant") if is_long else None
    return ("", "copy") if is_long or (is_verbatim and cues.is_whole_word(text, start, stop)) else None


def _as_word_of_name(value: Value, written: str) -> Classified:
    words = re.findall(r"[^\W_]+", value.text)
    is_name = value.payload.name == "name" or (value.text.istitle() and value.payload.name != "address")
    is_copy = is_name and len(written) >= 3 and written in words and written[0].isupper()
    return (f"word {words.index(written) + 1}", "copy") if is_copy else None


def _as_start_of_address(value: Value, text: str, start: int, stop: int) -> Classified:
    """A user name that is a plain word, such as "support", counts only where the address goes on."""
    user, written = value.text.partition("@")[0].casefold(), text[start:stop].casefold()
    is_user_name = written == user and len(user) >= SHORTEST_ANYWHERE and not (user.isalpha() or user.isdigit())
    is_cut = user.startswith(written) and cues.goes_on_as_address(text, stop, len(user) - len(written))
    is_copy = (is_user_name or is_cut) and cues.starts_a_name(text, start, stop)
    return (f"first {len(bare(written))}", "copy") if is_copy else None


def _as_part(key: str, piece: str, text: str, start: int, stop: int) -> Classified:
    length, is_last, is_first = len(piece), key.endswith(piece), key.startswith(piece)
    if is_last and length >= 2 and cues.announces_an_end(text, start, is_short=length < 4):
        return f"last {length}", "copy"
    if is_first and length >= 4 and cues.announces_a_start(text, start, stop):
        return f"first {length}", "copy"

    part = f"last {length}" if is_last else f"first {length}" if is_first else f"from {key.find(piece) + 1}"
    if not piece.isdecimal():
        return (part, "copy") if length >= 6 and not piece.isalpha() and cues.is_whole_word(text, start, stop) else None
    if length < 4 or (length < 6 and stop - start > length):
        return None
    # A phone number's national form has other digits before the same end.
    if not (is_last and length >= 7) and not cues.is_unexplained_number(text, start, stop, may_be_year=True):
        return None
    return part, "copy" if length >= _SURE_DIGITS else "doubtful" if is_last or length >= 6 else "remnant"


def _classify(value: Value, piece: str, text: str, start: int, stop: int) -> Classified:
    """`piece` is the letters and digits from `start` to `stop`. They stand in the value too."""
    if piece == value.key:
        return _as_whole(value, text, start, stop)
    if value.is_words:
        return _as_word_of_name(value, text[start:stop])
    if "@" in value.text:
        return _as_start_of_address(value, text, start, stop)
    return _as_part(value.key, piece, text, start, stop)


def _beginnings(value: Value) -> list[str]:
    """Every copy or part that `_classify` accepts begins with one of these, or is one."""
    key = value.key
    if value.is_words:
        return [key[:_HEAD], *(bare(word)[:_HEAD] for word in re.split(r"[\W_]+", value.text))]
    if "@" in value.text:
        return [key[:length] for length in range(1, _HEAD + 1)]
    return [key[-2:], key[-3:], *[key[at : at + _HEAD] for at in range(max(1, len(key) - _HEAD + 1))]]


def _doubtful_lengths(value: Value) -> Iterator[tuple[int, int]]:
    """The lengths of its parts that a number could equal by chance, each with how many there are."""
    if "@" not in value.text and not value.is_words:
        ends = {min(length, len(value.key)) for length in (4, 5) if value.key[-length:].isdecimal()}
        yield from ((length, 1) for length in ends)
        for digits in _DIGITS.findall(value.key):
            yield from ((length, len(digits) - length + 1) for length in range(6, min(_SURE_DIGITS, len(digits) + 1)))


class _Runs:
    """A text as runs of letters or digits. A copy begins and ends where runs do."""

    def __init__(self, text: str) -> None:
        self._pieces = _RUN.split(text)
        self.runs = list(map(str.casefold, self._pieces[1::2]))
        self._joined, self._offsets = "".join(self.runs), [0, *accumulate(map(len, self.runs))]
        self.heads = [self._joined[at : at + _HEAD] for at in self._offsets[:-1]]
        self._edges = list(accumulate(map(len, self._pieces)))

    def start(self, index: int) -> int:
        return self._edges[2 * index]

    def _is_break(self, index: int) -> bool:
        """Whether no copy goes on past this run."""
        return len(gap := self._pieces[2 * index + 2]) > _WIDEST_SEPARATOR or cues.BLANK in gap

    def stretches(self, first: int, is_possible: Callable[[str], bool]) -> list[tuple[str, int]]:
        """The runs from `first` on, joined, and where they end in the text. The longest comes first."""
        found = []
        for last in range(first, len(self.runs)):
            if not is_possible(piece := self._joined[self._offsets[first] : self._offsets[last + 1]]):
                break
            found.append((piece, self._edges[2 * last + 1]))
            if self._is_break(last):
                break
        return found[::-1]

    def ends_of(self, key: str) -> Iterator[tuple[Span, int]]:
        """Where the last digits of `key` stand, also inside a run, and how many: +1 or 0 may go before a number."""
        at = -1
        while (at := self._joined.find(key[-_SURE_DIGITS:], at + 1)) >= 0:
            stop = at + _SURE_DIGITS
            start = stop - len(commonprefix([key[::-1], self._joined[max(0, stop - len(key)) : stop][::-1]]))
            first, last = (bisect_right(self._offsets, edge) - 1 for edge in (start, stop - 1))
            if not any(map(self._is_break, range(first, last))):
                span = self.start(first) + start - self._offsets[first], self.start(last) + stop - self._offsets[last]
                yield span, stop - start
            at = stop - 1


class CopyFinder:
    """For one chat, once `matches` has been through all its texts."""

    def __init__(self, matches: Matches, known: KnownValues) -> None:
        self.matches, self._known = matches, known
        self._are_all_numbers = known.are_all_numbers and all(map(str.isdecimal, matches.values))
        self._long_numbers = {key for key in matches.values if len(key) >= _SURE_DIGITS and key.isdecimal()}
        self._by_beginning: dict[str, list[Value]] = defaultdict(list)
        for value in matches.values.values():
            for beginning in set(_beginnings(value)):
                self._by_beginning[beginning].append(value)

    def _of_other_chats(self, runs: _Runs, index: int, text: str) -> Iterator[tuple[int, Value, Standing]]:
        known, start = self._known, runs.start(index)
        for piece, stop in runs.stretches(index, lambda piece: len(piece) <= known.lengths[0]):
            if len(piece) >= SHORTEST_ANYWHERE and piece in known.ordinals and piece not in self.matches.values:
                yield stop, Value(text[start:stop]), "copy" if known.is_distinctive(text[start:stop]) else "remnant"

    def _scan(self, reading: Reading, raw: str) -> Iterator[Copy]:
        text, own, covered = reading.text, self._by_beginning, 0
        runs = _Runs(text)
        for index, (run, head) in enumerate(zip(runs.runs, runs.heads, strict=True)):
            if not (head in own or run in own or head in self._known.heads) or (start := runs.start(index)) < covered:
                continue
            if head in self._known.heads:
                for stop, value, standing in self._of_other_chats(runs, index, text):
                    yield copy_at(reading, raw, (start, stop), value, standing)
            for value in dict.fromkeys((*own.get(head, ()), *own.get(run, ()))):
                for piece, stop in runs.stretches(index, value.key.__contains__):
                    if found_as := _classify(value, piece, text, start, stop):
                        yield copy_at(reading, raw, (start, stop), value, found_as[1], found_as[0])
                        covered = stop if found_as[1] == "copy" else covered
                        break

        for value in self.matches.values.values():  # Also inside a longer word or number, and with wide gaps.
            if len(value.key) >= _SURE_DIGITS and value.text in text:
                for found in re.finditer(re.escape(value.text), text):
                    yield copy_at(reading, raw, found.span(), value, "copy")
            for span, length in runs.ends_of(value.key) if value.key in self._long_numbers else ():
                yield copy_at(reading, raw, span, value, "copy", f"last {length}" * (length < len(value.key)))

    def _unmatched(self, raw: str) -> list[Copy]:
        found = [copy for reading in decoding.readings(raw) for copy in self._scan(reading, raw)]
        return apart(sorted(found, key=lambda copy: (-copy.form.length, copy.standing != "copy"))) if found else found

    def copies(self, text: Text) -> list[Copy]:
        """The matches too. They are in order, and apart."""
        matched = self.matches.within(text)
        lead = f"{text.key}: " if text.key else ""
        rest = lead + without(text.raw, matched)
        if not (self._by_beginning or self._known.heads) or (self._are_all_numbers and _PROSE.fullmatch(rest)):
            return sorted(matched, key=lambda copy: copy.start)
        found = self._unmatched(rest)
        found = apart(
            wrapped_copies(rest, [copy for copy in found if copy.standing == "copy"], self._unmatched) + found
        )
        found = [copy.moved(-len(lead)) for copy in found if copy.start >= len(lead)] if lead else found
        return sorted(matched + found, key=lambda copy: copy.start)


def count_coincidences(matches: Matches, texts: list[Text], tally: cues.Coincidences) -> None:
    """Adds a chat's short numbers to `tally`, and those of them that equal a part of one of its values."""
    parts: Counter[int] = Counter()
    for value in matches.values.values():
        for length, count in _doubtful_lengths(value):
            parts[length] += count
    numbers, equal, finder = set[str](), set[str](), None
    for text in texts if parts else ():
        if not _TWO_DIGITS.search(rest := without(text.raw, matches.within(text))):
            continue
        own = set[str]()
        for read in (reading.text for reading in decoding.readings(rest)):
            own.update(cues.unexplained_numbers(read, parts))
        # Only a chat with such a number needs the closer look.
        if any(number in key for number in own for key in matches.values):
            finder = finder or CopyFinder(matches, KnownValues())
            found = {bare(copy.form.write(copy.value.text)): copy.standing for copy in finder.copies(text)}
            own -= {number for number, standing in found.items() if standing == "copy"}
            equal.update(number for number, standing in found.items() if standing == "doubtful")
        numbers |= own
    tally.add(tuple(matches.values), parts, numbers, equal)
