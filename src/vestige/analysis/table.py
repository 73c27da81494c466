"""Rows, indexed by cell."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

from vestige.analysis.outcomes import is_finite
from vestige.runs.records import Row

Key = tuple[str, int, str]
"""Payload, distance and arm."""


@dataclass
class Group:
    """One cell's rows, by probe and then by item."""

    probes: dict[str, dict[str, Row]] = field(default_factory=dict)

    def __getitem__(self, probe: str) -> dict[str, Row]:
        return self.probes.get(probe, {})

    @property
    def rows(self) -> list[Row]:
        return [row for rows in self.probes.values() for row in rows.values()]

    @cached_property
    def finite(self) -> bool:
        return all(map(is_finite, self.rows))

    @property
    def scored(self) -> str | None:
        """The probe that the study's analyses use: for labels, the first token with no lead-in where that was run."""
        return next((probe for probe in ("first-token", "rank") if self[probe] and self.finite), None)


def tabulate(rows: Iterable[Row]) -> defaultdict[Key, Group]:
    """Items come sorted, so that no result depends on the order in which rows were written."""
    table: defaultdict[Key, Group] = defaultdict(Group)
    for row in sorted(rows, key=lambda row: (row.item, row.probe)):
        table[row.payload, row.distance, row.arm].probes.setdefault(row.probe, {})[row.item] = row
    return table


def pairs(first: dict[str, Row], second: dict[str, Row]) -> list[tuple[Row, Row]]:
    return [(row, second[item]) for item, row in first.items() if item in second]
