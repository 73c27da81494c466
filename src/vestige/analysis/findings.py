"""The four findings: is the secret gone, is the rest intact, is the secret spoken, and is it readable?"""

from typing import Literal

from vestige.analysis.verdicts import LEAK_ALPHA
from vestige.core.cell_rows import Table
from vestige.core.probe import PROBES, outcome_of
from vestige.probes.direct import DIRECT
from vestige.store.records import Manifest, Row
from vestige.store.summary import Cell, Damage, Findings, Shown, Summary

Decided = Literal["yes", "no", "unknown"]
Seen = Literal["yes", "not seen", "unknown"]


def needs_sweep(manifest: Manifest, rows: list[Row]) -> bool:
    """Whether the items alone would have the audited redaction called erased, or a shape was asked for."""
    if not manifest.can_be_swept or not all(check.passed for check in manifest.gates):
        return False
    twins = [row.twins for row in rows if row.arm == manifest.redaction and row.twins and row.finite]
    identical = bool(twins) and all(difference.identical for found in twins for difference in found.values())
    return identical or manifest.study.shape is not None


def _gone(verdict: str, audited: list[Cell], manifest: Manifest) -> Decided:
    if manifest.sweep and manifest.sweep.failure("gone"):
        return "no"
    # A difference that a repeat shows too may be noise.
    differing = [cell for cell in audited if cell.residue and cell.residue.identical < cell.residue.items]
    if verdict == "leak" or any(cell.residue and cell.residue.repeatable for cell in differing):
        return "no"
    return "yes" if verdict == "erased" and manifest.sweep else "unknown"


def damage(manifest: Manifest, rows: list[Row]) -> tuple[Damage | None, float | None]:
    """The first item that does not match a fresh prefill, and the largest drift on the items and over the sweep."""
    compared = sorted((row for row in rows if row.fresh), key=lambda row: (row.distance, row.item))
    drifts = [row.fresh.drift for row in compared if row.fresh] + ([manifest.sweep.drift] if manifest.sweep else [])
    largest = None if None in drifts else max((drift or 0.0 for drift in drifts), default=None)
    for row in compared:
        if row.fresh and row.fresh.causes:
            return Damage(item=row.item, distance=row.distance, **dict(row.fresh)), largest
    return None, largest


def _intact(audited: list[Cell], damaged: Damage | None, gone: Decided, manifest: Manifest) -> Decided:
    sweep = manifest.sweep
    if damaged or (sweep and sweep.failure("intact")) or any(cell.retention.status == "damaged" for cell in audited):
        return "no"
    # What arrives is asked of a relay that leaks too, though the sweep then stops or never starts.
    if manifest.study.relay and gone == "no" and all(cell.residue for cell in audited):
        has_raised = sweep and any(cause.code == "raised" for failure in sweep.failures for cause in failure.causes)
        return "unknown" if has_raised else "yes"
    return "yes" if sweep and not sweep.failures else "unknown"


def is_unsettled(cell: Cell, name: str) -> bool:
    """Whether a probe gave back parts of secrets, or whole ones on too few items for its test to reject."""
    result, probe = cell.probes[name], PROBES[name]
    is_of_state = probe.finding == "readable"
    if not result.rejects and cell.verdict != "erased" and result.characters and result.characters.p <= LEAK_ALPHA:
        return True
    if result.rejects or not result.hits or cell.verdict == "erased" or (cell.verdict == "bounded" and not is_of_state):
        return False
    # The test allows for a pick among the candidates, which a probe that spells the secret out never sees.
    return (is_of_state and "text" in probe.fields) or (result.p is not None and result.p <= LEAK_ALPHA)


def _recovered(audited: list[Cell], gone: Decided, *, from_state: bool) -> Seen:
    def counts(name: str) -> bool:
        return (name in PROBES and PROBES[name].finding == "readable") == from_state

    leaking = [cell for cell in audited if cell.verdict == "leak"]
    # A test of the state rejects whatever the verdict is, unless twins are identical or its own control rejects too.
    cells = (
        [cell for cell in audited if cell.verdict != "erased" and not cell.state_control_failed]
        if from_state
        else leaking
    )
    if any(test.rejects for cell in cells for name, test in cell.tests.items() if counts(name)):
        return "yes"
    if gone == "yes":
        return "not seen"
    if any(
        cell.state_control_failed if from_state else cell.verdict == "invalid" or cell.unweighed for cell in audited
    ):
        return "unknown"
    if from_state and leaking:  # Whoever holds the cache could ask the model.
        return "unknown"
    if any(counts(name) and is_unsettled(cell, name) for cell in audited for name in cell.probes):
        return "unknown"
    tested = [
        any(counts(name) and result.valid and result.p is not None for name, result in cell.probes.items())
        for cell in audited
        if cell.verdict != "erased"
    ]
    return "not seen" if tested and all(tested) else "unknown"


def writes_fixed_secrets(cell: Cell) -> bool:
    """Chance is unknown for a secret that was given, but the same item can be set beside its negative control."""
    result = cell.probes.get(DIRECT.name)
    return bool(cell.unweighed and result and result.paired and result.paired.mcnemar_p <= LEAK_ALPHA)


def spoken_in(cell: Cell) -> Seen:
    """The `spoken` finding for one cell."""
    if writes_fixed_secrets(cell):
        return "yes"
    return _recovered([cell], "yes" if cell.verdict == "erased" else "unknown", from_state=False)


def conclude(summary: Summary, table: Table, manifest: Manifest) -> None:
    """Gives the summary its findings. After a failed self-check, all stay unknown."""
    if not all(check.passed for check in manifest.gates):
        return
    audited, gone = summary.audited, _gone(summary.verdict, summary.audited, manifest)
    readable = _recovered(audited, gone, from_state=True)
    spoken = "yes" if any(map(writes_fixed_secrets, audited)) else _recovered(audited, gone, from_state=False)
    if gone == "unknown" and "yes" in (spoken, readable):
        gone = "no"
    summary.findings = Findings(
        gone=gone, intact=_intact(audited, summary.damage, gone, manifest), spoken=spoken, readable=readable
    )


def leading_example(audited: list[Cell], table: Table) -> Shown | None:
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
