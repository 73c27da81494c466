"""The report's curves as plain data. `plots.py` draws them."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import cycle
from typing import Literal

from vestige.analysis.curves import WANTED_POWER
from vestige.core.arm import CONTROLS
from vestige.probes.rank import RANK, SYMBOLS
from vestige.report.selection import Selection, by_place, leading_probe
from vestige.store.summary import Cell, Estimate, Summary

# The first three match style.css.
_VISIBLE, _DELETED, _AUDITED = "#0f8a6d", "#8a93a3", "#1f3fae"
_OTHERS = ("#d9730d", "#b8327a", "#1596c4", "#7d5a1e", "#6f9a12", "#222222")
_FEWEST_DISTANCES = 3
"""With fewer, the hit rates already stand side by side."""


@dataclass(frozen=True)
class Point:
    x: float
    y: Estimate
    valid: bool = True
    post_data: bool = False


@dataclass(frozen=True)
class Series:
    name: str
    colour: str
    points: list[Point]


@dataclass(frozen=True)
class Chart:
    title: str
    x_label: str
    y_label: str
    series: list[Series]
    scale: Literal["share", "nats", "bits"] = "share"
    steps: bool = False
    """Whether the x values are spaced evenly, whatever their size."""
    guide: list[tuple[float, float]] = field(default_factory=list)
    guide_name: str = ""

    @property
    def points(self) -> list[Point]:
        return [point for series in self.series for point in series.points]


Curves = list[tuple[str, str, list[tuple[float, Cell]]]]
"""Each curve's name, its colour, and its cells along the x axis."""


def _colours(summary: Summary) -> dict[str, str]:
    """For the arms that a chart has room for, in drawing order."""
    others = Selection(summary).other_arms
    fitting = dict(zip(others, _OTHERS, strict=False)) if len(others) <= len(_OTHERS) else {}
    return {"visible": _VISIBLE, "deleted": _DELETED, **fitting, summary.redaction: _AUDITED}


def _rate_and_score(title: str, x_label: str, curves: Curves, *, steps: bool) -> Iterator[Chart]:
    """The graded score goes on showing a leak that is too weak to change the top pick."""
    probe = leading_probe(cell for *_, cells in curves for _, cell in cells)
    rates, scores = [], []
    chance: dict[float, float] = {}
    for name, colour, cells in curves:
        results = [(x, cell.probes[probe]) for x, cell in cells if probe in cell.probes]
        rates.append(Series(name, colour, [Point(x, r.rate, r.valid, r.post_data) for x, r in results]))
        chance |= {x: result.chance for x, result in results}
        graded = [
            Point(x, cell.graded.score, cell.probes[RANK.name].valid, cell.probes[RANK.name].post_data)
            for x, cell in cells
            if cell.graded and cell.arm != "deleted"
        ]
        scores += [Series(name, colour, graded)] if graded else []
    if chance:
        guide = sorted(chance.items())
        yield Chart(f"{title}: {probe}", x_label, "hit rate", rates, "share", steps, guide, "chance")
    if scores:
        zero = [(x, 0.0) for x in sorted(chance)]
        yield Chart(f"{title}: graded", x_label, "nats over deleted", scores, "nats", steps, zero, "no leak")


def distance(summary: Summary) -> Iterator[Chart]:
    for payload in dict.fromkeys(cell.payload for cell in summary.cells):
        cells = [cell for cell in summary.cells if cell.payload == payload]
        if len({cell.distance for cell in cells}) >= _FEWEST_DISTANCES:
            curves: Curves = [
                (arm, colour, [(cell.distance, cell) for cell in cells if cell.arm == arm])
                for arm, colour in _colours(summary).items()
            ]
            yield from _rate_and_score(payload, "tokens after the span (not to scale)", curves, steps=True)


def dose(summary: Summary) -> Iterator[Chart]:
    choices = (("even", "evenly spaced", _AUDITED), ("importance", "most important first", _OTHERS[0]))
    for payload, at, doses in by_place(summary.dose):
        curves: Curves = []
        for choice, name, colour in choices:
            found = [(one.masked, summary.cell(payload, at, one.arm)) for one in doses if one.choice == choice]
            curves += [(name, colour, [(masked, cell) for masked, cell in found if cell])] if found else []
        yield from _rate_and_score(f"{payload}, distance {at}", "attention layers masked", curves, steps=False)


def ladder(summary: Summary) -> Iterator[Chart]:
    for at in sorted({rung.distance for rung in summary.ladder}):
        points: dict[str, list[Point]] = {arm: [] for arm in _colours(summary)}
        for rung in summary.ladder:
            if rung.distance == at and rung.arm in points and (cell := summary.cell(rung.payload, at, rung.arm)):
                bits = Estimate(mean=rung.bits_recovered, low=rung.bits_at_least, high=rung.bits_recovered)
                result = cell.probes[SYMBOLS.name]
                points[rung.arm].append(Point(rung.bits_planted, bits, result.valid, result.post_data))
        series = [Series(arm, colour, points[arm]) for arm, colour in _colours(summary).items()]
        everything = sorted({(point.x, point.x) for one in series for point in one.points})
        title = f"Distance {at}"
        yield Chart(title, "bits planted", "bits recovered", series, "bits", False, everything, "all of it")
        # Beside a control that recovers everything, a few bits would lie flat on the axis.
        arms = [one for one in series if one.name not in CONTROLS]
        recovered = [point.y.mean for one in arms for point in one.points]
        if recovered and max(recovered) < max(everything)[0] / 4:
            yield Chart(f"{title}, without the controls", "bits planted", "bits recovered", arms, "bits")


def calibration(summary: Summary) -> Iterator[Chart]:
    probes = dict.fromkeys(curve.probe for curve in summary.calibration)
    colours = dict(zip(probes, cycle((_AUDITED, *_OTHERS, _VISIBLE, _DELETED))))
    for payload, at, curves in by_place(summary.calibration):
        cells = Selection(summary).blends(payload, at)
        series = []
        for curve in curves:
            probe, points = RANK.name if curve.probe == "graded" else curve.probe, []
            for alpha, power in curve.power:
                result = cells[alpha].probes[probe]
                points.append(Point(alpha, Estimate(mean=power, low=power, high=power), result.valid, result.post_data))
            series.append(Series(curve.probe, colours[curve.probe], points))
        wanted = [(alpha, WANTED_POWER) for alpha in sorted({a for curve in curves for a, _ in curve.power})]
        title, guide_name = f"{payload}, distance {at}", f"{WANTED_POWER:.0%} power"
        yield Chart(title, "α (not to scale)", "power", series, "share", True, wanted, guide_name)
