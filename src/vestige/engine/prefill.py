"""The prefill that arms share, on any engine."""

from collections.abc import Callable
from itertools import pairwise

from vestige.core.backend import Contexts, Prefill
from vestige.core.function import UserFunction
from vestige.core.rendered import Passage
from vestige.engine.held import Held
from vestige.engine.redaction import LiveCache
from vestige.engine.runner import Runner

_EVICT = UserFunction("evict", lambda request: request.drop_rows(request.spans))


class EnginePrefill(Prefill):
    def __init__(self, runner: Runner, passages: list[Passage], original: Prefill | None = None) -> None:
        super().__init__(passages, original)
        self.runner = runner
        self._held: dict[tuple[int, tuple[int, ...]], Held] = {}

    def _read(self, index: int, tokens: list[int], filler: int = 0) -> Held:
        """Calls end where twins begin to differ and at each distance, so that twins always make the same calls."""
        shared, distances = self.passages[index].first_difference, self.runner.settings.all_distances
        ends = [len(tokens) - filler + distance for distance in distances if distance < filler]
        held: Held = self.runner.empty(1)[0]
        for start, stop in pairwise(sorted({0, shared, *ends, len(tokens)})):
            owner = self.original if isinstance(self.original, EnginePrefill) and stop <= shared else self
            if (key := (index, tuple(tokens[:stop]))) not in owner._held:
                owner._held[key] = held.after(tokens[start:stop])
            held = owner._held[key]
        return held

    def before_spans(self) -> Contexts:
        return [self._read(index, one.tokens[: one.spans[0].start]) for index, one in enumerate(self.passages)]

    def visible(self) -> Contexts:
        return [self._read(index, one.tokens, one.filler) for index, one in enumerate(self.passages)]

    def deleted(self) -> Contexts:
        if self.original:
            return self.original.deleted()
        kept = (one.without(*one.spans, *one.echoes) for one in self.passages)
        return [self._read(index, tokens, self.passages[index].filler) for index, tokens in enumerate(kept)]

    def evicted(self) -> Contexts:
        return self.redacted(_EVICT)

    def rewritten(self, passages: list[Passage]) -> Contexts:
        return self.runner.read(self.runner.empty(len(passages)), [passage.tokens for passage in passages])

    def redacted(self, redaction: UserFunction, live: Callable[..., LiveCache] = LiveCache) -> Contexts:
        runner, start, left = self.runner, self.before_spans() if redaction.prepare else self.visible(), []
        for index, (passage, held) in enumerate(zip(self.passages, runner.next_positions(start), strict=True)):
            left.append(live(runner, redaction, runner.open(start, index), held).redact(passage, held))
        return runner.joined(left)
