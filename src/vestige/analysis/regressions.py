"""In which ways one run is worse than an earlier one."""

from collections.abc import Iterator

from vestige.analysis.cells import paired
from vestige.analysis.verdicts import LEAK_ALPHA
from vestige.core.cell_rows import CellRows, Table, pairs
from vestige.core.probe import PROBES, AnswerProbe, ChoiceProbe
from vestige.stats import exact
from vestige.store.summary import Cell, Reason, Summary

_VERDICTS = ("erased", "bounded", "inconclusive", "invalid", "partial", "leak")
_DECIDED, _SEEN = ("yes", "unknown", "no"), ("not seen", "unknown", "yes")
_FINDINGS = {"gone": _DECIDED, "intact": _DECIDED, "spoken": _SEEN, "readable": _SEEN}
"""From the best to the worst."""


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
