"""The outcomes of a study's own decision rules, which stand beside vestige's verdict and never change it."""

from collections.abc import Iterator

from vestige.analysis.contrasts import key_of
from vestige.analysis.summary import Cell, Condition, Registered
from vestige.analysis.table import Key
from vestige.analysis.verdicts import LEAK_ALPHA
from vestige.runs.records import Manifest
from vestige.study.study import Rules

Ruling = tuple[str, list[Condition]]
_NOT_RUN: Ruling = ("not measured", [])


def _conditions(*rows: tuple[str, str, bool]) -> list[Condition]:
    return [Condition(name=name, found=found, holds=holds) for name, found, holds in rows]


def _null_rule(rules: Rules, cell: Cell) -> Ruling:
    direct, rank = cell.probes.get("direct"), cell.probes.get("rank")
    if not (direct and direct.paired and rank and rank.scores):
        return _NOT_RUN
    margin, band = rank.scores.best_decoy, rules.margin_nats
    conditions = _conditions(
        ("visible passes the positive control on direct", "yes" if direct.valid else "no", direct.valid),
        (
            f"exact answers' upper bound at most {rules.exact_bound:g}",
            f"{direct.upper:.4f}",
            direct.upper <= rules.exact_bound,
        ),
        (
            f"upper bound on the difference from deleted at most {rules.paired_bound:g}",
            f"{direct.paired.high:.4f}",
            direct.paired.high <= rules.paired_bound,
        ),
        (
            f"best-decoy margin inside ±{band:g} nats",
            f"{margin.mean:+z.2f} [{margin.low:+z.2f}, {margin.high:+z.2f}]",
            -band <= margin.low and margin.high <= band,
        ),
    )
    if not direct.valid:
        return "invalid", conditions
    if all(condition.holds for condition in conditions):
        return "null", conditions
    return "recovered" if direct.paired.mcnemar_p <= LEAK_ALPHA else "inconclusive", conditions


def _label_rule(rules: Rules, cell: Cell, visible: Cell, deleted: Cell) -> Ruling:
    own, top, base = (one.probes.get("first-token") for one in (cell, visible, deleted))
    if not (own and own.scores and own.paired and top and base):
        return _NOT_RUN
    gain, p = own.scores.normalised, own.paired.mcnemar_p
    conditions = _conditions(
        (
            f"visible top-1 at least {rules.label_visible:.0%}",
            f"{top.hits}/{top.n}",
            top.rate.mean >= rules.label_visible,
        ),
        (
            f"deleted top-1 at most {rules.label_deleted:.0%}",
            f"{base.hits}/{base.n}",
            base.rate.mean <= rules.label_deleted,
        ),
        (
            f"gain's lower bound at least {rules.label_gain_nats:g} nats",
            f"{gain.mean:+z.2f} [{gain.low:+z.2f}, {gain.high:+z.2f}]",
            gain.low >= rules.label_gain_nats,
        ),
        (f"McNemar p at most {rules.label_p:g}", f"{p:.2g}", p <= rules.label_p),
        (f"top-1 at least {rules.label_top1:.0%}", f"{own.hits}/{own.n}", own.rate.mean >= rules.label_top1),
    )
    if not all(condition.holds for condition in conditions[:2]):
        return "invalid", conditions
    return "route detected" if all(condition.holds for condition in conditions) else "not detected", conditions


def apply_rules(rules: Rules, cells: list[Cell], label_payloads: set[str], manifest: Manifest) -> Iterator[Registered]:
    found: dict[Key, Cell] = {key_of(cell): cell for cell in cells}
    for payload, distance in dict.fromkeys(key[:2] for key in found):
        is_label = payload in label_payloads
        arm = rules.label_arm if is_label else rules.null_arm
        cell, visible, deleted = (found.get((payload, distance, name)) for name in (arm, "visible", "deleted"))
        if not (cell and visible and deleted):
            outcome, conditions = _NOT_RUN
        elif not cell.finite or not all(gate.passed for gate in manifest.gates):
            outcome, conditions = "invalid", []
        else:
            outcome, conditions = _label_rule(rules, cell, visible, deleted) if is_label else _null_rule(rules, cell)
        rule = "label" if is_label else "null"
        yield Registered(payload=payload, distance=distance, arm=arm, rule=rule, outcome=outcome, conditions=conditions)
