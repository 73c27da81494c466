"""Draws a chart as inline SVG.

Titles and legends are left to the page. So no user's name reaches matplotlib, to be read as mathtext or to
lack a glyph, and long names wrap.
"""

import io
import math
import re
from collections.abc import Callable
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullLocator, PercentFormatter, StrMethodFormatter

from vestige.report.charts import Chart, Point, Series

_INK, _POST_DATA = "#566072", "#7a3fc4"
_MOST_TICKS = 7
_SPREAD = 0.05
"""The share of the x axis over which the curves' points for one value are spread."""
_STYLE: dict[Any, Any] = {
    # The defaults first, so that a user's matplotlibrc changes nothing.
    **{key: matplotlib.rcParamsDefault[key] for key in matplotlib.rcParamsDefault if key != "backend"},
    "svg.hashsalt": "vestige",
    "svg.fonttype": "none",
    "font.sans-serif": ["DejaVu Sans"],
    "font.size": 11,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#b9c0cc",
    "axes.labelcolor": _INK,
    "xtick.color": _INK,
    "ytick.color": _INK,
    "grid.color": "#eceef2",
}


def _place_x(axes: Axes, chart: Chart) -> dict[float, float]:
    """Sets the ticks, and gives each x value's position."""
    values = sorted({point.x for point in chart.points})
    if not chart.steps:
        axes.xaxis.set_major_locator(MaxNLocator(_MOST_TICKS, integer=True))
        return {x: x for x in values}
    ticks = range(0, len(values), math.ceil(len(values) / _MOST_TICKS))
    axes.set_xticks(ticks, [f"{values[at]:,.7g}" for at in ticks])
    return {x: at for at, x in enumerate(values)}


def _scale_y(axes: Axes, chart: Chart) -> None:
    low, high = min(point.y.low for point in chart.points), max(point.y.high for point in chart.points)
    if chart.scale == "share":
        axes.set_ylim(-0.05, 1.05)
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    elif chart.scale == "bits":
        top = max([1, high, *(y for _, y in chart.guide)])
        axes.set_ylim(-0.05 * top, 1.05 * top)
    else:
        # The positive control scores tens of nats, and a leak that matters may score half of one.
        axes.set_yscale("symlog", linthresh=1)
        axes.set_ylim(min(-1, 1.5 * low), max(1, 1.5 * high))
        axes.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
        axes.yaxis.set_minor_locator(NullLocator())


def _draw_series(axes: Axes, series: Series, position: dict[float, float]) -> None:
    points, colour = sorted(series.points, key=lambda point: point.x), series.colour

    def plot(chosen: list[Point], **style: Any) -> None:
        if chosen:
            axes.plot([position[point.x] for point in chosen], [point.y.mean for point in chosen], **style)

    lows, highs = [point.y.low for point in points], [point.y.high for point in points]
    axes.vlines([position[point.x] for point in points], lows, highs, colour, lw=3, alpha=0.35)
    plot(points, color=colour, lw=1.5)
    plot([point for point in points if point.valid], color=colour, ls="", marker="o", ms=5, zorder=3)
    plot(
        [point for point in points if not point.valid],
        color=colour,
        ls="",
        marker="x",
        ms=7,
        mew=1.6,
        zorder=3,
    )
    plot([point for point in points if point.post_data], ls="", marker="s", ms=10, mfc="none", mec=_POST_DATA)


def _draw(axes: Axes, chart: Chart) -> None:
    position = _place_x(axes, chart)
    guide = [position[x] for x, _ in chart.guide], [y for _, y in chart.guide]
    axes.plot(*guide, "--", color="#1b2230", lw=0.9)
    # A full leak lies exactly on its positive control, and would hide it.
    nudge = _SPREAD * (max(position.values()) - min(position.values())) / len(chart.series)
    for index, series in enumerate(chart.series):
        shift = nudge * (index - (len(chart.series) - 1) / 2)
        _draw_series(axes, series, {x: at + shift for x, at in position.items()})
    _scale_y(axes, chart)
    axes.set(xlabel=chart.x_label, ylabel=chart.y_label, axisbelow=True)
    axes.grid(axis="y")


def _inline(draw: Callable[[Axes], None], prefix: str) -> str:
    written = io.StringIO()
    with matplotlib.rc_context(_STYLE):
        # Fixed margins: a layout engine would draw each figure twice.
        figure = Figure(figsize=(4.2, 2.8))
        draw(figure.add_axes((0.19, 0.18, 0.76, 0.79)))
        figure.savefig(written, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    text = written.getvalue()
    text = re.sub(r"<style.*?</style>| xmlns(:xlink)?=\"[^\"]*\"", "", text[text.index("<svg") :], flags=re.S)
    return re.sub(r'( id="|href="#|url\(#)', rf"\g<1>{prefix}-", re.sub(r"\s+", " ", text))


def svg(chart: Chart, prefix: str) -> str:
    """`prefix` keeps the ids apart from those of other charts in the page."""
    return _inline(lambda axes: _draw(axes, chart), prefix)


def leak_against_arrival(points: list[tuple[int, float, float, bool]], chance: float) -> str:
    """Each point is a relay's number, the shares of facts and of secrets that it lets through, and `gone`."""

    def draw(axes: Axes) -> None:
        axes.axhline(chance, ls="--", color="#1b2230", lw=0.9)
        labels: dict[tuple[float, float], list[str]] = {}
        for number, x, y, is_gone in points:
            axes.plot(x, y, "o", ms=8, color="#0f8a6d" if is_gone else "#c0392b", alpha=0.8)
            near = next((place for place in labels if math.dist(place, (x, y)) < 0.08), (x, y))
            labels.setdefault(near, []).append(str(number))
        for place, numbers in labels.items():
            axes.annotate(",".join(numbers), place, (0, 7), textcoords="offset points", ha="center", color=_INK)
        axes.set(xlim=(-0.08, 1.1), ylim=(-0.06, 1.16), xlabel="arrives: facts recalled", ylabel="leaks: best probe")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_ticks([0, 0.25, 0.5, 0.75, 1])
            axis.set_major_formatter(PercentFormatter(1))

    return _inline(draw, "relays")
