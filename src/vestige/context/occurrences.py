"""Finds a string or a pattern in the texts of a context, within each and across them, and takes it out."""

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from vestige.context.compose import require_unicode
from vestige.core.decoding import find, literal
from vestige.errors import VestigeError

Cut = tuple[int, int, str]
"""Characters that are taken out, and what takes their place."""


class EditableText(NamedTuple):
    """One text that can be edited."""

    text: str
    role: str | None
    """None for plain text, which runs on into the plain text beside it."""
    is_name: bool = False
    cuts: tuple[list[Cut], ...] = ()
    """How it was edited: the cuts of each pass, in order."""


@dataclass
class View:
    """Several texts as they read together."""

    text: str = ""
    places: list[tuple[int, int, int]] = field(default_factory=list)
    """In order: where each begins and ends in `text`, and its index. It may begin before `text` shows it."""

    @staticmethod
    def joined(sources: Sequence[EditableText], indices: Iterable[int], gap: str = "") -> "View":
        places, at = [], 0
        for index in indices:
            places.append((at, at + len(sources[index].text), index))
            at = places[-1][1] + len(gap)
        return View(gap.join(sources[index].text for _, _, index in places), places)

    def add(self, text: str, sources: Sequence[EditableText], indices: Iterable[int]) -> None:
        """Go on with `text`, in which these sources stand between other things, such as a turn's framing."""
        at = 0
        for index in indices:
            own = sources[index].text
            if own.strip() and (start := text.find(own.strip(), at)) >= 0:
                at = start + len(own.strip())
                if not sources[index].is_name:
                    trimmed = len(own) - len(own.lstrip())
                    self.places.append((len(self.text) + start - trimmed, len(self.text) + at, index))
        self.text += text

    def without(self, cuts: Mapping[int, list[Cut]]) -> str:
        """The text with what is already cut blanked, which spares finding it again in every view."""
        text = list(self.text)
        for begins, ends, index in self.places:
            for start, stop, _ in cuts.get(index, ()):
                own = slice(max(0, begins + start), max(0, min(ends, begins + stop)))
                text[own] = "\ufffe" * len(text[own])
        return "".join(text)

    def pieces(self, start: int, stop: int) -> list[tuple[int, int, int]]:
        """For each source that these characters cover: its index, and the characters in it."""
        found = []
        for at in range(bisect_right(self.places, start, key=lambda place: place[1]), len(self.places)):
            begins, ends, index = self.places[at]
            if begins >= stop:
                break
            if begins < ends:
                found.append((index, max(start, begins) - begins, min(stop, ends) - begins))
        return found


def stretches(sources: Sequence[EditableText]) -> Iterator[View]:
    """Each text of a chat turn by itself, and plain texts that follow each other as one."""
    start = 0
    for index in range(1, len(sources) + 1):
        if index == len(sources) or sources[index].role or sources[index - 1].role:
            yield View.joined(sources, range(start, index))
            start = index


class TextToErase:
    def __init__(self, target: str | re.Pattern[str], replacement: str) -> None:
        if not isinstance(replacement, str):
            raise VestigeError(f"the replacement must be text, not {type(replacement).__name__}")
        require_unicode(replacement)
        self.replacement, self.is_literal = replacement, isinstance(target, str)
        self.sought = [target] if isinstance(target, str) else []
        """What to look for in what is kept, even if nothing matches: it may stand there in another form."""
        if isinstance(target, str) and target:
            self.pattern = literal(target)
        elif isinstance(target, re.Pattern) and isinstance(target.pattern, str):
            self.pattern = target
        else:
            raise VestigeError("give the text to erase as a string that is not empty, or as a compiled pattern")

    def _across(self, sources: Sequence[EditableText]) -> Iterator[View]:
        values = [index for index, source in enumerate(sources) if not source.is_name]
        if not any(source.role for source in sources):
            if self.is_literal:  # Some tokenizers decode a text without its first space.
                yield View.joined(sources, values, " ")
            return
        yield View.joined(sources, values)
        if self.is_literal:  # A pattern would match far too much in these.
            yield from (View.joined(sources, values, gap) for gap in (" ", "\n"))
            for role in dict.fromkeys(source.role for source in sources):
                yield View.joined(sources, (index for index in values if sources[index].role == role))

    def _erase_once(
        self, sources: Sequence[EditableText], views: Iterable[View]
    ) -> tuple[list[EditableText], list[str]]:
        cuts: dict[int, list[Cut]] = defaultdict(list)
        taken: dict[int, set[int]] = defaultdict(set)
        erased = []
        # A match across texts yields to one within a text: a greedy pattern would run on into the next turn.
        own_views = list(stretches(sources))
        for at, view in enumerate((*own_views, *self._across(sources), *views)):
            text = view.without(cuts) if self.is_literal else view.text
            for span in find(self.pattern, text, json_strings=at < len(own_views) and not self.is_literal):
                pieces = view.pieces(*span)
                if not pieces or any(not taken[index].isdisjoint(range(a, b)) for index, a, b in pieces):
                    continue
                for count, (index, start, stop) in enumerate(pieces):
                    cuts[index].append((start, stop, "" if count else self.replacement))
                    taken[index].update(range(start, stop))
                erased.append("".join(sources[index].text[start:stop] for index, start, stop in pieces))

        result = list(sources)
        for index, own in cuts.items():
            text, parts, at = sources[index].text, [], 0
            for start, stop, new in sorted(own):
                parts += [text[at:start], new]
                at = stop
            result[index] = sources[index]._replace(
                text="".join(parts) + text[at:], cuts=(*sources[index].cuts, sorted(own))
            )
        return result, erased

    def erase(self, sources: Sequence[EditableText], views: Iterable[View]) -> tuple[list[EditableText], list[str]]:
        """The texts without it, and what was taken out. `views` are further ways to read the texts."""
        left, erased = self._erase_once(sources, views)
        more = erased
        # Closing a gap can make the string again.
        while more and self.is_literal and not self.replacement:
            left, more = self._erase_once(left, ())
        return left, list(dict.fromkeys([*self.sought, *erased])) if erased else []
