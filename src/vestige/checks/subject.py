"""A redaction under test, and the plain forward pass that it is compared with."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from torch import Tensor

from vestige.checks.set_aside import Run, SetAside
from vestige.core.arm import Arm
from vestige.core.backend import Backend, Contexts
from vestige.core.rendered import Passage
from vestige.core.state import Redacted, Slot, Snapshot
from vestige.store.records import Difference


class Reference(Protocol):
    """What the checks need from a backend that shows its state."""

    windows: dict[int, int | None]
    """Each attention layer's sliding window."""
    vocabulary: int
    epsilon: float
    """The rounding step of the model's dtype."""
    tolerance: float
    """The self-checks' tolerance on logits."""
    amplifies_rounding: bool
    """Even in float32: by its choice of experts or of KV entries, or by its depth."""

    def prefill(self, tokens: list[int], positions: list[int], call_sizes: list[int]) -> dict[Slot, Tensor]:
        """The state after the stock model has read `tokens` from nothing, in calls of these sizes."""

    def logits(self, snapshots: list[Snapshot], tokens: list[int]) -> Tensor:
        """After each of `tokens`, read on from each snapshot: [snapshots, tokens, vocabulary]."""

    def difference(self, first: Contexts, second: Contexts) -> Difference:
        """Compare every bit of two single contexts."""

    def rounding_otherwise(self) -> AbstractContextManager[object]:
        """For a while, make `prefill` round as differently as the kernels that made a redaction's cache may."""

    def poisoning(self, token: int) -> AbstractContextManager[object]:
        """For a while, make the token's embedding NaN, and so all state that has read it."""


class Twins(NamedTuple):
    left: Redacted
    twin: Redacted
    difference: Difference


@dataclass(frozen=True)
class Subject:
    backend: Backend
    arm: Arm
    reference: Reference
    set_aside: SetAside = field(default_factory=SetAside)

    def redact(self, passage: Passage) -> Redacted:
        return self.backend.inspect(self.arm.apply(self.backend.prefill([passage])), 0)

    def rerun(self, passage: Passage, twin: Passage) -> Run:
        return lambda is_twin: self.redact(twin if is_twin else passage).trace.remainder

    def compared(self, first: Contexts, second: Contexts, run: Run) -> Twins:
        left, twin = self.backend.inspect(first, 0), self.backend.inspect(second, 0)
        difference = self.reference.difference(first, second)
        return Twins(left, twin, self.set_aside.applied(difference, left.trace.remainder, twin.trace.remainder, run))

    def redact_twins(self, passage: Passage, twin: Passage) -> Twins:
        original = self.backend.prefill([passage])
        first, second = self.arm.apply(original), self.arm.apply(self.backend.prefill([twin], original))
        return self.compared(first, second, self.rerun(passage, twin))
