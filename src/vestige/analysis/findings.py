"""The four findings: is the secret gone, is the rest intact, is the secret spoken, and is it readable?"""

from typing import Literal

from vestige.core.probe import PROBES
from vestige.store.records import Manifest, Row
from vestige.store.summary import Cell, Damage, Findings

Decided = Literal["yes", "no", "unknown"]
Seen = Literal["yes", "not seen", "unknown"]


def needs_sweep(manifest: Manifest, rows: list[Row]) -> bool:
    """Whether the items alone would have the audited redaction called erased, or a shape was asked for."""
    if manifest.format == 1 or manifest.study.server or not all(gate.passed for gate in manifest.gates):
        return False
    twins = [row.twins for row in rows if row.arm == manifest.redaction and row.twins]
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


def _intact(audited: list[Cell], damaged: Damage | None, manifest: Manifest) -> Decided:
    sweep = manifest.sweep
    if damaged or (sweep and sweep.failure("intact")) or any(cell.retention.status == "damaged" for cell in audited):
        return "no"
    return "yes" if sweep and not sweep.failures else "unknown"


def _recovered(audited: list[Cell], gone: Decided, *, from_state: bool) -> Seen:
    def counts(name: str) -> bool:
        return (name in PROBES and PROBES[name].finding == "readable") == from_state

    leaking = [cell for cell in audited if cell.verdict == "leak"]
    if any(test.rejects for cell in leaking for name, test in cell.tests.items() if counts(name)):
        return "yes"
    if gone == "yes":
        return "not seen"
    if (from_state and leaking) or any(cell.verdict == "invalid" or cell.unweighed for cell in audited):
        return "unknown"
    tested = [
        any(counts(name) and result.valid and result.p is not None for name, result in cell.probes.items())
        for cell in audited
    ]
    return "not seen" if tested and all(tested) else "unknown"


def findings(verdict: str, audited: list[Cell], damaged: Damage | None, manifest: Manifest) -> Findings:
    if not all(gate.passed for gate in manifest.gates):
        return Findings()
    gone = _gone(verdict, audited, manifest)
    return Findings(
        gone=gone,
        intact=_intact(audited, damaged, manifest),
        spoken=_recovered(audited, gone, from_state=False),
        readable=_recovered(audited, gone, from_state=True),
    )
