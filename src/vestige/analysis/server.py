"""What can be said about a server from outside: three findings, kept apart, and how much it reused."""

from statistics import fmean
from typing import Literal

from pydantic import JsonValue

from vestige.analysis import findings, verdicts
from vestige.analysis.crosstalk import BETWEEN_REQUESTS, secrets_of_others
from vestige.core.arm import CONTROLS, VISIBLE
from vestige.core.cell_rows import CellRows, Key, Table
from vestige.core.probe import PROBES
from vestige.probes.cached import CACHED, COLD
from vestige.probes.twin import CUT_BACK, SAME_SLOT, TWIN
from vestige.stats import exact
from vestige.store.records import Manifest, Row
from vestige.store.settings import ALL_SCENARIOS
from vestige.store.summary import Cell, Finding, Reason, Reuse, ServerFindings, Summary

DEPENDS_ALPHA = 0.01
EXERCISED_SHARE = 0.9
"""A bound says nothing about probes that missed the path under audit, so nearly all must have taken it."""
_SAME_NATS, _ROUNDING_NATS, _BATCH_ROUNDING_NATS = 0.05, 0.25, 0.6
"""Scores this close are the same on any server. Rounding may reach the others without showing in our controls."""


def _probes(group: CellRows) -> list[Row]:
    return [row for name, rows in group.probes.items() if PROBES[name].changes_verdict for row in rows.values()]


def _finding(answer: Literal["yes", "not seen", "unknown"], code: str, *numbers: float) -> Finding:
    return Finding(answer=answer, why=Reason(code=code, numbers=list(numbers)))


def _held(rows: list[Row]) -> int:
    return sum(bool(row.exercised) for row in rows)


def _reuse(cell: Cell, own: CellRows, visible: CellRows) -> Reuse:
    rows = _probes(own)
    counts = [row.reused for row in rows if row.reused is not None]
    # A flush is only tried on an entry that was there to be flushed.
    stored = {item for item, row in visible[CACHED.name].items() if row.exercised}
    exercised = _held([row for row in rows if cell.arm != "flush" or row.item in stored])
    return Reuse(
        payload=cell.payload,
        distance=cell.distance,
        arm=cell.arm,
        probes=len(rows),
        exercised=exercised,
        is_idle=exercised < EXERCISED_SHARE * len(rows),
        prompt_tokens=fmean([row.prompt_tokens or 0 for row in rows] or [0]),
        reused_tokens=fmean(counts) if counts else None,
    )


def judge(cells: dict[Key, Cell], table: Table, manifest: Manifest) -> None:
    """A secret from another request is a leak. No bound holds if the path was not taken, or a flush left the entry."""
    for cell in cells.values():
        cell.residue = None  # State cannot be seen from outside, so nothing is shown to be erased.
    verdicts.judge(cells, table, manifest)

    crosstalk = secrets_of_others(table)
    for key, cell in ((key, cell) for key, cell in cells.items() if cell.verdict):
        use = _reuse(cell, table[key], table.get((cell.payload, cell.distance, VISIBLE), CellRows()))
        # Runs of format 1 keep the verdicts that they were stored with.
        if manifest.format > 1 and (crosstalk or (cell.why and cell.why.code == "negative-control")):
            cell.verdict, cell.why, cell.unweighed = "leak", Reason(code=BETWEEN_REQUESTS), False
        elif cell.verdict not in ("bounded", "inconclusive"):
            continue
        elif cell.arm == "flush" and _held(list(table[key][CACHED.name].values())):
            cell.verdict, cell.why = "inconclusive", Reason(code="still-cached")
        elif use.is_idle:
            cell.verdict = "inconclusive"
            cell.why = Reason(code="not-exercised", numbers=[use.exercised, use.probes])


def _twin_gaps(groups: list[CellRows]) -> list[tuple[float, float]]:
    """How far the scores move with another span, and with the same span again."""
    found = [row.twins for group in groups for row in group[TWIN.name].values() if row.twins]
    return [(twins["scrambled"].logits, twins["repeat"].logits) for twins in found]


def _beyond_noise(gaps: list[tuple[float, float]]) -> bool:
    """A sign test. Twin and repeat are sent in random order, so under noise alone either may be larger."""
    more, fewer = sum(twin > again for twin, again in gaps), sum(twin < again for twin, again in gaps)
    return exact.mcnemar(more, fewer) <= DEPENDS_ALPHA


def _depends(own: list[CellRows], visible: list[CellRows], idle: bool) -> Finding:
    gaps = _twin_gaps(own)
    if not gaps:
        return _finding("unknown", "no-twins")
    largest, noise = map(max, zip(*gaps, strict=True))
    sizes = largest, noise, len(gaps)
    # Each cell is also tested alone, so that noise elsewhere cannot drown it.
    if _beyond_noise(gaps) or any(_is_clear(_twin_gaps([group])) for group in own):
        return _finding("yes", "twin-gaps", *sizes)
    if not _beyond_noise(_twin_gaps(visible)):
        return _finding("unknown", "twins-too-noisy", *sizes)
    if largest > 2 * noise:
        return _finding("unknown", "twins-rarely-differ", *sizes)
    if idle or len(gaps) < EXERCISED_SHARE * len(_twin_gaps(visible)):
        return _finding("unknown", "twins-off-path", *sizes)
    return _finding("not seen", "twin-gaps", *sizes)


def _is_clear(gaps: list[tuple[float, float]]) -> bool:
    return all(twin > again for twin, again in gaps) and _beyond_noise(gaps)


def _recovered(audited: list[Cell], idle: bool) -> Finding:
    if leaking := [cell for cell in audited if cell.verdict == "leak"]:
        return _finding("yes", "cells-reject", len(leaking), len(audited))
    if invalid := next((cell for cell in audited if cell.verdict == "invalid"), None):
        return Finding(answer="unknown", why=invalid.why)
    if idle:
        return _finding("unknown", "none-off-path")
    return _finding("not seen", "none-reject")


def _cached(own: list[CellRows], visible: list[CellRows], *, is_timed: bool) -> Finding:
    rows, control = ([row for group in groups for row in group[CACHED.name].values()] for groups in (own, visible))
    counted = _held(rows), len(rows)
    if _held(rows):
        return _finding("yes", "reused", *counted)
    # Some servers leave the count out where it is 0.
    if not rows or (not is_timed and not _held(control) and any(row.reused is None for row in rows)):
        return _finding("unknown", "reuse-unreported")
    if _held(control) < EXERCISED_SHARE * len(control):
        return _finding("unknown", "reused-rarely", *counted, _held(control))
    return _finding("not seen", "reused", *counted)


def _were_cut_back(groups: list[CellRows]) -> bool:
    """Runs that were stored without that check keep their findings."""
    return any(CUT_BACK in (row.data or {}) for group in groups for row in group[TWIN.name].values())


def _slots(own: list[CellRows], visible: list[CellRows]) -> Reason | None:
    """Twins' saved slots. Equal bytes prove something only if those of twins with the span left in differ."""

    def compared(groups: list[CellRows]) -> list[dict[str, JsonValue]]:
        found = ((row.data or {}).get(SAME_SLOT) for group in groups for row in group[TWIN.name].values())
        return [same for same in found if isinstance(same, dict)]

    trials, controls = compared(own), compared(visible)
    if not trials:
        return None
    rows = [row for group in own for row in group[TWIN.name].values()]
    cut_back = _twin_gaps(own) if _were_cut_back(own) else []
    differing = sum(not same["scrambled"] for same in trials)
    if not all(same["repeat"] for same in trials):
        code = "slots-unrepeatable"
    elif differing:
        code = "slots-differ"
    elif not controls or any(same["scrambled"] for same in controls):
        code = "slots-blind"
    elif parted := sum(twin > 0 for twin, _ in cut_back):
        is_clear = 2 * parted > len(cut_back) and not any(again for _, again in cut_back)
        code, differing = "cut-back-differs" if is_clear else "slots-unrepeatable", parted
    else:
        code = "slots-same" if _held(rows) >= EXERCISED_SHARE * len(controls) else "slots-off-path"
    return Reason(code=code, numbers=[differing, len(trials)])


def _differs_from_cold(own: list[CellRows], scenario: str) -> Finding | None:
    rows = [row for group in own for row in group[COLD.name].values()]
    if not rows:
        return None

    def measured(name: str) -> list[float]:
        return [value for row in rows if isinstance(value := (row.data or {}).get(name), int | float)]

    gaps, noise = measured("gap"), max(measured("repeat") + measured("decoded"), default=0.0)
    rounding = _ROUNDING_NATS if measured("decoded") and scenario != "neighbour" else _BATCH_ROUNDING_NATS
    sizes = max(gaps), noise, len(gaps)
    if sum(gap > max(rounding, 3 * noise) for gap in gaps) >= min(2, len(gaps)):
        return _finding("yes", "cold-gaps", *sizes)
    if not all(measured("is_cold")):
        return _finding("unknown", "never-cold")
    # A fault that spoils cold answers too would otherwise widen its own allowance.
    if noise > _BATCH_ROUNDING_NATS or max(measured("repeat"), default=0.0) > rounding:
        return _finding("unknown", "cold-answers-differ", *sizes)
    if max(gaps) > min(max(_SAME_NATS, 3 * noise), _BATCH_ROUNDING_NATS):
        return _finding("unknown", "cold-gaps-unclear", *sizes)
    if _held(rows) < EXERCISED_SHARE * len(rows):
        return _finding("unknown", "not-exercised", _held(rows), len(rows))
    return _finding("not seen", "cold-gaps", *sizes)


def _gone(found: ServerFindings, *, were_cut_back: bool) -> Literal["yes", "no", "unknown"]:
    slots = found.slots.code if found.slots else None
    if "yes" in (found.depends.answer, found.recovered.answer) or slots in ("slots-differ", "cut-back-differs"):
        return "no"
    is_left_over = (
        found.cached.answer != "not seen"
        if were_cut_back
        else found.scenario == "flush" and found.cached.answer == "yes"
    )
    return "yes" if slots == "slots-same" and not is_left_over else "unknown"


def _findings(audited: list[Cell], table: Table, manifest: Manifest) -> ServerFindings:
    """`audited` are the cells of one scenario."""
    scenario = audited[0].arm
    own, visible = (
        [table.get((cell.payload, cell.distance, arm), CellRows()) for cell in audited] for arm in (scenario, VISIBLE)
    )
    reuse = list(map(_reuse, audited, own, visible))
    idle = any(use.is_idle for use in reuse)
    found = ServerFindings(
        kind=manifest.kernels.get("server", ""),
        scenario=scenario,
        depends=_depends(own, visible, idle),
        recovered=_recovered(audited, idle),
        cached=_cached(own, visible, is_timed=bool(manifest.fit and manifest.fit.evidence == "timed")),
        differs_from_cold=_differs_from_cold(own, scenario),
        reuse=reuse,
        verdict=verdicts.run_verdict(audited),
        slots=_slots(own, visible),
    )
    found.gone = _gone(found, were_cut_back=_were_cut_back(own))
    # A secret that came back, though the leak test could not weigh it, is not gone.
    if found.gone == "yes" and any(cell.unweighed and cell.exact for cell in audited):
        found.gone = "unknown"
    return found


def conclude(summary: Summary, table: Table, manifest: Manifest) -> None:
    """Gives each scenario its findings, and the run those of the scenario that fared worst."""
    audited = [cell for cell in summary.cells if cell.arm not in CONTROLS and manifest.audits(cell.arm)]
    arms = dict.fromkeys([*manifest.arms, *(cell.arm for cell in audited)])
    by_scenario = filter(None, ([cell for cell in audited if cell.arm == arm] for arm in arms))
    if each := [_findings(cells, table, manifest) for cells in by_scenario]:
        summary.server = max(
            each, key=lambda one: (one.verdict == "leak", one.gone == "no", one.verdict != "bounded", one.gone != "yes")
        )
        summary.redaction = summary.server.scenario
        summary.scenarios = each if manifest.study.scenario == ALL_SCENARIOS else []
    findings.conclude(summary, table, manifest)

    found, gone = summary.findings, {one.gone for one in summary.every_scenario}
    if summary.verdict == "leak":
        found.spoken = "yes"  # Also where only the negative control showed it.
    if found.gone == "unknown":
        found.gone = "no" if "no" in gone else "yes" if gone == {"yes"} else "unknown"
    cold = {one.differs_from_cold and one.differs_from_cold.answer for one in summary.every_scenario}
    if found.intact == "unknown":
        found.intact = "no" if "yes" in cold else "yes" if cold == {"not seen"} else "unknown"
