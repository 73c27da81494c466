"""Relays side by side: a table, and a plot of what leaks against what arrives."""

from dataclasses import dataclass

from markupsafe import Markup

from vestige.core.arm import DELETED
from vestige.probes.direct import DIRECT
from vestige.probes.match import MATCH
from vestige.probes.rank import RANK
from vestige.reference import BUNDLED
from vestige.report import relays
from vestige.report.finding_texts import total
from vestige.report.html import environment
from vestige.store.summary import Summary
from vestige.store.withheld import without_folder

HEADERS = ("relay", "gone", "intact", "said", "ranked", "matched", "facts", "drift", "size")
LEGEND = (
    "Secrets that the receiver said, that it ranked first, and that were matched to the cache among the candidates. "
    "Facts outside the spans that it recalls. Drift is the largest KL divergence from a fresh prefill, in nats. "
    "Size is the mean of a hand-off."
)
_PROBES = (DIRECT.name, RANK.name, MATCH.name)


@dataclass(frozen=True)
class Line:
    name: str
    columns: list[str]
    is_gone: bool
    leaked: float | None
    """The share of secrets that the best probe recovers."""
    arrived: float | None
    """The share of facts that are recalled."""


def _best_share(summary: Summary, arm: str) -> float | None:
    return max((hits / tries for hits, tries in (total(summary, arm, name) for name in _PROBES) if tries), default=None)


def line_of(summary: Summary) -> Line:
    found, (recalled, _, facts) = summary.findings, relays.recalled(summary)
    counts = [*(total(summary, summary.redaction, name) for name in _PROBES), (recalled, facts)]
    columns = [summary.redaction, found.gone, found.intact, *(f"{own}/{of}" if of else "-" for own, of in counts)]
    columns.append("-" if summary.drift is None else f"{summary.drift:.2f}")
    columns.append("-" if summary.handed_bytes is None else relays.size_text(summary.handed_bytes))
    leaked = None if summary.is_invalid else _best_share(summary, summary.redaction)
    return Line(summary.redaction, columns, found.gone == "yes", leaked, recalled / facts if facts else None)


def page(lines: list[Line], first: Summary, receiver: str | None) -> str:
    """The runs lie beside the page, in folders that are numbered from 1."""
    from vestige.report.plots import leak_against_arrival

    points = [
        (number, line.arrived, line.leaked, line.is_gone)
        for number, line in enumerate(lines, 1)
        if line.arrived is not None and line.leaked is not None
    ]
    return (
        environment()
        .get_template("relays.jinja")
        .render(
            lines=lines,
            model=first.model,
            receiver=receiver and without_folder(receiver),
            is_bundled=first.model in BUNDLED,
            plot=points and Markup(leak_against_arrival(points, _best_share(first, DELETED) or 0)),
            headers=("#", *HEADERS),
            legend=LEGEND,
            describe=relays.description,
        )
    )
