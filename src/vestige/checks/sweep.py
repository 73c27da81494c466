"""The shape sweep: twins, and a comparison with a fresh prefill, wherever the span may lie."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from itertools import chain
from typing import Literal

from vestige.checks.fresh import FreshCheck
from vestige.checks.passages import PassageMaker
from vestige.checks.repeated_calls import RepeatedCalls
from vestige.checks.subject import Subject, Twins
from vestige.core.shapes import EVERY_EDGE_UP_TO, Shrinker, keeps_nothing
from vestige.core.state import Redacted
from vestige.engine.bits import have_same_bits
from vestige.engine.embeddings import poisoning
from vestige.errors import OneSpanError, RedactionError
from vestige.store.records import Cause, Failure, FreshComparison, Shape, Sweep

_REUSE_DRAW = -100
"""Text that the redaction has not met before."""
_SHORT_CHAT = 512


def _raised(error: RedactionError) -> list[Cause]:
    return [Cause(code="raised", text=str(error))]


def _have_same_state(first: Redacted, second: Redacted) -> bool:
    return have_same_bits((tensor, second.snapshot.tensors[slot]) for slot, tensor in first.snapshot.tensors.items())


class Sweeper:
    """Once the rest is not intact at some shape, only `all_drifts` goes on comparing it."""

    def __init__(self, subject: Subject, maker: PassageMaker, fresh: FreshCheck, max_context: int) -> None:
        self.subject, self.maker, self.fresh, self.max_context = subject, maker, fresh, max_context
        self.calls = RepeatedCalls(subject, maker, fresh)

    def steps(
        self, planned: list[Shape], repeated: Sequence[Shape] = (), *, shrink: bool = True, all_drifts: bool = False
    ) -> Iterator[Sweep]:
        """Yield the result so far after each shape. It ends early at a shape where the span is not gone.

        At the `repeated` shapes the redaction is called several times, as a server would call it.
        """
        self._sweep, self._shrinks, self._all_drifts = (
            Sweep(max_context=self.max_context, shapes=[]),
            shrink,
            all_drifts,
        )
        checks = [*((self._once, shape) for shape in planned), *((self._repeatedly, shape) for shape in repeated)]
        checks.sort(key=lambda pair: sum(pair[1]))
        for done, (check, shape) in enumerate(checks, 1):
            try:
                check(shape)
            except OneSpanError:
                self._update(takes_one_span=True)
            if done == len(checks) and self._sweep.shapes and not self._sweep.failure("gone"):
                self._look_for_reuse()
            yield self._sweep
            if self._sweep.failure("gone"):
                return

    def _update(self, **changes: object) -> None:
        self._sweep = self._sweep.model_copy(update=changes)

    def _add(self, **lists: Iterable[object]) -> None:
        self._update(**{key: list(dict.fromkeys([*getattr(self._sweep, key), *new])) for key, new in lists.items()})

    def _fail(self, finding: Literal["gone", "intact"], found_at: Shape, causes: list[Cause], **more: object) -> None:
        failure = Failure(finding=finding, shape=found_at, found_at=found_at, causes=causes).model_copy(update=more)
        self._update(failures=[*self._sweep.failures, failure])

    @property
    def _is_intact(self) -> bool:
        return not self._sweep.failures

    def _note_drift(self, found: FreshComparison) -> None:
        so_far = self._sweep.drift
        self._update(drift=None if found.drift is None or so_far is None else max(so_far, found.drift))

    def _once(self, shape: Shape) -> None:
        twins, causes = self._twins(shape)
        self._add(shapes=[shape])
        if causes:
            self._not_gone(shape, causes)
        elif twins and (self._all_drifts or self._is_intact):
            self._note(shape, self.fresh.compare(self.maker.make(shape), twins.left))

    def _note(self, shape: Shape, found: FreshComparison) -> None:
        self._note_drift(found)
        if not found.causes:
            self._update(forms=sorted({*self._sweep.forms, found.form}))
        elif self._is_intact:
            self._not_intact(shape, found)

    def _dependence(self, twins: Twins) -> list[Cause]:
        self._add(set_aside=twins.difference.set_aside, uncompared=twins.difference.uncompared)
        return [] if twins.difference.identical else list(_causes_of(twins))

    def _twins(self, shape: Shape) -> tuple[Twins | None, list[Cause]]:
        """What the redaction left, and the ways in which that depends on the span."""
        passage = self.maker.make(shape)
        try:
            twins = self.subject.redact_twins(passage, self.maker.twin(passage))
        except RedactionError as error:
            if isinstance(error, OneSpanError):
                raise
            # No model can be called on no tokens, so a redaction may refuse to leave none.
            return None, [] if keeps_nothing(shape) else _raised(error)
        return twins, self._dependence(twins)

    def _repeatedly(self, shape: Shape) -> None:
        doing = "repeated-calls"
        try:
            if not self._similar_chats(shape) or self._sweep.failure("gone"):
                return
            is_short = sum(shape) <= _SHORT_CHAT
            if is_short and (causes := self._dependence(self.calls.after_other_chats(shape))):
                places = [cause.text or cause.code.removeprefix("twins-") for cause in causes]
                self._fail("gone", shape, [Cause(code="other-chat", text=", ".join(places))])
                return
            doing = "second-call"
            self._second_calls(shape)
        except RedactionError as error:
            if isinstance(error, OneSpanError):
                raise
            if not keeps_nothing(shape):
                self._fail("gone", shape, [Cause(code=doing), *_raised(error)])

    def _similar_chats(self, shape: Shape) -> bool:
        """Whether they could be tried. A result that is wrong only after another call holds that call's text."""
        steps = self.calls.similar_chats(shape)
        for index, (change, passage, left) in enumerate(steps):
            if change == "nothing" and _have_same_state(left, steps[0].left):
                continue
            if not (self._is_intact or self._all_drifts or change == "nothing"):
                self._add(untried=["similar-chats"])
                continue
            found = self.calls.compare_step(shape, steps, index)
            self._note_drift(found)
            if found.causes and change != "nothing" and self._is_intact:
                alone = self.maker.make(passage.shape)
                self._note(passage.shape, self.fresh.compare(alone, self.subject.redact(alone)))
            if found.causes and (self._is_intact or change == "nothing"):
                self._fail("gone", shape, [Cause(code="earlier-call", text=change), *found.causes])
                break
        if steps:
            self._add(repeated=[shape])
            first, *later = (step.left.trace.returned for step in steps)
            self._add(untried=["one-cache"] * all(first and one and one.cache is first.cache for one in later))
        return bool(steps)

    def _second_calls(self, shape: Shape) -> None:
        second = [Cause(code="second-call")]
        for in_old_text in (False, True):
            if (call := self.calls.second_call(shape, in_old_text=in_old_text)) is None:
                self._add(untried=["second-call"])
                return
            if causes := self._dependence(call.twins):
                self._fail("gone", shape, second + causes)
                return
            # After a gap, a request's indices are no longer positions, so no one prefill is the right one.
            if self._is_intact and not call.keeps_gap:
                found = self.calls.compare_second(shape, call, in_old_text=in_old_text)
                self._note_drift(found)
                if found.causes:
                    self._fail("intact", shape, second + found.causes, drift=found.drift)
            # A `prepare` is called before its span is read, which is too late for text that is already held.
            if call.twins.left.trace.has_prepare or shape[0] < 2:
                return

    def _look_for_reuse(self) -> None:
        """Where the rest is not intact, since reused state never is; and at a short, a middling and a long replay."""
        tried = [shape for shape in self._sweep.shapes if not keeps_nothing(shape)]
        by_tail = sorted([one for one in tried if sum(one) <= EVERY_EDGE_UP_TO] or tried, key=lambda one: one[-1])
        failing = [shape for failure in self._sweep.failures for shape in (failure.shape, failure.found_at)]
        chosen = dict.fromkeys([*failing, *by_tail[:1], *by_tail[len(by_tail) * 2 // 3 :][:1], *by_tail[-1:]])
        if shape := next(filter(self._reuses_state, chosen), None):
            self._fail("gone", shape, [Cause(code="reuses-state")])

    def _reuses_state(self, shape: Shape) -> bool:
        """Twins are identical too if the second is handed the result of the first, which had read a span.

        So the first reads a span of NaN. If any NaN comes out of the second, it came from the first.
        """
        passage = self.maker.make(shape, _REUSE_DRAW)
        poisoned = passage.with_spans([self.maker.reserved] * sum(map(len, passage.spans)))
        # A redaction is free to refuse NaN.
        with suppress(RedactionError), ExitStack() as stack:
            for engine in (self.subject.runner.engine, *self.subject.other_engines):
                stack.enter_context(poisoning(engine, self.maker.reserved))
            self.subject.redact(poisoned)
        try:
            left = self.subject.redact(passage)
        except RedactionError:
            return not keeps_nothing(shape)
        return left.trace.remainder.has_nan or any(tensor.isnan().any() for tensor in left.snapshot.tensors.values())

    def _shrunk(self, shape: Shape, fails: Callable[[Shape], bool]) -> tuple[Shape, list[Shape]]:
        def fails_where_it_applies(shape: Shape) -> bool:
            with suppress(OneSpanError):
                return fails(shape)
            return False

        shrinker = Shrinker(shape, fails_where_it_applies)
        return (shrinker.shrink(), shrinker.passing_neighbours(self.max_context)) if self._shrinks else (shape, [])

    def _not_gone(self, found_at: Shape, causes: list[Cause]) -> None:
        seen = {found_at: causes}

        def fails(shape: Shape) -> bool:
            seen[shape] = self._twins(shape)[1]
            return bool(seen[shape])

        shape, passes_at = self._shrunk(found_at, fails)
        causes = seen[shape] if seen[shape][0].code == "raised" else self._explained(shape, seen[shape])
        self._fail("gone", found_at, causes, shape=shape, passes_at=passes_at)

    def _explained(self, shape: Shape, causes: list[Cause]) -> list[Cause]:
        """With what a repeat and a fresh prefill add: a count of KV entries often points at the fault."""
        passage = self.maker.make(shape)
        with suppress(RedactionError):
            repeat = self.subject.redact_twins(passage, passage)
            if not repeat.difference.identical:
                return [Cause(code="not-repeatable"), *causes]
            if self.subject.redact_twins(passage, self.maker.twin(passage)).difference.identical:
                return [Cause(code="first-call"), *causes]
            found = self.fresh.compare(passage, repeat.left)
            return causes + [cause for cause in found.causes if cause.code == "extra-entries"]
        return causes

    def _not_intact(self, found_at: Shape, found: FreshComparison) -> None:
        seen = {found_at: found}

        def fails(shape: Shape) -> bool:
            passage = self.maker.make(shape)
            try:
                seen[shape] = self.fresh.compare(passage, self.subject.redact(passage))
            except RedactionError as error:
                if keeps_nothing(shape) or isinstance(error, OneSpanError):
                    return False
                seen[shape] = found.model_copy(update={"causes": _raised(error)})
            return bool(seen[shape].causes)

        shape, passes_at = self._shrunk(found_at, fails)
        self._fail("intact", found_at, seen[shape].causes, shape=shape, passes_at=passes_at, drift=seen[shape].drift)


def _causes_of(twins: Twins) -> Iterator[Cause]:
    left, twin, difference = twins
    for kind in ("recurrent", "conv", "kv", "bytes"):
        layers = sorted(int(name.split("/")[0]) for name in difference.state if name.endswith(kind))
        if layers:
            size = max(difference.state[f"{layer}/{kind}"] for layer in layers)
            yield Cause(code=f"twins-{kind}", layers=layers, size=size)
    if names := [name for name in difference.attributes if name != "next_position"]:
        yield Cause(code="twins-storage", text=", ".join(names[:3]))
    if left.snapshot.next_position != twin.snapshot.next_position:
        yield Cause(code="twins-position")
    fed = zip(chain.from_iterable(left.trace.calls), chain.from_iterable(twin.trace.calls), strict=False)
    are_alike = list(map(len, left.trace.calls)) == list(map(len, twin.trace.calls))
    if are_alike and (count := sum(own != other for own, other in fed)):
        yield Cause(code="span-read-again", count=count)
    if left.trace.saved_is_live:
        yield Cause(code="saved-is-live")
