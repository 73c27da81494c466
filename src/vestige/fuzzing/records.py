"""What a fuzzing run stores: its faults, and what it covered."""

from typing import Literal

from vestige.fuzzing.script import Script
from vestige.store.base import Stored


class Stretch(Stored):
    """Tokens of one sequence that came in the same step."""

    step: int
    count: int
    is_blamed: bool = False


class Moment(Stored):
    """One row of a failing script's timeline."""

    call: str
    seqs: list[int]
    """Those that the step acts on."""
    note: str = ""
    holds: dict[int, list[Stretch]] = {}
    """What each open sequence should hold after it."""


class Fault(Stored):
    check: str
    """Such as `gone`, `intact` or `exception`."""
    cause: str
    """In plain words. Steps are numbered from 1."""
    script: Script
    """The steps that show it."""
    kind: str = ""
    """Faults of different kinds are never grouped, such as exceptions from different lines."""
    code: str = ""
    """A program that repeats it. This and the timeline come from `Target.explained`."""
    timeline: list[Moment] = []


class Group(Stored):
    """Failures that need the same operations."""

    fault: Fault
    """The first, shrunk."""
    operations: list[str]
    first_script: int
    """From 1."""
    scripts: int = 1
    checks: list[str]
    """All that failed in those scripts."""
    shrink_attempts: int = 0


class Coverage(Stored):
    """Counts are of the drawn scripts, without twins, confirming or shrinking."""

    scripts: int = 0
    ran: dict[str, int] = {}
    refused: dict[str, int] = {}
    checks: dict[str, int] = {}
    """The comparisons that were decided."""
    unconfirmed: int = 0
    """Failures that did not come back on fresh tokens."""
    set_aside: list[str] = []
    """What differs in a plain repeat."""
    undecided: list[str] = []
    """Each is a reason why the run cannot pass."""


class About(Stored):
    """What a target says of itself."""

    target: str
    model: str = ""
    setup: dict[str, str] = {}
    """Such as the dtype, a build or the measured tolerance."""
    operations: list[str]
    lacking: dict[str, str] = {}
    """Operations that were not covered, and why."""
    notes: list[str] = []


class FuzzSummary(Stored):
    format: Literal[1] = 1
    vestige: str
    verdict: Literal["passed", "failed", "undecided"]
    about: About
    seed: int
    coverage: Coverage
    faults: list[Group]
    seconds: float
    seconds_in_target: float
