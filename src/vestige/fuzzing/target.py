"""`Target`: all that the fuzzer needs from a thing under test."""

import random
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from vestige.fuzzing.records import About, Coverage, Fault, Moment
from vestige.fuzzing.script import Script

EXCEPTION = "exception"
"""The check of a fault where the target raised or crashed."""


@dataclass
class Outcome:
    """Of playing and checking one script. The other fields add up to a `Coverage`."""

    fault: Fault | None = None
    ran: Counter[str] = field(default_factory=Counter)
    refused: Counter[str] = field(default_factory=Counter)
    checks: Counter[str] = field(default_factory=Counter)
    set_aside: set[str] = field(default_factory=set)
    undecided: set[str] = field(default_factory=set)


class Target(ABC):
    dialect: str
    """Of the scripts that it plays."""
    basic_operations: frozenset[str] = frozenset()
    """Those that any script has. Faults are grouped by the others."""
    default_scripts = 200
    confirmations = 2
    """How many times a failure must come back, each on fresh tokens."""
    shrink_attempts = 150
    """The most scripts to try for each fault."""
    seconds = 0.0
    """Spent inside the thing under test so far."""

    @abstractmethod
    def about(self) -> About:
        """Asked after the last script."""

    @abstractmethod
    def draw(self, rng: random.Random, number: int) -> Script:
        """Script `number` of a run, from 0. It depends on nothing that was played before."""

    @abstractmethod
    def check(self, script: Script, like: Fault | None = None) -> Outcome:
        """Play a script, with tokens from its seed, and give its first fault. Only a fault `like` this one is wanted.

        The shrinker takes steps out, so a step that no longer makes sense is passed over.
        """

    def smaller(self, script: Script) -> Iterator[Script]:
        """Simpler scripts, boldest first. The shrinker itself takes out steps."""
        return iter(())

    def explained(self, fault: Fault) -> Fault:
        """With its code and its timeline. Called once for each group, after shrinking."""
        rows = [Moment(call=f"{step.op} {step.args or ''}".strip(), seqs=[step.seq]) for step in fault.script.steps]
        return fault.model_copy(update={"timeline": rows})

    def require_playable(self, script: Script) -> None:  # noqa: B027
        """Raise `VestigeError` on a script from a user's file that has steps which this target cannot play."""

    def is_spent(self) -> bool:
        """Whether to draw no more scripts: a budget is used up, or the server is down."""
        return False

    def undecided(self, coverage: Coverage) -> list[str]:
        """Why a run with no fault does not pass."""
        return [] if coverage.checks else ["no comparison could be made"]
