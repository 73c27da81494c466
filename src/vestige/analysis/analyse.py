"""A run's summary, from its manifest and rows."""

import hashlib

from vestige.analysis import contrasts, curves, findings, post_data, server, wording
from vestige.analysis.rules import apply_rules
from vestige.analysis.summary import Summary
from vestige.analysis.table import Key, tabulate
from vestige.analysis.verdicts import judge_cells, run_verdict
from vestige.runs.records import Manifest, Row
from vestige.study.materials import left_out


def _rows_sha256(rows: list[Row]) -> str:
    hashed = hashlib.sha256()
    for row in sorted(rows, key=lambda row: (row.item, row.distance, row.arm, row.probe)):
        # Without defaults, so that a field added by a later release changes nothing.
        hashed.update(row.model_dump_json(exclude_defaults=True).encode())
    return hashed.hexdigest()


def analyse(manifest: Manifest, rows: list[Row]) -> Summary:
    study, table = manifest.study, dict(tabulate(rows))
    payloads = list(dict.fromkeys([*study.payloads, *sorted({key[0] for key in table})]))
    arms = list(dict.fromkeys([*manifest.arms, *sorted({key[2] for key in table})]))

    def order(key: Key) -> tuple[int, ...]:
        return payloads.index(key[0]), key[1], arms.index(key[2])

    cells = judge_cells(table, manifest, order)
    audited = [cell for cell in cells if cell.arm == manifest.redaction]
    verdict, done = run_verdict(audited), len({row.item for row in rows})
    summary = Summary(
        verdict=verdict,
        sentence=wording.sentence(verdict, audited, manifest),
        model=manifest.model,
        redaction=manifest.redaction,
        items_done=done,
        items=manifest.items,
        retained_ok=bool(audited) and all(cell.retention.status == "kept" for cell in audited),
        advice=wording.advice(verdict, audited, manifest),
        notes=wording.notes(cells, len({row.item for row in rows if not row.drawn}), manifest),
        cells=cells,
        gates=manifest.gates,
        skipped=manifest.skipped,
        dose=list(curves.doses(cells, manifest)),
        rules=study.rules,
        rows_sha256=_rows_sha256(rows),
    )
    if done < manifest.items or (findings.needs_sweep(manifest, rows) and not manifest.sweep):
        summary.verdict, summary.advice = "partial", ["Run the same command again to finish it."]
        stopped = f"after {done} of {manifest.items} items" if done < manifest.items else "in the shape sweep"
        summary.sentence = f"The run stopped {stopped}, so it has no verdict yet."
        for cell in cells:
            cell.verdict, cell.reason, cell.bits = None, "", None
        return summary
    summary.sweep, summary.max_drift = manifest.sweep, study.max_drift
    summary.damage, summary.drift = findings.damage(manifest, rows)
    summary.findings = findings.findings(verdict, audited, summary.damage, manifest)
    summary.labels = list(contrasts.label_tables(cells, table))
    summary.agreement = list(contrasts.agreements(cells, table))
    summary.seeds = list(contrasts.by_seed(cells, table))
    summary.ladder = list(curves.ladder(cells, table))
    summary.calibration = list(curves.calibration(cells, manifest))
    if study.server:
        summary.server = server.findings(audited, table, manifest)
        summary.advice += server.advice(summary.server, manifest)
    if study.leave_out:
        kept = {item for item in {row.item for row in rows} if not left_out(study, item)}
        summary.sensitivity = judge_cells(dict(tabulate(row for row in rows if row.item in kept)), manifest, order)
    if study.rules:
        labels = {row.payload for row in rows if row.kind == "choice"}
        summary.registered = list(apply_rules(study.rules, cells, labels, manifest))
    if manifest.registration:
        post_data.label(summary, manifest, manifest.registration)
    return summary
