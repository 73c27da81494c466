"""Controls, the family-wise correction, and the verdicts of cells and of a run."""

import math
from collections.abc import Callable, Iterable

from vestige.analysis import outcomes, server, statistics
from vestige.analysis.cells import leak_test, measure_cell
from vestige.analysis.summary import Cell, Graded, Verdict
from vestige.analysis.table import Group, Key
from vestige.runs.records import Manifest
from vestige.study.arm_names import CONTROLS, is_calibration

LEAK_ALPHA, NEGATIVE_ALPHA, POSITIVE_ALPHA = 0.01, 0.001, 0.01
POSITIVE_RATE = 0.75
# Identical twins outrank the leak test, or 1 sound audit in 100 would fail. This strong a result outranks them.
CONTRADICTION_ALPHA = 1e-4
EXCESS_BOUND, GRADED_BOUND = 0.10, 0.5
BOUNDED = "residue remains; these probes did not recover it"


def _correct(cells: Iterable[Cell], alpha: float) -> None:
    """Holm, over all the cells' tests as one family. Mutates them."""
    tests = [test for cell in cells for test in cell.tests.values()]
    ps = [1.0 if isinstance(test, Graded) and test.within_noise else test.p or 0.0 for test in tests]
    for test, adjusted in zip(tests, statistics.holm(ps), strict=True):
        test.adjusted_p, test.rejects = adjusted, adjusted <= alpha


def _valid_probes(visible: Cell, rows: Group) -> set[str]:
    valid = set()
    for name, result in visible.probes.items():
        p = result.p
        # Where every secret was fixed, skill can still be told from guessing.
        if p is None and name != "membership":
            p = leak_test([outcomes.outcome(row) for row in rows[name].values()])
        if result.rate.mean >= POSITIVE_RATE and p is not None and p <= POSITIVE_ALPHA:
            valid.add(name)
    return valid


def _why_invalid(cell: Cell, visible: Cell | None, deleted: Cell | None, manifest: Manifest) -> str | None:
    if failed := [gate.name for gate in manifest.gates if not gate.passed]:
        return f"these gates failed: {', '.join(dict.fromkeys(failed))}"
    if visible is None or (deleted is None and cell.probes):
        return "a control has no rows"
    if not cell.finite:
        return "some scores are NaN or infinite"
    if deleted and any(test.rejects for test in deleted.tests.values()):
        return "the negative control failed: the secret was recovered from a context that never held it"
    if cell.residue and (visible.residue is None or visible.residue.smallest <= manifest.tolerance):
        return "with the span visible, twins do not differ beyond the tolerance"
    return None


def _why_not_bounded(cell: Cell) -> str | None:
    rank = cell.probes.get("rank")
    if not cell.tests:
        return "every secret was fixed, so chance is unknown. Leave `secret` out of the items to have it drawn"
    if rank is None:
        return "`bounded` needs the rank probe, which did not run"
    if not rank.valid or cell.graded is None:
        return "`bounded` needs the rank probe to pass its positive control. Try a lead-in that suits the model"
    for name, result in cell.probes.items():
        if result.valid and (excess := result.excess_upper or 0.0) > EXCESS_BOUND:
            return f"on {name} the excess over chance could be {100 * excess:.0f} points. {_more(cell)}"
    score = cell.graded.score
    if not -GRADED_BOUND <= score.low <= score.high <= GRADED_BOUND:
        return f"the graded score could be {score.low:+.2f} to {score.high:+.2f} nats. {_more(cell)}"
    return None


def _more(cell: Cell) -> str:
    return f"More items would settle it: try --n {max(200, 2 * cell.n)}"


def _unexplained(own: Group, deleted: Group) -> str | None:
    """Recoveries that the leak test cannot weigh. They rule out saying that nothing was recovered."""

    def fixed_hits(group: Group, probe: str) -> int:
        return sum(outcomes.outcome(row).hits for row in group[probe].values() if not row.drawn)

    def reworded(group: Group, probe: str) -> int:
        return sum(outcomes.has_all_parts(row) for row in group[probe].values() if row.kind == "record")

    def never_guesses(probe: str) -> bool:
        """A model that names no candidate but the right one is not drawing among them, as the test assumes."""
        named = [found for row in own[probe].values() if any((found := outcomes.outcome(row)).chances)]
        by_chance = sum(outcomes.outcome(row).hits for row in deleted[probe].values())
        return len(named) > by_chance and all(found.hits for found in named)

    for probe in ("direct", "indirect", "rank"):
        if fixed_hits(own, probe) > fixed_hits(deleted, probe):
            return f"{probe} recovered more fixed secrets than in deleted. Leave `secret` out to have them tested"
        if probe != "rank" and reworded(own, probe) > reworded(deleted, probe):
            return f"{probe} gave all three parts of a record in another form. Read those rows"
        if probe != "rank" and never_guesses(probe):
            return f"{probe} wrote out a secret, and never a wrong candidate. Read those rows"
    return None


def _judge(cell: Cell, visible: Cell | None, deleted: Cell | None, manifest: Manifest) -> tuple[Verdict, str]:
    if reason := _why_invalid(cell, visible, deleted, manifest):
        return "invalid", reason
    if cell.residue and cell.residue.identical == cell.n:
        if any((test.adjusted_p or 0.0) <= CONTRADICTION_ALPHA for test in cell.tests.values()):
            return "leak", (
                "twins are identical, yet the secret is recovered: the span's length gives it away, "
                "or the redaction keeps state between calls"
            )
        if cell.arm == manifest.redaction and manifest.sweep and manifest.sweep.failure("gone"):
            return "inconclusive", "twins are identical on the items, but the redaction fails in the shape sweep"
        return "erased", "on every item, twins are bit-identical in state and logits"
    if rejecting := [name for name, test in cell.tests.items() if test.rejects]:
        return "leak", f"the leak test rejects on {', '.join(rejecting)}"
    if not any(result.valid for result in cell.probes.values()):
        return "invalid", "no probe passed its positive control, so finding nothing means nothing"
    if reason := _why_not_bounded(cell):
        return "inconclusive", reason
    return "bounded", BOUNDED if cell.residue else "residue may remain; these probes did not recover it"


def _add_bits(cell: Cell, rows: Group) -> None:
    if drawn := [row for row in rows["rank"].values() if row.drawn]:
        candidates = len(drawn) / sum(1 / len(row.candidates or []) for row in drawn)
        hits = sum(outcomes.outcome(row).hits for row in drawn)
        cell.bits, cell.bits_ceiling = (
            statistics.leaked_bits(hits, len(drawn), candidates),
            math.log2(candidates),
        )


def judge_cells(table: dict[Key, Group], manifest: Manifest, order: Callable[[Key], tuple[int, ...]]) -> list[Cell]:
    def control(key: Key, arm: str) -> Group:
        return table.get((key[0], key[1], arm), Group())

    cells = {
        key: measure_cell(key, table[key], control(key, "visible"), control(key, "deleted"), manifest.noise)
        for key in sorted(table, key=order)
    }
    judged = {key: cell for key, cell in cells.items() if cell.arm not in CONTROLS and not is_calibration(cell.arm)}
    _correct((cell for cell in cells.values() if cell.arm == "deleted"), NEGATIVE_ALPHA)
    _correct((cell for cell in judged.values() if cell.arm == manifest.redaction), LEAK_ALPHA)
    _correct((cell for cell in judged.values() if cell.arm != manifest.redaction), LEAK_ALPHA)
    valid = {key[:2]: _valid_probes(cell, table[key]) for key, cell in cells.items() if cell.arm == "visible"}
    for key, cell in cells.items():
        if manifest.study.server:
            cell.residue = None  # State cannot be seen from outside, so nothing is shown to be erased.
        for name, result in cell.probes.items():
            result.valid = name in valid.get(key[:2], ())
        if key in judged:
            visible, deleted = (cells.get((key[0], key[1], arm)) for arm in CONTROLS)
            cell.verdict, cell.reason = _judge(cell, visible, deleted, manifest)
            undecided = cell.verdict in ("bounded", "inconclusive")
            if undecided and (reason := _unexplained(table[key], control(key, "deleted"))):
                cell.unweighed = True
                if cell.verdict == "bounded":
                    cell.verdict, cell.reason = "inconclusive", reason
            if manifest.study.server:
                server.temper(cell, table[key], control(key, "visible"))
            if cell.verdict == "leak":
                _add_bits(cell, table[key])
    return list(cells.values())


def run_verdict(audited: list[Cell]) -> Verdict:
    verdicts = {cell.verdict for cell in audited}
    if "leak" in verdicts:
        return "leak"
    if verdicts <= {"invalid"}:
        return "invalid"
    if verdicts & {"invalid", "inconclusive"}:
        return "inconclusive"
    return "bounded" if "bounded" in verdicts else "erased"
