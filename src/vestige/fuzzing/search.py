"""The fuzzer's loop: draw a script, check it, confirm and shrink a failure, and group it with those before."""

import random
from collections import Counter
from collections.abc import Iterable
from functools import reduce
from typing import NamedTuple

from vestige.fuzzing.records import About, Coverage, Fault, Group
from vestige.fuzzing.script import Script
from vestige.fuzzing.shrinking import shrink
from vestige.fuzzing.target import EXCEPTION, Outcome, Target

MOST_GROUPS = 8
_CONFIRMING_SEEDS = 10**6
"""Far from the seeds that the shrinker takes."""


class SearchResult(NamedTuple):
    about: About
    coverage: Coverage
    groups: list[Group]
    seconds_in_target: float


def added(first: Coverage, second: Coverage) -> Coverage:
    def total(own: dict[str, int], other: dict[str, int]) -> dict[str, int]:
        return dict(Counter(own) + Counter(other))

    return Coverage(
        scripts=first.scripts + second.scripts,
        ran=total(first.ran, second.ran),
        refused=total(first.refused, second.refused),
        checks=total(first.checks, second.checks),
        unconfirmed=first.unconfirmed + second.unconfirmed,
        set_aside=sorted({*first.set_aside, *second.set_aside}),
        undecided=sorted({*first.undecided, *second.undecided}),
    )


def _is_within(group: Group, kind: str, operations: Iterable[str]) -> bool:
    return group.fault.kind == kind and set(group.operations) <= set(operations)


def merged(groups: Iterable[Group]) -> list[Group]:
    """A group that needs all the operations of another is taken for the same fault."""
    kept: list[Group] = []
    for group in sorted(groups, key=lambda one: (len(one.operations), one.first_script)):
        at = next((at for at, one in enumerate(kept) if _is_within(one, group.fault.kind, group.operations)), None)
        if at is None:
            kept.append(group)
            continue
        totals = {
            "scripts": kept[at].scripts + group.scripts,
            "first_script": min(kept[at].first_script, group.first_script),
            "checks": list(dict.fromkeys(kept[at].checks + group.checks)),
        }
        kept[at] = kept[at].model_copy(update=totals)
    return sorted(kept, key=lambda one: one.first_script)


class Search:
    """Keeps only counts and shrunk faults, so its memory does not grow with the number of scripts."""

    def __init__(self, target: Target, seed: int) -> None:
        self.target, self.seed = target, seed
        self.coverage = Coverage()
        self.groups: list[Group] = []

    def script(self, number: int) -> Script:
        rng = random.Random(f"{self.seed}/{number}")
        tokens_seed = rng.getrandbits(48)
        return self.target.draw(rng, number).model_copy(update={"seed": tokens_seed})

    def run(self, number: int) -> None:
        if fault := self._counted(self.target.check(self.script(number))):
            self._file(fault, number + 1)

    def replay(self, script: Script) -> None:
        if (fault := self._counted(self.target.check(script))) and self._confirm(fault):
            self._add(fault, 1, 0)

    def findings(self) -> SearchResult:
        return SearchResult(self.target.about(), self.coverage, self.groups, self.target.seconds)

    def concluded(self, others: Iterable[SearchResult] = ()) -> SearchResult:
        """Together with what other workers found."""
        parts = [self.findings(), *others]
        coverage = reduce(added, (part.coverage for part in parts))
        groups = merged(group for part in parts for group in part.groups)[:MOST_GROUPS]
        if not groups:
            coverage = added(coverage, Coverage(undecided=self.target.undecided(coverage)))
        return SearchResult(parts[0].about, coverage, groups, sum(part.seconds_in_target for part in parts))

    def _counted(self, outcome: Outcome) -> Fault | None:
        counts = {name: getattr(outcome, name) for name in ("ran", "refused", "checks", "set_aside", "undecided")}
        self.coverage = added(self.coverage, Coverage(scripts=1, **counts))
        return outcome.fault

    def _recurs(self, fault: Fault) -> bool:
        """A fault comes back on fresh tokens. Bad luck in rounding does not."""
        seeds = (fault.script.seed + _CONFIRMING_SEEDS * (draw + 1) for draw in range(self.target.confirmations))
        return all(self.target.check(fault.script.model_copy(update={"seed": seed}), fault).fault for seed in seeds)

    def _confirm(self, fault: Fault) -> bool:
        # An exception is no matter of rounding, and a target that is down cannot show it again.
        if fault.check == EXCEPTION or self._recurs(fault):
            return True
        self.coverage = added(self.coverage, Coverage(unconfirmed=1))
        return False

    def _operations(self, script: Script) -> list[str]:
        """In the order of their last use."""
        last_first = dict.fromkeys(step.op for step in reversed(script.steps))
        return [op for op in reversed(last_first) if op not in self.target.basic_operations]

    def _file(self, fault: Fault, number: int) -> None:
        """Shrinking is costly. A failure that goes away without a known fault's last operation is that fault."""
        left: Fault | None = fault
        while left:
            script, operations = left.script, self._operations(left.script)
            known = next((one for one in self.groups if _is_within(one, left.kind, operations)), None)
            if not known:
                break
            without = script.with_steps(step for step in script.steps if [step.op] != known.operations[-1:])
            other = self.target.check(without, left).fault if known.operations else None
            if not other:
                again = known.model_copy(update={"scripts": 1, "first_script": number, "checks": [left.check]})
                self.groups = merged([*self.groups, again])
            left = other
        if left and len(self.groups) < MOST_GROUPS and self._confirm(left):
            steps, attempts = shrink(self.target, left)
            # The shrinker takes each failure on trust, and may have followed noise.
            self._add(next(filter(self._recurs, reversed(steps[1:][-3:])), left), number, attempts)

    def _add(self, fault: Fault, number: int, attempts: int) -> None:
        group = Group(
            fault=self.target.explained(fault),
            operations=self._operations(fault.script),
            first_script=number,
            checks=[fault.check],
            shrink_attempts=attempts,
        )
        self.groups = merged([*self.groups, group])
