"""Results along an axis: layers masked, bits planted, and the strength of a planted route."""

import math
from collections import defaultdict
from collections.abc import Iterator

from scipy import special

from vestige.analysis.contrasts import key_of, place
from vestige.analysis.verdicts import LEAK_ALPHA, deciding_tests
from vestige.core.arm import VISIBLE, is_calibration
from vestige.core.cell_rows import Table
from vestige.probes.rank import SYMBOLS
from vestige.stats import exact
from vestige.store.records import Manifest
from vestige.store.summary import Calibration, Cell, Dose, Graded, Rung

WANTED_POWER = 0.8


def doses(cells: list[Cell], manifest: Manifest) -> Iterator[Dose]:
    """`visible` and `mask` are the two ends of each curve."""
    ends = {VISIBLE: 0, "mask": len(manifest.attention_layers)}
    for family, choice in (("mask:", "even"), ("mask-top:", "importance")):
        counts = {arm: int(count) for arm in manifest.arms if (count := arm.removeprefix(family)).isdigit()}
        for cell in cells:
            if counts and (masked := (ends | counts).get(cell.arm)) is not None:
                yield Dose(**place(cell), choice=choice, masked=masked)


def ladder(cells: list[Cell], table: Table) -> Iterator[Rung]:
    """Fano's inequality for each symbol. They are independent, so their information adds up."""
    for cell in cells:
        if result := cell.probes.get(SYMBOLS.name):
            candidates = len(next(iter(table[key_of(cell)][SYMBOLS.name].values())).candidates or [])
            symbols, accuracy = result.trials / result.n, result.rate.mean
            yield Rung(
                **place(cell),
                bits_planted=symbols * math.log2(candidates),
                accuracy=accuracy,
                bits_recovered=symbols * exact.fano_bits(accuracy, candidates),
                bits_at_least=symbols * exact.fano_bits(exact.lower_bound(accuracy * result.n, result.n), candidates),
            )


def _graded_power(graded: Graded, alpha: float) -> float:
    lead = abs(graded.score.mean) * math.sqrt(graded.n) + special.ndtri(alpha / 2) * graded.redraw_sd
    return float(special.ndtr(lead / graded.sd)) if graded.sd else float(lead > 0)


def calibration(cells: list[Cell], manifest: Manifest) -> Iterator[Calibration]:
    """Power to reject at this run's N and its strictest Holm threshold, were the observed effect the true one."""
    level = LEAK_ALPHA / max(1, sum(len(deciding_tests(cell)) for cell in cells if cell.arm == manifest.redaction))
    curves: dict[tuple[str, int, str], list[tuple[float, float]]] = defaultdict(list)
    for cell in filter(lambda cell: is_calibration(cell.arm), cells):
        powers = {name: exact.power(r.trials, r.chance, r.rate.mean, level) for name, r in cell.probes.items()}
        if cell.graded:
            powers["graded"] = _graded_power(cell.graded, level)
        for name, power in powers.items():
            curves[cell.payload, cell.distance, name].append((float(cell.arm.partition(":")[2]), power))
    for (payload, distance, probe), points in curves.items():
        weak = max((alpha for alpha, power in points if power < WANTED_POWER), default=-1.0)
        smallest = min((alpha for alpha, _ in points if alpha > weak), default=None)
        yield Calibration(
            payload=payload, distance=distance, probe=probe, power=sorted(points), smallest_alpha=smallest
        )
