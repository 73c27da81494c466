"""Runs the comparison with a fresh prefill, and the shape sweep, on the audited redaction."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import count

from vestige.checks.fresh import FreshCheck
from vestige.checks.passages import NEXT_TOKENS, PassageMaker
from vestige.checks.subject import Subject
from vestige.checks.sweep import Sweeper
from vestige.core import shapes
from vestige.core.backend import Contexts
from vestige.core.function import is_out_of_memory
from vestige.core.rendered import Passage
from vestige.errors import VestigeError
from vestige.relays.arrival import ArrivalCheck, RelaySubject
from vestige.store.records import FreshComparison, Sweep
from vestige.store.settings import Settings

_SPARE_POSITIONS = 32
"""For a placeholder that is longer than its span."""
_MOST_QUESTION_TOKENS = 64


def max_context(settings: Settings, model_limit: int | None) -> int:
    """The longest context in the sweep."""
    limit = model_limit or math.inf
    wanted = settings.max_context or sum(settings.shape or ())
    if wanted > limit:
        raise VestigeError(f"the sweep needs {wanted:,} tokens, and the model's context holds {limit:,}")
    return int(min(wanted or shapes.DEFAULT_MAX_CONTEXT, limit - NEXT_TOKENS - _SPARE_POSITIONS))


def _sweeper(subject: Subject, longest: int, seed: int) -> Sweeper:
    maker = PassageMaker.of(subject.runner.renderer, subject.runner.info.vocabulary, seed)
    fresh = ArrivalCheck(subject, maker) if isinstance(subject, RelaySubject) else FreshCheck(subject, maker)
    return Sweeper(subject, maker, fresh, longest)


def _merged(sweep: Sweep, other: Sweep, dtype: str) -> Sweep:
    """With what some shapes showed in another dtype."""
    failures = [one.model_copy(update={"dtype": dtype}) for one in other.failures if not sweep.failure(one.finding)]
    names = {key: sorted({*getattr(sweep, key), *getattr(other, key)}) for key in ("set_aside", "uncompared")}
    drift = None if sweep.drift is None or other.drift is None else max(sweep.drift, other.drift)
    return sweep.model_copy(
        update={"failures": sweep.failures + failures, "other_dtype": dtype, "drift": drift} | names
    )


class StateChecks:
    """`in_checkpoint_dtype` gives the same redaction on the model in that dtype, or None if it cannot be run so."""

    def __init__(
        self,
        subject: Subject,
        longest: int,
        most_spans: int = 1,
        in_checkpoint_dtype: Callable[[], Subject | None] = lambda: None,
    ) -> None:
        self.runner, self.settings, self.most_spans = subject.runner, subject.runner.settings, most_spans
        self.sweeper, self._in_checkpoint_dtype = (
            _sweeper(subject, longest, self.settings.all_seeds[0]),
            in_checkpoint_dtype,
        )
        self.is_damaged = False

    def compare(self, contexts: Contexts, index: int, passage: Passage) -> FreshComparison | None:
        """One item that does not match settles `intact`, unless the largest drift is wanted."""
        if self.is_damaged and self.settings.max_drift is None and not self.settings.relay:
            return None
        passage = replace(passage, question=passage.question[:_MOST_QUESTION_TOKENS])
        found = self.sweeper.fresh.compare(passage, self.runner.inspect(contexts, index))
        self.is_damaged |= bool(found.causes)
        return found

    def _swept(self, advance: Callable[[int, int], None]) -> Sweep:
        settings, longest, dtype = self.settings, self.sweeper.max_context, self.runner.engine.stored_dtype
        seed, options = (
            settings.all_seeds[0],
            {"shrink": not settings.shape, "all_drifts": settings.max_drift is not None},
        )
        if settings.shape:
            has_room = sum(settings.shape) + shapes.ROOM_FOR_A_NEW_TURN <= (self.runner.context_limit or math.inf)
            planned, repeated, again = [settings.shape], [settings.shape] * has_room, [settings.shape]
        else:
            planned = shapes.plan(longest, seed, self.most_spans, settings.max_context or shapes.EVERY_EDGE_UP_TO)
            repeated, again = shapes.for_repeated_calls(longest), shapes.for_another_dtype(longest)
        dtype = dtype if dtype != self.runner.info.dtype_name else None
        total, done = len(planned) + len(repeated) + len(again) * bool(dtype), count(1)

        def last(steps: Iterator[Sweep]) -> Sweep:
            while sweep := next(steps, None):
                advance(next(done), total)
                found = sweep
            return found

        sweep = last(self.sweeper.steps(planned, repeated, **options))
        if settings.shape and not sweep.shapes:
            raise VestigeError("the redaction uses request.span, so it takes one span, and --shape has several")
        if not dtype or sweep.failure("gone"):
            return sweep
        if (subject := self._in_checkpoint_dtype()) is None:
            return sweep.model_copy(update={"untried": [*sweep.untried, "checkpoint-dtype"]})
        # Other text, in case the redaction keeps state for the text that it has met.
        return _merged(sweep, last(_sweeper(subject, longest, seed + 1).steps(again, (), **options)), dtype)

    def sweep(self, advance: Callable[[int, int], None]) -> Sweep:
        try:
            return self._swept(advance)
        except (RuntimeError, MemoryError) as error:
            if is_out_of_memory(error):
                raise VestigeError("out of memory in the shape sweep. Give a smaller --max-context") from error
            raise
