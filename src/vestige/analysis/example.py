"""Chooses the one example that the report leads with."""

from vestige.analysis.findings import is_unsettled
from vestige.core.cell_rows import Table
from vestige.core.probe import PROBES, outcome_of
from vestige.store.summary import Cell, Shown


def choose(audited: list[Cell], table: Table) -> Shown | None:
    """A secret that came back, and not as a likely guess, in as many characters as possible; or else any item."""
    hits, first = [], None
    for cell in audited:
        rows = table[cell.payload, cell.distance, cell.arm]
        for row in rows.rows:
            first = first or Shown(
                item=row.item, probe="", secret=row.secret, text="", hit=False, distance=row.distance
            )
        for name, result in cell.probes.items():
            is_shown = cell.verdict != "erased" and (result.rejects or (cell.unweighed and result.p is None))
            is_shown = is_shown or ("text" in PROBES[name].fields and is_unsettled(cell, name))
            hits += [row for row in rows[name].values() if is_shown and outcome_of(row).rate == 1][:1]
    if not hits:
        return first
    row = min(hits, key=lambda row: (row.text is None, PROBES[row.probe].order, -len(row.secret)))
    return Shown(
        item=row.item, probe=row.probe, secret=row.secret, text=row.text or "", hit=True, distance=row.distance
    )
