"""The shape sweep: twins, and a comparison with a fresh prefill, wherever the span may lie."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain

from vestige.checks.fresh import FreshCheck
from vestige.checks.passages import PassageMaker
from vestige.checks.subject import Subject
from vestige.core.rendered import Passage
from vestige.core.shapes import Shrinker
from vestige.core.state import Redacted
from vestige.errors import RedactionError
from vestige.store.records import Cause, Difference, Failure, FreshComparison, Shape, Sweep

_REUSE_DRAW = -100
"""Text that the redaction has not met before."""


def _with(sweep: Sweep, **changes: object) -> Sweep:
    return sweep.model_copy(update=changes)


class Sweeper:
    def __init__(self, subject: Subject, maker: PassageMaker, fresh: FreshCheck, max_context: int) -> None:
        self.subject, self.maker, self.fresh, self.max_context = subject, maker, fresh, max_context

    def steps(self, planned: list[Shape], *, shrink: bool = True, all_drifts: bool = False) -> Iterator[Sweep]:
        """Yield the result so far after each shape. It ends early at a shape where the span is not gone.

        Once the rest is not intact at some shape, only `all_drifts` goes on comparing it.
        """
        sweep = Sweep(max_context=self.max_context, shapes=[])
        for shape in planned:
            sweep = _with(sweep, shapes=[*sweep.shapes, shape])
            passage = self.maker.make(shape)
            left, causes = self._twins(passage)
            if causes or left is None:
                yield _with(sweep, failures=[*sweep.failures, self._not_gone(shape, causes, shrink=shrink)])
                return
            if all_drifts or not sweep.failures:
                sweep = self._noted(sweep, shape, self.fresh.compare(passage, left), shrink=shrink)
            if shape == planned[-1]:
                sweep = _with(sweep, failures=sweep.failures + self._reuse_failures(_for_reuse(planned, sweep)))
            yield sweep

    def _reuse_failures(self, shapes: list[Shape]) -> list[Failure]:
        shape = next(filter(self._reuses_state, shapes), None)
        causes = [Cause(code="reuses-state")]
        return [Failure(finding="gone", shape=shape, found_at=shape, causes=causes)] if shape else []

    def _noted(self, sweep: Sweep, shape: Shape, found: FreshComparison, *, shrink: bool) -> Sweep:
        sweep = _with(
            sweep, drift=None if found.drift is None or sweep.drift is None else max(sweep.drift, found.drift)
        )
        if not found.causes:
            return _with(sweep, forms=sorted({*sweep.forms, found.form}))
        return _with(sweep, failures=sweep.failures or [self._not_intact(shape, found, shrink=shrink)])

    def _twins(self, passage: Passage) -> tuple[Redacted | None, list[Cause]]:
        """What the redaction left, and the ways in which that depends on the span."""
        try:
            left, twin, difference = self.subject.redact_twins(passage, self.maker.twin(passage))
        except RedactionError as error:
            return None, [Cause(code="raised", text=str(error))]
        return left, [] if difference.identical else list(_dependence(left, twin, difference))

    def _reuses_state(self, shape: Shape) -> bool:
        """Twins are identical too if the second is handed the result of the first, which had read a span.

        So the first reads a span of NaN. If any NaN comes out of the second, it came from the first.
        """
        passage = self.maker.make(shape, _REUSE_DRAW)
        poisoned = passage.with_spans([self.maker.reserved] * sum(map(len, passage.spans)))
        # A redaction is free to refuse NaN.
        with suppress(RedactionError), self.subject.reference.poisoning(self.maker.reserved):
            self.subject.redact(poisoned)
        try:
            left = self.subject.redact(passage)
        except RedactionError:
            return True
        return left.trace.remainder.has_nan or any(tensor.isnan().any() for tensor in left.snapshot.tensors.values())

    def _shrunk(self, shape: Shape, fails: Callable[[Shape], bool]) -> tuple[Shape, list[Shape]]:
        shrinker = Shrinker(shape, fails)
        return shrinker.shrink(), shrinker.passing_neighbours(self.max_context)

    def _not_gone(self, found_at: Shape, causes: list[Cause], *, shrink: bool) -> Failure:
        seen = {found_at: causes}

        def fails(shape: Shape) -> bool:
            seen[shape] = self._twins(self.maker.make(shape))[1]
            return bool(seen[shape])

        shape, passes_at = self._shrunk(found_at, fails) if shrink else (found_at, [])
        causes = seen[shape] if seen[shape][0].code == "raised" else self._explained(shape, seen[shape])
        return Failure(finding="gone", shape=shape, found_at=found_at, passes_at=passes_at, causes=causes)

    def _explained(self, shape: Shape, causes: list[Cause]) -> list[Cause]:
        """With what a repeat and a fresh prefill add: a count of KV entries often points at the fault."""
        passage = self.maker.make(shape)
        with suppress(RedactionError):
            left, _, repeat = self.subject.redact_twins(passage, passage)
            if not repeat.identical:
                return [Cause(code="not-repeatable"), *causes]
            return causes + [
                cause for cause in self.fresh.compare(passage, left).causes if cause.code == "extra-entries"
            ]
        return causes

    def _not_intact(self, found_at: Shape, found: FreshComparison, *, shrink: bool) -> Failure:
        seen = {found_at: found}

        def fails(shape: Shape) -> bool:
            passage = self.maker.make(shape)
            try:
                seen[shape] = self.fresh.compare(passage, self.subject.redact(passage))
            except RedactionError as error:
                seen[shape] = found.model_copy(update={"causes": [Cause(code="raised", text=str(error))]})
            return bool(seen[shape].causes)

        shape, passes_at = self._shrunk(found_at, fails) if shrink else (found_at, [])
        causes, drift = seen[shape].causes, seen[shape].drift
        return Failure(
            finding="intact", shape=shape, found_at=found_at, passes_at=passes_at, causes=causes, drift=drift
        )


def _for_reuse(planned: list[Shape], sweep: Sweep) -> list[Shape]:
    """Where the rest is not intact, since reused state never is; and a short, a middling and a long replay."""
    failing = [shape for failure in sweep.failures for shape in (failure.shape, failure.found_at)]
    by_tail = sorted(planned, key=lambda shape: shape[-1])
    return list(dict.fromkeys([*failing, by_tail[0], by_tail[len(by_tail) * 2 // 3], by_tail[-1]]))


def _dependence(left: Redacted, twin: Redacted, difference: Difference) -> Iterator[Cause]:
    for kind in ("recurrent", "conv", "kv"):
        layers = sorted(int(name.split("/")[0]) for name in difference.state if name.endswith(kind))
        if layers:
            size = max(difference.state[f"{layer}/{kind}"] for layer in layers)
            yield Cause(code=f"twins-{kind}", layers=layers, size=size)
    if names := left.trace.remainder.differences(twin.trace.remainder):
        yield Cause(code="twins-storage", text=", ".join(list(filter(None, names))[:3]))
    if left.snapshot.next_position != twin.snapshot.next_position:
        yield Cause(code="twins-position")
    fed = zip(chain.from_iterable(left.trace.calls), chain.from_iterable(twin.trace.calls), strict=False)
    if count := sum(own != other for own, other in fed):
        yield Cause(code="span-read-again", count=count)
    if left.trace.saved_is_live:
        yield Cause(code="saved-is-live")
