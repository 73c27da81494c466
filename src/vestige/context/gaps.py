"""Remembers where `erase_text` cut, so that `sync` can tell a history that would put the text back.

Only offsets into what was left are kept: no text, hash or length of what was erased. So any text in such a place counts
as the erased one, unless it is plainly a placeholder.
"""

import re
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cache, cached_property
from itertools import accumulate, islice, pairwise
from typing import NamedTuple
from uuid import UUID

import numpy as np
from numpy.typing import NDArray

from vestige.context.messages import Text, texts_of
from vestige.context.occurrences import Cut, EditableText
from vestige.core.conversation import Message
from vestige.core.text import Span, merged

Held = Mapping[UUID | None, Message]
"""A context's messages by handle, in order. The first, under None, stands for the tools."""
Extent = tuple[int, int, int]
"""How far into a text a place is: in characters, in words, and in letters and digits."""

_GONE = "(?i:redacted|removed|erased|deleted|forgotten|hidden|masked|scrubbed|omitted)"
_MASK = r"(?:[*#•█]+|\b[xX]{3,}\b)(?:[-/.](?=[*#•█]|[xX]{3}))?"
_PLACEHOLDER = rf"[\[<({{]+{_GONE}[\]>)}}]+|\b(?i:redacted)\b|{_MASK}|…|\.{{3}}"
_LABEL = re.compile(r"\[[A-Za-z_ ]+\]|<[A-Za-z_]+>")
_WORD = re.compile(r"\w")
_TELLING = 8
"""So many characters tell one text from others."""
_ANCHOR = 12
"""The most characters beside a gap that must be unchanged for it to be found in an edited text."""


class Gaps(NamedTuple):
    """Where one text of a message was cut."""

    turn: UUID | None
    """The turn that holds the text or, if none does now, the one that it followed."""
    role: str
    field: str
    text: int | None
    """Its index among the turn's texts. None once it is gone, as a dropped reply is."""
    spans: tuple[Span, ...]
    """Where the replacements stand in it."""
    head: Extent
    tail: Extent
    between: int
    """The characters, other than white space, that were left between the first cut and the last."""


def _extent(text: str) -> Extent:
    return len(text), len(text.split()), sum(map(str.isalnum, text))


def _pieces(text: str, spans: Sequence[Span]) -> list[str]:
    """What stands before, between and after the spans."""
    return [text[start:stop] for (_, start), (stop, _) in pairwise([(0, 0), *spans, (len(text), 0)])]


def _after_cuts(spans: Sequence[Span], cuts: Sequence[Cut]) -> tuple[Span, ...]:
    """Where `spans`, and the cuts' replacements, stand afterwards. Those that touch become one."""
    shifts = [0, *accumulate(len(new) - (stop - start) for start, stop, new in cuts)]

    def moved(at: int) -> int:
        count = bisect_left(cuts, at, key=lambda cut: cut[0])
        return max(at, cuts[count - 1][1] if count else 0) + shifts[count]

    made = [(start + shift, start + shift + len(new)) for (start, _, new), shift in zip(cuts, shifts, strict=False)]
    return tuple(merged([*made, *((moved(start), moved(stop)) for start, stop in spans)], touching=True))


def gaps_after(
    gaps: Sequence[Gaps], old: Held, new: Held, edited: Mapping[UUID | None, Sequence[EditableText]]
) -> tuple[Gaps, ...]:
    """The gaps after a change from `old` to `new`. `edited` has what `erase_text` made of each message's texts."""
    by_turn = defaultdict(list)
    for one in gaps:
        by_turn[one.turn].append(one)
    result: list[Gaps] = []
    earlier = None
    for key, message in old.items():
        result += [one._replace(turn=key if key in new else earlier) for one in by_turn[key] if one.text is None]
        spans = {one.text: one.spans for one in by_turn[key]}
        now: dict[Text, int] = {}
        for index, text in enumerate(texts_of(message) if spans or key in edited else ()):
            source, own = edited[key][index] if key in edited else EditableText(text.text, None), spans.get(index, ())
            for cuts in source.cuts:
                own = _after_cuts(own, cuts)
            if not own:
                continue
            head, *middle, tail = _pieces(source.text, own)
            place = _extent(head.lstrip()), _extent(tail.rstrip()), len("".join("".join(middle).split()))
            now = now or {one: at for at, one in enumerate(texts_of(new.get(key, {})))}
            if (at := now.get(text._replace(text=source.text))) is not None:
                result.append(Gaps(key, message["role"], text.field, at, own, *place))
            # With next to nothing around it, the place would fit every later message.
            elif edited or len((head + tail).strip()) >= _TELLING // 2:
                result.append(Gaps(earlier, message["role"], text.field, None, (), *place))
        earlier = key if key in new else earlier
    return tuple(dict.fromkeys(result))


def _holds_more(pieces: list[str], text: str) -> bool:
    """Whether `text` is these pieces with something between two of them. It may be edited elsewhere too."""
    (first, *middle, last), left = pieces, "".join(pieces)
    at, is_filled = text.find(first) + len(first), False
    for piece in middle:
        found = text.find(piece, at)
        at, is_filled = len(text) + 1 if found < 0 else found + len(piece), is_filled or found > at
    begins, ends = text.startswith(first), text.endswith(last) and at <= len(text) - len(last)
    if begins and ends:
        return len(text) > len(left)
    is_anchored = (begins and _WORD.search(first)) or (ends and _WORD.search(last))
    if is_anchored and first in text and (found := text.find(last, at)) >= 0 and (is_filled or found > at):
        return True

    # Cut short or reworded: is there new text beside what was left on one side of a gap?
    for before, after in pairwise(pieces):
        if len(before) >= _TELLING:
            for rest in text.split(before[-_ANCHOR:])[1:]:
                if rest[:_TELLING] not in left:
                    return True
        if len(after) >= _TELLING:
            for rest in text.split(after[:_ANCHOR])[:-1]:
                if rest[-_TELLING:] not in left:
                    return True
    return False


def _shared(
    old: Sequence[int], new: Sequence[int], sizes: Sequence[int], counts: Collection[int]
) -> dict[int, NDArray[np.int64]]:
    """For prefixes of `old` of these lengths, and each prefix of `new`: their largest common subsequence's size."""
    row, others = np.zeros(len(new) + 1, np.int64), np.array(new)
    rows = {0: row.copy()}
    for count, one in enumerate(old, 1):
        row[1:] = np.maximum.accumulate(np.maximum(row[1:], row[:-1] + sizes[one] * (others == one)))
        if count in counts:
            rows[count] = row.copy()
    return rows


class RefillCheck:
    """A history that `sync` is given, against the one that is held. In both, the first message is the tools."""

    def __init__(self, gaps: Sequence[Gaps], held: Held, given: Sequence[Message]) -> None:
        self._gaps, self._index = gaps, {key: index for index, key in enumerate(held)}
        self._held = [(message["role"], texts_of(message)) for message in held.values()]
        self._given = [(message["role"], texts_of(message)) for message in given]
        marks = {self._text(one).text[start:stop] for one in gaps for start, stop in one.spans} - {""}
        alone = (rf"\b{one}\b" if one.isalnum() else re.escape(one) for one in sorted(marks, key=len, reverse=True))
        ignored = re.compile("|".join([*alone, _PLACEHOLDER]))
        self._bare: Callable[[str], str] = cache(lambda text: "".join(ignored.sub("", text).split()))
        """A text without replacements, placeholders and white space: the same however the value was taken out."""

    def _text(self, gaps: Gaps) -> Text:
        return self._held[self._index[gaps.turn]][1][gaps.text or 0]

    @cached_property
    def _shared(self) -> tuple[dict[int, NDArray[np.int64]], dict[int, NDArray[np.int64]]]:
        """How much the histories share before each turn with gaps, and after it.

        In characters, since an "OK." in both says little about how they align.
        """
        numbers: dict[tuple[str, str], int] = {}
        held, given = (
            [
                numbers.setdefault((role, "".join(sorted(self._bare(one.text) for one in texts))), len(numbers))
                for role, texts in side
            ]
            for side in (self._held, self._given)
        )
        sizes = [1 + len(text) for _, text in numbers]
        edges = {self._index[one.turn] + step for one in self._gaps for step in (0, 1)} | {len(held)}
        after = _shared(held[::-1], given[::-1], sizes, {len(held) - at for at in edges})
        return _shared(held, given, sizes, edges), {len(held) - count: row[::-1] for count, row in after.items()}

    @cached_property
    def _missing(self) -> set[str]:
        """The bare texts that are held more often than they are given."""
        held, given = (
            Counter(self._bare(one.text) for _, texts in side for one in texts) for side in (self._held, self._given)
        )
        return set(held - given)

    @cached_property
    def _cut(self) -> set[str]:
        return {self._bare(self._text(one).text) for one in self._gaps if one.text is not None}

    def _can_stand_for(self, start: int, stop: int, index: int, shared: int = 0) -> bool:
        """Whether no alignment is better than putting a given message for the held ones from `start` to `stop`."""
        before, after = self._shared
        return bool(before[start][index] + shared + after[stop][index + 1] >= before[len(self._held)][-1])

    def _fills_gone(self, gaps: Gaps, index: int, given: Text) -> bool:
        text, after = given.text.strip(), self._index[gaps.turn] + 1
        start, stop = gaps.head[0], len(text) - gaps.tail[0]
        if start >= stop or (_extent(text[:start]), _extent(text[stop:])) != (gaps.head, gaps.tail):
            return False
        inside = self._bare(_LABEL.sub("", text[start:stop]))
        return len(inside) > gaps.between and self._can_stand_for(after, after, index)

    def _fills_held(self, gaps: Gaps, index: int, given: Text) -> bool:
        own, at = self._text(gaps), self._index[gaps.turn]
        pieces = list(map(self._bare, _pieces(own.text, gaps.spans)))
        if given.is_name != own.is_name or not _holds_more(pieces, self._bare(given.text)):
            return False
        if pieces[0] and pieces[-1] and f" {' '.join(own.text.split())} " in f" {' '.join(given.text.split())} ":
            return False  # It has only grown at an end.
        shared = len("".join(pieces)) if self._bare(own.text) in self._missing else 0
        # If other texts have gone too, the history was trimmed, and a like text in another place is a new one.
        has_moved = shared >= _TELLING and self._missing <= self._cut
        # A new message of the same form shares as much, so that counts for less than a message that is the same.
        return has_moved or self._can_stand_for(at, at + 1, index, shared // 2)

    def refills(self) -> Iterator[tuple[Gaps, int]]:
        """Each text whose gaps are filled, and the index of a given message that fills them."""
        held, new = {one.text.strip() for _, texts in self._held for one in texts}, defaultdict(list)
        for index, (role, texts) in enumerate(self._given):
            for one in texts:
                if one.text.strip() not in held and self._bare(one.text) not in self._cut:
                    new[role, one.field].append((index, one))
        for gaps in self._gaps:
            fills = self._fills_gone if gaps.text is None else self._fills_held
            yield from islice(((gaps, at) for at, one in new[gaps.role, gaps.field] if fills(gaps, at, one)), 1)
