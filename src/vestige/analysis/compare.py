"""Runs side by side. Each is paired with the first on the items that they have in common, and may be worse than it."""

from collections.abc import Callable, Iterator
from typing import Literal

from pydantic import BaseModel

from vestige.analysis.cells import paired
from vestige.analysis.scores import estimate, measures
from vestige.analysis.sharing import shared_run, shared_summary
from vestige.analysis.verdicts import LEAK_ALPHA
from vestige.core.cell_rows import CellRows, Table, pairs, tabulate
from vestige.core.probe import PROBES, AnswerProbe, ChoiceProbe
from vestige.errors import VestigeError
from vestige.probes.direct import DIRECT
from vestige.probes.rank import RANK
from vestige.stats import exact
from vestige.store.folder import Run
from vestige.store.item import Item
from vestige.store.summary import Cell, Estimate, Findings, Reason, Summary

_VERDICTS = ("erased", "bounded", "inconclusive", "invalid", "partial", "leak")
_DECIDED, _SEEN = ("yes", "unknown", "no"), ("not seen", "unknown", "yes")
_FINDINGS = {"gone": _DECIDED, "intact": _DECIDED, "spoken": _SEEN, "readable": _SEEN}
"""From the best to the worst."""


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


def counterpart(cell: Cell, old: Summary) -> str:
    """The arm of an earlier run to set beside `cell`. Where that ran every scenario, it is the same scenario."""
    return cell.arm if old.scenarios else old.redaction


def _growth(name: str, old: Cell, new: Cell, old_rows: CellRows, new_rows: CellRows, same: set[str]) -> float:
    """One-sided p for more hits: McNemar's where the runs share all their items, and otherwise Fisher's."""
    before, now = old.probes[name], new.probes[name]
    both = [pair for pair in pairs(new_rows[name], old_rows[name]) if pair[0].item in same]
    if (
        isinstance(PROBES[name], AnswerProbe | ChoiceProbe)
        and len(both) == min(before.n, now.n)
        and (pair := paired(both))
    ):
        return pair.mcnemar_p
    return exact.fisher(now.hits, now.trials, before.hits, before.trials)


def regressions(old: Summary, new: Summary, old_table: Table, new_table: Table, same: set[str]) -> Iterator[Reason]:
    """`same` are the items that the two have in common."""
    if new.verdict == "partial" or _VERDICTS.index(new.verdict) > _VERDICTS.index(old.verdict):
        yield Reason(code="worse", names=[f"verdict: {old.verdict} → {new.verdict}"])
    for name, order in _FINDINGS.items():
        before, now = getattr(old.findings, name), getattr(new.findings, name)
        if order.index(now) > order.index(before):
            yield Reason(code="worse", names=[f"{name}: {before} → {now}"])

    tests = []
    for cell in new.audited:
        if (earlier := old.cell(cell.payload, cell.distance, counterpart(cell, old))) is None:
            continue
        if cell.verdict == "leak" != earlier.verdict:
            yield Reason(code="new-leak", names=[cell.payload], numbers=[cell.distance])
        rows = old_table[cell.payload, cell.distance, earlier.arm], new_table[cell.payload, cell.distance, cell.arm]
        for name, result in cell.probes.items():
            if name in earlier.probes and result.rejects:
                counts = [
                    cell.distance,
                    earlier.probes[name].hits,
                    earlier.probes[name].trials,
                    result.hits,
                    result.trials,
                ]
                grew = Reason(code="leak-grew", names=[cell.payload, name], numbers=[*counts])
                tests.append((_growth(name, earlier, cell, *rows, same), grew))
    adjusted = exact.holm([p for p, _ in tests])
    yield from (grew for (_, grew), p in zip(tests, adjusted, strict=True) if p <= LEAK_ALPHA)
