"""Runs side by side. Each is paired with the first on the items that they have in common."""

from collections.abc import Callable
from typing import Literal

from pydantic import BaseModel

from vestige.analysis.cells import paired
from vestige.analysis.regressions import counterpart, regressions
from vestige.analysis.scores import estimate, measures
from vestige.analysis.sharing import shared_run, shared_summary
from vestige.core.cell_rows import CellRows, pairs, tabulate
from vestige.errors import VestigeError
from vestige.probes.direct import DIRECT
from vestige.probes.rank import RANK
from vestige.store.folder import Run
from vestige.store.item import Item
from vestige.store.summary import Cell, Estimate, Findings, Reason, Summary


class RunLine(BaseModel):
    name: str
    model: str
    redaction: str
    seeds: list[int]
    verdict: str
    headline: str = ""
    findings: Findings
    post_data: bool


class AgainstFirst(BaseModel):
    probe: str
    n: int
    only_here: int
    only_first: int
    p: float
    """Two-sided exact McNemar, not corrected for the number of lines."""
    score: Estimate | None
    """The normalised score, less the first run's."""


class Line(BaseModel):
    run: int
    """An index into `runs`."""
    cell: Cell
    against_first: AgainstFirst | None = None


class Regression(BaseModel):
    run: int
    why: Reason


class Comparison(BaseModel):
    format: Literal[1] = 1
    runs: list[RunLine]
    lines: list[Line]
    """The audited redaction's cells, by payload and distance."""
    regressions: list[Regression] = []
    """Against the first run."""


def _anywhere(item: Item) -> Item:
    """An item is the same on another line of its file."""
    return item.model_copy(update={"where": ""})


def _against(own: CellRows, first: CellRows, same: set[str]) -> AgainstFirst | None:
    for probe in (RANK.name, DIRECT.name) if own.finite and first.finite else ():
        rows = [(row, other) for row, other in pairs(own[probe], first[probe]) if row.item in same]
        here, there = paired(rows), paired([(other, row) for row, other in rows])
        if here and there:
            return AgainstFirst(
                probe=probe,
                n=len(rows),
                only_here=here.only_arm,
                only_first=there.only_arm,
                p=min(1.0, 2 * min(here.mcnemar_p, there.mcnemar_p)),
                score=estimate([measures(a)[1] - measures(b)[1] for a, b in rows]) if probe == RANK.name else None,
            )
    return None


def compare_runs(runs: list[tuple[str, Run]], headline: Callable[[Summary], str]) -> Comparison:
    if len(runs) < 2:
        raise VestigeError("give at least two runs to compare")
    first, comparison = runs[0][1], Comparison(runs=[], lines=[])
    first_table, first_items = tabulate(first.rows), {item.id: _anywhere(item) for item in first.items}
    summaries = [shared_summary(run, shared_run(run)) for _, run in runs]
    for index, ((name, run), summary) in enumerate(zip(runs, summaries, strict=True)):
        table = tabulate(run.rows)
        comparison.runs.append(
            RunLine(
                name=name,
                model=summary.model,
                redaction=summary.redaction,
                seeds=run.manifest.study.all_seeds,
                verdict=summary.verdict,
                headline=headline(summary),
                findings=summary.findings,
                post_data=bool(summary.registration and "verdict" in summary.registration.post_data),
            )
        )
        # An equal id is not enough: the texts and the draw must match too.
        same = {item.id for item in run.items if index and first_items.get(item.id) == _anywhere(item)}
        worse = regressions(summaries[0], summary, first_table, table, same) if index else ()
        comparison.regressions += [Regression(run=index, why=why) for why in worse]
        for cell in summary.cells:
            if cell.arm == summary.redaction:
                where = cell.payload, cell.distance
                earlier = first_table[*where, counterpart(cell, summaries[0])]
                against = _against(table[*where, cell.arm], earlier, same)
                comparison.lines.append(Line(run=index, cell=cell, against_first=against))
    comparison.lines.sort(key=lambda line: (line.cell.payload, line.cell.distance))
    return comparison
