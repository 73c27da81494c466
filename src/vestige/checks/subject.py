"""A redaction under test, on one engine."""

from dataclasses import dataclass, field
from typing import NamedTuple

from vestige.checks.set_aside import Run, SetAside
from vestige.core.arm import Arm
from vestige.core.backend import Contexts
from vestige.core.rendered import Passage
from vestige.core.state import Redacted
from vestige.engine.protocol import Engine
from vestige.engine.runner import Runner
from vestige.store.records import Difference


class Twins(NamedTuple):
    left: Redacted
    twin: Redacted
    difference: Difference


@dataclass(frozen=True)
class Subject:
    runner: Runner
    arm: Arm
    set_aside: SetAside = field(default_factory=SetAside)
    other_engines: tuple[Engine, ...] = ()
    """Those that the function may call beside the runner's."""

    def redact(self, passage: Passage) -> Redacted:
        return self.runner.inspect(self.arm.apply(self.runner.prefill([passage])), 0)

    def rerun(self, passage: Passage, twin: Passage) -> Run:
        return lambda is_twin: self.redact(twin if is_twin else passage).trace.remainder

    def compared(self, first: Contexts, second: Contexts, run: Run) -> Twins:
        left, twin = self.runner.inspect(first, 0), self.runner.inspect(second, 0)
        difference = self.runner.differences(first, second)[0]
        return Twins(left, twin, self.set_aside.applied(difference, left.trace.remainder, twin.trace.remainder, run))

    def redact_twins(self, passage: Passage, twin: Passage) -> Twins:
        original = self.runner.prefill([passage])
        first, second = self.arm.apply(original), self.arm.apply(self.runner.prefill([twin], original))
        return self.compared(first, second, self.rerun(passage, twin))
