"""A run's summary, from its manifest and rows."""

import hashlib

from vestige.analysis import contrasts, curves, findings, post_data, server, verdicts
from vestige.analysis.rules import apply_rules
from vestige.core.arm import CONTROLS
from vestige.core.cell_rows import Key, Table, tabulate
from vestige.core.probe import probe_of
from vestige.payloads.label import ONE_OF_FEW
from vestige.store.records import Manifest, Row, Sweep
from vestige.store.summary import Cell, Summary


def rows_sha256(rows: list[Row]) -> str:
    hashed = hashlib.sha256()
    for row in sorted(rows, key=lambda row: (row.item, row.distance, row.arm, row.probe)):
        # Without defaults, so that a field added by a later release changes nothing.
        hashed.update(row.model_dump_json(exclude_defaults=True).encode())
    return hashed.hexdigest()


def so_far(manifest: Manifest, rows: list[Row]) -> Summary:
    """As if a sequential run stopped here, and its sweep found nothing."""
    stopped = {"stopped_at": len({row.item for row in rows}), "sweep": Sweep(max_context=0, shapes=[])}
    return analyse(manifest.model_copy(update=stopped), rows)


def analyse(manifest: Manifest, rows: list[Row]) -> Summary:
    """Codes and numbers alone. `report.wording.worded` adds the English."""
    for row in rows:
        probe_of(row)
    study, table = manifest.study, dict(tabulate(rows))
    payloads = list(dict.fromkeys([*study.payloads, *sorted({key[0] for key in table})]))
    arms = list(dict.fromkeys([*manifest.arms, *sorted({key[2] for key in table})]))

    def order(key: Key) -> tuple[int, ...]:
        return payloads.index(key[0]), key[1], arms.index(key[2])

    judge, conclude = (server.judge, server.conclude) if study.server else (verdicts.judge, findings.conclude)

    def judged(table: Table) -> list[Cell]:
        cells = verdicts.measure_cells(table, manifest, order)
        judge(cells, table, manifest)
        for key, cell in cells.items():
            verdicts.add_leaked_bits(cell, table[key])
        return list(cells.values())

    cells = judged(table)
    audited = [cell for cell in cells if cell.arm not in CONTROLS and manifest.audits(cell.arm)]
    verdict, done = verdicts.run_verdict(audited), len({row.item for row in rows})
    summary = Summary(
        verdict=verdict,
        model=manifest.model,
        redaction=manifest.redaction,
        items_done=done,
        items=manifest.stopped_at or manifest.items,
        stopped_early=bool(manifest.stopped_at) and done < manifest.items,
        retained_ok=bool(audited) and all(cell.retention.status == "kept" for cell in audited),
        fixed_secrets=len({row.item for row in rows if not row.drawn}),
        cells=cells,
        gates=manifest.gates,
        skipped=manifest.skipped,
        dose=list(curves.doses(cells, manifest)),
        rules=study.rules,
        rows_sha256=rows_sha256(rows),
    )
    if done < summary.items or (findings.needs_sweep(manifest, rows) and not manifest.sweep):
        summary.verdict = "partial"
        for cell in cells:
            cell.verdict, cell.why, cell.bits = None, None, None
        return summary

    summary.sweep, summary.max_drift, summary.echoes = manifest.sweep, study.max_drift, manifest.echoes
    summary.damage, summary.drift = findings.damage(manifest, rows)
    if sizes := [row.fresh.handed_bytes for row in rows if row.fresh and row.fresh.handed_bytes is not None]:
        summary.handed_bytes = sum(sizes) // len(sizes)
    conclude(summary, table, manifest)
    summary.example = findings.leading_example([cell for cell in audited if cell.arm == summary.redaction], table)
    summary.labels = list(contrasts.label_tables(cells, table))
    summary.agreement = list(contrasts.agreements(cells, table))
    summary.seeds = list(contrasts.by_seed(cells, table))
    summary.ladder = list(curves.ladder(cells, table))
    summary.calibration = list(curves.calibration(cells, manifest))
    if study.leave_out:
        kept = {item for item in {row.item for row in rows} if not study.leaves_out(item)}
        summary.sensitivity = judged(dict(tabulate(row for row in rows if row.item in kept)))
    if study.rules:
        labels = {row.payload for row in rows if row.kind == ONE_OF_FEW.name}
        summary.registered = list(apply_rules(study.rules, cells, labels, manifest))
    if manifest.registration:
        post_data.label(summary, manifest, manifest.registration)
    return summary
