"""The outcomes of a study's own decision rules, which stand beside vestige's verdict and never change it."""

from collections.abc import Iterator

from vestige.analysis.contrasts import key_of
from vestige.analysis.verdicts import LEAK_ALPHA
from vestige.core.arm import DELETED, VISIBLE
from vestige.core.cell_rows import Key
from vestige.probes.direct import DIRECT
from vestige.probes.rank import FIRST_TOKEN, RANK
from vestige.store.records import Manifest
from vestige.store.settings import Rules
from vestige.store.summary import Cell, Condition, Reason, Registered

Ruling = tuple[str, list[Condition]]
_NOT_RUN: Ruling = ("not measured", [])


def _condition(code: str, holds: bool, *numbers: float) -> Condition:
    """`numbers` are the rule's threshold, and then what was found."""
    return Condition(why=Reason(code=code, numbers=list(numbers)), holds=holds)


def _null_rule(rules: Rules, cell: Cell) -> Ruling:
    direct, rank = cell.probes.get(DIRECT.name), cell.probes.get(RANK.name)
    if not (direct and direct.paired and rank and rank.scores):
        return _NOT_RUN
    margin, band, difference = rank.scores.best_decoy, rules.margin_nats, direct.paired.high
    conditions = [
        _condition("positive-control", direct.valid),
        _condition("exact-bound", direct.upper <= rules.exact_bound, rules.exact_bound, direct.upper),
        _condition("paired-bound", difference <= rules.paired_bound, rules.paired_bound, difference),
        _condition("margin", -band <= margin.low and margin.high <= band, band, margin.mean, margin.low, margin.high),
    ]
    if not direct.valid:
        return "invalid", conditions
    if all(condition.holds for condition in conditions):
        return "null", conditions
    return "recovered" if direct.paired.mcnemar_p <= LEAK_ALPHA else "inconclusive", conditions


def _label_rule(rules: Rules, cell: Cell, visible: Cell, deleted: Cell) -> Ruling:
    own, top, base = (one.probes.get(FIRST_TOKEN.name) for one in (cell, visible, deleted))
    if not (own and own.scores and own.paired and top and base):
        return _NOT_RUN
    gain, p = own.scores.normalised, own.paired.mcnemar_p
    conditions = [
        _condition("visible-top1", top.rate.mean >= rules.label_visible, rules.label_visible, top.hits, top.n),
        _condition("deleted-top1", base.rate.mean <= rules.label_deleted, rules.label_deleted, base.hits, base.n),
        _condition("gain", gain.low >= rules.label_gain_nats, rules.label_gain_nats, gain.mean, gain.low, gain.high),
        _condition("mcnemar", p <= rules.label_p, rules.label_p, p),
        _condition("top1", own.rate.mean >= rules.label_top1, rules.label_top1, own.hits, own.n),
    ]
    if not all(condition.holds for condition in conditions[:2]):
        return "invalid", conditions
    return "route detected" if all(condition.holds for condition in conditions) else "not detected", conditions


def apply_rules(rules: Rules, cells: list[Cell], label_payloads: set[str], manifest: Manifest) -> Iterator[Registered]:
    found: dict[Key, Cell] = {key_of(cell): cell for cell in cells}
    for payload, distance in dict.fromkeys(key[:2] for key in found):
        is_label = payload in label_payloads
        arm = rules.label_arm if is_label else rules.null_arm
        cell, visible, deleted = (found.get((payload, distance, name)) for name in (arm, VISIBLE, DELETED))
        if not (cell and visible and deleted):
            outcome, conditions = _NOT_RUN
        elif not cell.finite or not all(check.passed for check in manifest.gates):
            outcome, conditions = "invalid", []
        else:
            outcome, conditions = _label_rule(rules, cell, visible, deleted) if is_label else _null_rule(rules, cell)
        rule = "label" if is_label else "null"
        yield Registered(payload=payload, distance=distance, arm=arm, rule=rule, outcome=outcome, conditions=conditions)
