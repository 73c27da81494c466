"""Rows, indexed by cell. A cell is one payload, distance and arm."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

from vestige.store.records import Row

Key = tuple[str, int, str]
"""Payload, distance and arm."""
ByItem = dict[str, Row]


def _is_finite(row: Row) -> bool:
    lists = (row.logprobs or [], *(row.symbols or []), *(row.features or []))
    return row.finite and all(score is not None and math.isfinite(score) for scores in lists for score in scores)


@dataclass
class CellRows:
    """One cell's rows, by the probe's name and then by item."""

    probes: dict[str, ByItem] = field(default_factory=dict)

    def __getitem__(self, probe: str) -> ByItem:
        return self.probes.get(probe, {})

    @property
    def rows(self) -> list[Row]:
        return [row for rows in self.probes.values() for row in rows.values()]

    @cached_property
    def finite(self) -> bool:
        return all(map(_is_finite, self.rows))


Table = dict[Key, CellRows]


@dataclass(frozen=True)
class Evidence:
    """One cell's rows, with those of its two controls."""

    own: CellRows
    visible: CellRows
    deleted: CellRows
    noise: float = 0.0
    """The rounding error in a logit that the self-checks measured."""
    is_sequential: bool = False
    """Whether tests and bounds must hold wherever the run stops."""


def tabulate(rows: Iterable[Row]) -> defaultdict[Key, CellRows]:
    """Items come sorted, so that no result depends on the order in which rows were written."""
    table: defaultdict[Key, CellRows] = defaultdict(CellRows)
    for row in sorted(rows, key=lambda row: (row.item, row.probe)):
        table[row.payload, row.distance, row.arm].probes.setdefault(row.probe, {})[row.item] = row
    return table


def pairs(first: ByItem, second: ByItem) -> list[tuple[Row, Row]]:
    return [(row, second[item]) for item, row in first.items() if item in second]
