"""The right forms of a context once its spans are gone, and which placeholder a redaction used."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import Literal

from vestige.checks.passages import PassageMaker
from vestige.checks.subject import Subject
from vestige.core.rendered import Passage
from vestige.core.state import Redacted
from vestige.errors import RedactionError

Placeholders = list[list[int]]
"""The tokens that stand in each span's place."""


@dataclass(frozen=True)
class Form:
    name: Literal["closed", "gap", "placeholder", "whole"]
    tokens: list[int]
    positions: list[int]
    next_position: int

    @property
    def has_gap(self) -> bool:
        return self.next_position != len(self.tokens)


def _form(passage: Passage, placeholders: Placeholders, *, keeps_gap: bool) -> Form:
    tokens: list[int] = []
    positions: list[int] = []
    for kept, placeholder in zip(passage.kept, [*placeholders, []], strict=True):
        run = passage.tokens[kept.start : kept.stop] + placeholder
        start = kept.start if keeps_gap else len(tokens)
        tokens += run
        positions += range(start, start + len(run))
    next_position = len(passage.tokens) if keeps_gap else len(tokens)
    return Form(
        "placeholder" if any(placeholders) else "gap" if keeps_gap else "closed", tokens, positions, next_position
    )


def _one_for_each_run(passage: Passage, placeholders: Placeholders) -> Placeholders:
    """A redaction may take spans that touch as one."""
    gaps = zip(placeholders, passage.kept, strict=False)
    return [tokens if index == 0 or gap else [] for index, (tokens, gap) in enumerate(gaps)]


def forms(passage: Passage, placeholders: Placeholders | None) -> list[Form]:
    """Positions closed up or with their gap, each with nothing in the spans' place or with the placeholders."""
    found = []
    nothing: Placeholders = [[] for _ in passage.spans]
    for filling in (placeholders, _one_for_each_run(passage, placeholders), nothing) if placeholders else (nothing,):
        found.append(_form(passage, filling, keeps_gap=False))
        if all(len(tokens) <= len(span) for tokens, span in zip(filling, passage.spans, strict=True)):
            found.append(_form(passage, filling, keeps_gap=True))
    return [form for at, form in enumerate(found) if form not in found[:at]]


class PlaceholderFinder:
    """Infers an undeclared placeholder from the tokens that a redaction fed to the model.

    Kept text that is read twice would look like one too. So it counts only if it is the same for other text and at
    another shape, or is one token repeated.
    """

    def __init__(self, subject: Subject, maker: PassageMaker) -> None:
        self.subject, self.maker = subject, maker
        self.known: list[int] | None = None

    def find(self, passage: Passage, left: Redacted) -> Placeholders | None:
        if left.trace.replacement is not None:
            return left.trace.replacement
        for guess in self._guesses(passage, left):
            if self.known is None and self._is_constant(passage, guess):
                self.known = next(filter(None, guess))
            if self.known and _agree(guess, self.known):
                return guess
        return None

    def _extra_tokens(self, passage: Passage, left: Redacted) -> list[int]:
        """How many more tokens than the kept ones the state may hold."""
        kept, tensors = sum(map(len, passage.kept)), left.snapshot.tensors
        whole = (slot for slot in tensors if slot.kind == "keys" and not self.subject.runner.info.windows[slot.layer])
        if slot := next(whole, None):
            counts = [tensors[slot].shape[2] - kept]
        else:
            fed = sum(map(len, left.trace.calls))
            counts = [left.snapshot.next_position - kept, fed - kept, fed - kept + passage.spans[0].start]
        return [count for count in dict.fromkeys(counts) if count > 0]

    def _guesses(self, passage: Passage, left: Redacted) -> Iterator[Placeholders]:
        """Each way to read the end of some call as the end of the kept text with placeholders in it."""
        fed = list(chain.from_iterable(left.trace.calls))
        ends = list(accumulate(map(len, left.trace.calls)))
        for extra in self._extra_tokens(passage, left):
            even = [extra // len(passage.spans)] * len(passage.spans)
            for sizes in (even, [len(span) for span in passage.spans]):
                if sum(sizes) == extra:
                    yield from filter(None, (_cut_out(passage, fed[:end], sizes) for end in ends[:-4:-1]))
            each = [self.known or []] * len(passage.spans)
            if extra in (sum(map(len, filling)) for filling in (each, _one_for_each_run(passage, each))):
                yield each

    def _is_constant(self, passage: Passage, guess: Placeholders) -> bool:
        shape = passage.shape
        longer = tuple(size + 3 for size in shape)
        candidate = next(filter(None, guess))
        others = [shape] if len(set(candidate)) == 1 else [shape, longer if sum(shape) < 64 else (5,) * len(shape)]
        for draw, other_shape in enumerate(others, 1):
            other = self.maker.make(other_shape, -draw)
            try:
                left = self.subject.redact(other)
            except RedactionError:
                return False
            if not any(_agree(found, candidate) for found in self._guesses(other, left)):
                return False
        return True


def _agree(placeholders: Placeholders, known: list[int]) -> bool:
    if len(set(known)) == 1:
        return {*chain.from_iterable(placeholders)} == {*known}
    return all(tokens == known for tokens in placeholders)


def _cut_out(passage: Passage, fed: list[int], sizes: list[int]) -> Placeholders | None:
    """The placeholders of these sizes, if `fed` ends with them and with the kept text between and after them."""
    found: Placeholders = []
    end = len(fed)
    for kept, size in zip(reversed(passage.kept[1:]), reversed(sizes), strict=True):
        start = end - len(kept) - size
        if start < 0 or fed[start + size : end] != passage.tokens[kept.start : kept.stop]:
            return None
        found.insert(0, fed[start : start + size])
        end = start
    return found
