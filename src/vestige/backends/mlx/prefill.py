"""The prefill that arms share. Contexts are read one at a time, so no context's bits depend on another."""

import copy
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from vestige.backends.mlx.model import LoadedModel
from vestige.backends.mlx.redaction import redact_one
from vestige.backends.mlx.request import Request
from vestige.backends.mlx.state import State
from vestige.core.backend import Prefill
from vestige.core.function import UserFunction
from vestige.core.rendered import Passage


def _replay(request: Request) -> None:
    start = request.spans[0].start
    request.cache, request.next_position = request.saved, start
    request.read(Passage(request._tokens, tuple(request.spans)).without(*request.spans)[start:])


_EVICT = UserFunction("evict", lambda request: request.drop_rows(request.spans))
_REPLAY = UserFunction("replay", _replay, lambda request: copy.deepcopy(request.cache))


class MlxPrefill(Prefill):
    original: "MlxPrefill | None"

    def __init__(
        self,
        loaded: LoadedModel,
        passages: list[Passage],
        original: Prefill | None = None,
        tokenizer: Any = None,
        distances: Sequence[int] = (),
    ) -> None:
        super().__init__(passages, original)
        self.loaded, self.tokenizer, self.distances = loaded, tokenizer, distances
        self._reached: dict[tuple[int, tuple[int, ...]], State] = {}

    def _read(self, index: int, tokens: list[int], filler: int = 0) -> State:
        """Calls end where twins begin to differ and at each distance, so that twins always make the same calls."""
        shared = self.passages[index].first_difference
        ends = [len(tokens) - filler + distance for distance in self.distances if distance < filler]
        state = State.empty(self.loaded)
        for start, stop in pairwise(sorted({0, shared, *ends, len(tokens)})):
            reached = (self.original or self)._reached if stop <= shared else self._reached
            key = (index, tuple(tokens[:stop]))
            if key not in reached:
                reached[key] = state.after(tokens[start:stop], logits=False)
            state = reached[key]
        return state

    def visible(self) -> list[State]:
        return [self._read(index, one.tokens, one.filler) for index, one in enumerate(self.passages)]

    def deleted(self) -> list[State]:
        if self.original:
            return self.original.deleted()
        return [
            self._read(index, one.without(*one.spans, *one.echoes), one.filler)
            for index, one in enumerate(self.passages)
        ]

    def rewritten(self, passages: list[Passage]) -> list[State]:
        return [State.empty(self.loaded).after(passage.tokens, logits=False) for passage in passages]

    def evicted(self) -> list[State]:
        return self.redacted(_EVICT)

    def replayed(self) -> list[State]:
        return self.redacted(_REPLAY)

    def redacted(self, redaction: UserFunction) -> list[State]:
        if redaction.prepare:
            starts = [self._read(index, one.tokens[: one.spans[0].start]) for index, one in enumerate(self.passages)]
        else:
            starts = self.visible()
        return [
            redact_one(redaction, start, passage, self.tokenizer)
            for start, passage in zip(starts, self.passages, strict=True)
        ]
