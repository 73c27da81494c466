"""Runs the comparison with a fresh prefill, and the shape sweep, on the audited redaction."""

import math
from collections.abc import Callable
from dataclasses import replace

from vestige.checks.fresh import FreshCheck
from vestige.checks.passages import NEXT_TOKENS, PassageMaker
from vestige.checks.subject import Subject
from vestige.checks.sweep import Sweeper
from vestige.core import shapes
from vestige.core.arm import Arm
from vestige.core.backend import Backend, Contexts
from vestige.core.function import is_out_of_memory
from vestige.core.rendered import Passage
from vestige.errors import VestigeError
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


class StateChecks:
    def __init__(self, backend: Backend, arm: Arm, longest: int, most_spans: int = 1) -> None:
        self.backend, self.settings, self.most_spans = backend, backend.settings, most_spans
        subject = Subject(backend, arm, backend.reference())
        maker = PassageMaker.of(backend.renderer, subject.reference.vocabulary, self.settings.all_seeds[0])
        self.sweeper = Sweeper(subject, maker, FreshCheck(subject, maker), longest)
        self.is_damaged = False

    def compare(self, contexts: Contexts, index: int, passage: Passage) -> FreshComparison | None:
        """One item that does not match settles `intact`, unless the largest drift is wanted."""
        if self.is_damaged and self.settings.max_drift is None:
            return None
        passage = replace(passage, question=passage.question[:_MOST_QUESTION_TOKENS])
        found = self.sweeper.fresh.compare(passage, self.backend.inspect(contexts, index))
        self.is_damaged |= bool(found.causes)
        return found

    def sweep(self, advance: Callable[[int, int], None]) -> Sweep:
        settings = self.settings
        planned = (
            [settings.shape]
            if settings.shape
            else shapes.plan(self.sweeper.max_context, settings.all_seeds[0], self.most_spans)
        )
        try:
            for sweep in self.sweeper.steps(
                planned, shrink=not settings.shape, all_drifts=settings.max_drift is not None
            ):
                advance(len(sweep.shapes), len(planned))
        except (RuntimeError, MemoryError) as error:
            if is_out_of_memory(error):
                raise VestigeError("out of memory in the shape sweep. Give a smaller --max-context") from error
            raise
        return sweep
