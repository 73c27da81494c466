"""The prefill that arms share: each token is read once for each distinct state."""

from collections import defaultdict
from collections.abc import Callable, Collection
from functools import cached_property

from vestige.backends.transformers.batched.model import BatchedModel
from vestige.backends.transformers.batched.state import State
from vestige.core.backend import Prefill
from vestige.core.rendered import Passage
from vestige.core.state import Slot
from vestige.engine.prefill import EnginePrefill
from vestige.engine.runner import Runner


def _every_slot(slot: Slot) -> bool:
    return True


class BatchedPrefill(EnginePrefill):
    original: "BatchedPrefill | None"

    def __init__(
        self, runner: Runner, batched: BatchedModel, passages: list[Passage], original: Prefill | None
    ) -> None:
        super().__init__(runner, passages, original)
        self.batched = batched
        self._reached: dict[str, State] = {}
        self._stops: dict[str, list[list[int]]] = defaultdict(list)

    def _up_to(self, state: State, stops: list[int]) -> State:
        """Prefill each context from where it stands to a token of its passage."""
        bounds = zip(self.passages, state.next_positions, stops, strict=True)
        return self.batched.prefill(state, [passage.tokens[start:stop] for passage, start, stop in bounds])

    def _to_the_end(self, name: str, start: Callable[[], State]) -> State:
        """`start()` with the rest of each passage, going on from where `name` stopped at a shorter distance."""
        state = self._reached[name] if name in self._reached else start()
        ends = [len(passage.tokens) for passage in self.passages]
        # Bits depend on where calls end, so a twin stops wherever its original did.
        for stops in (*(self.original._stops[name] if self.original else ()), ends):
            if all(at <= stop <= end for at, stop, end in zip(state.next_positions, stops, ends, strict=True)):
                state = self._up_to(state, stops)
        self._stops[name].append(ends)
        self._reached[name] = state
        return state

    @cached_property
    def _shared(self) -> State:
        """Before anything that depends on the secret."""
        if self.original:
            return self.original._shared
        return self._up_to(self.batched.empty(len(self.passages)), [one.first_difference for one in self.passages])

    @cached_property
    def _before_spans(self) -> State:
        return self._up_to(self._shared, [passage.spans[0].start for passage in self.passages])

    @cached_property
    def _after_first_span(self) -> State:
        return self._up_to(self._before_spans, [passage.spans[0].stop for passage in self.passages])

    def before_spans(self) -> State:
        return self._before_spans

    def visible(self) -> State:
        return self._to_the_end("visible", lambda: self._after_first_span)

    def deleted(self) -> State:
        if self.original:
            return self.original.deleted()
        state = self._reached.get("deleted", self._shared)
        kept = [passage.without(*passage.spans, *passage.echoes) for passage in self.passages]
        rest = [tokens[start:] for tokens, start in zip(kept, state.next_positions, strict=True)]
        self._reached["deleted"] = self.batched.prefill(state, rest)
        return self._reached["deleted"]

    def rewritten(self, passages: list[Passage]) -> State:
        return self.batched.prefill(self.batched.empty(len(passages)), [passage.tokens for passage in passages])

    def evicted(self) -> State:
        return self.visible().drop([passage.spans for passage in self.passages])

    def shifted(self) -> State:
        return self.batched.rotations.close_gaps(self.evicted(), [passage.spans for passage in self.passages])

    def masked(self, layers: Collection[int] | None = None, shift: int = 0) -> State:
        hidden = [[range(max(0, span.start + shift), span.stop + shift) for span in one.spans] for one in self.passages]

        def start() -> State:
            if shift >= 0:
                return self._after_first_span.hide(hidden, layers)
            # The span's own last token is then the first that may not look back.
            return self._up_to(self._before_spans.hide(hidden, layers), [one.spans[0].stop for one in self.passages])

        return self._to_the_end(f"mask {layers} {shift}", start)

    def unwritten(self) -> State:
        def start() -> State:
            state = self._after_first_span.with_linear(self._before_spans, _every_slot)
            for count in range(1, max(len(passage.spans) for passage in self.passages)):
                # A passage with fewer spans has already read its last one.
                spans = [passage.spans[min(count, len(passage.spans) - 1)] for passage in self.passages]
                before = self._up_to(state, [span.start for span in spans])
                state = self._up_to(before, [span.stop for span in spans]).with_linear(before, _every_slot)
            return state

        return self._to_the_end("unwritten", start)

    def spliced(
        self, base: State, donor: State, where: Callable[[Slot], bool] = _every_slot, share: float = 1.0
    ) -> State:
        return base.with_linear(donor, where, share)
