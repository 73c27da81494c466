"""What the checks need from the engine that runs a redaction."""

import random
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Protocol

from torch import Tensor

from vestige.engine.cache import Slot
from vestige.engine.state import Trace
from vestige.runs.records import Difference
from vestige.study import shapes
from vestige.study.shapes import Shape

NEXT_TOKENS = 8
"""How many tokens after a made-up context its logits are compared on."""


@dataclass(frozen=True)
class Case:
    """A context with spans to redact."""

    tokens: list[int]
    spans: tuple[range, ...]
    following: list[int]
    """What is read next, to compare logits on."""

    @property
    def shape(self) -> Shape:
        return shapes.shape_of(self.spans, len(self.tokens))

    @property
    def kept(self) -> list[range]:
        """The runs of kept tokens: before, between and after the spans."""
        starts = [0, *(span.stop for span in self.spans)]
        stops = [*(span.start for span in self.spans), len(self.tokens)]
        return [range(start, stop) for start, stop in zip(starts, stops, strict=True)]

    def with_spans(self, new: Sequence[int]) -> "Case":
        """The same context with `new` in the spans, one after another."""
        tokens = list(self.tokens)
        for index, token in zip((index for span in self.spans for index in span), new, strict=True):
            tokens[index] = token
        return replace(self, tokens=tokens)


@dataclass(frozen=True)
class Snapshot:
    """The state of one context that its next token can read."""

    tensors: dict[Slot, Tensor]
    """In the order of the layers. Keys and values are [1, heads, entries, size]."""
    next_position: int


@dataclass(frozen=True)
class Redacted:
    snapshot: Snapshot
    trace: Trace


class Subject(Protocol):
    """One redaction on one model."""

    windows: dict[int, int | None]
    """Each attention layer's sliding window."""
    epsilon: float
    """The rounding step of the model's dtype."""
    tolerance: float
    """The gates' tolerance on logits."""
    has_experts: bool

    def redact(self, case: Case) -> Redacted: ...

    def redact_twins(self, case: Case, twin: Case) -> tuple[Redacted, Redacted, Difference]:
        """Redact two cases that differ in their spans alone, and compare every bit of what is left."""

    def prefill(self, tokens: list[int], positions: list[int], call_sizes: list[int]) -> dict[Slot, Tensor]:
        """The state after the stock model has read `tokens` from nothing, in calls of these sizes."""

    def logits(self, snapshots: list[Snapshot], tokens: list[int]) -> Tensor:
        """After each of `tokens`, read on from each snapshot: [snapshots, tokens, vocabulary]."""

    def poisoning(self, token: int) -> AbstractContextManager[object]:
        """For a while, make the token's embedding NaN, and so all state that has read it."""


@dataclass(frozen=True)
class CaseMaker:
    """Makes up contexts of any shape. Twins need no meaningful text."""

    first: int
    """The token that the model's prompts begin with."""
    words: list[int]
    controls: list[int]
    """Tokens that the chat template puts between turns."""
    seed: int = 0

    @property
    def reserved(self) -> int:
        """A word that no case holds."""
        return self.words[0]

    def _text(self, rng: random.Random, count: int) -> list[int]:
        """No word follows itself, so that an error of one position shows."""
        choices, at, text = len(self.words) - 1, 0, []
        for _ in range(count):
            at = (at + rng.randrange(1, choices)) % choices
            text.append(self.words[1 + at])
        return text

    def case(self, shape: Shape, draw: int = 0) -> Case:
        """The same shape, seed and `draw` give the same tokens."""
        rng = random.Random(f"{self.seed}/{shape}/{draw}")
        tokens = [self.first, *self._text(rng, sum(shape) - 1)]
        case = Case(tokens, shapes.spans_of(shape), self._text(rng, NEXT_TOKENS))
        style, span = rng.randrange(4), case.spans[0]
        if style == 0 and self.controls:
            # Code that stops at the end of a turn, or drops special tokens.
            for index in rng.sample(range(1, len(tokens)), max(1, len(tokens) // 8)):
                tokens[index] = rng.choice(self.controls)
        elif style == 1:
            # Code that searches for the span's tokens, and finds a copy in the kept text.
            for kept in case.kept:
                if len(kept) > len(span):
                    start = rng.randint(kept.start + 1, kept.stop - len(span))
                    tokens[start : start + len(span)] = tokens[span.start : span.stop]
        return case

    def twin(self, case: Case) -> Case:
        """With every token of the spans replaced by another."""
        rng = random.Random(f"{self.seed}/{case.shape}/twin")
        old = [case.tokens[index] for span in case.spans for index in span]
        drawn = zip(old, self._text(rng, len(old)), strict=True)
        spare = self.words[1:3]
        return case.with_spans([new if new != token else spare[token == spare[0]] for token, new in drawn])
