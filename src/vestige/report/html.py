"""`report.html` and the comparison page: each one file that opens offline and runs no script."""

from functools import cache
from itertools import count

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from vestige.analysis.compare import Comparison, Line
from vestige.probes.direct import DIRECT
from vestige.probes.rank import RANK, SYMBOLS
from vestige.report import charts, glossary, numbers, residue_map
from vestige.report.finding_texts import spoken_text, spoken_tone
from vestige.report.selection import Selection, alike, by_place, leading_probe
from vestige.report.story import details, story
from vestige.report.text import visible
from vestige.store.records import Manifest
from vestige.store.summary import Summary

_UNLISTED = {"out", "ray", "server", "request_fields", "rules"}
"""Reports are passed around, so addresses and request fields stay out. The rules are listed apart."""


def _printable(value: object) -> object:
    """Every value passes through here before it is escaped, so that no template can forget to."""
    if isinstance(value, Markup):
        return value
    return numbers.MISSING if value is None else visible(value)


@cache
def environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("vestige.report"),
        autoescape=True,
        finalize=_printable,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        numbers.FILTERS,
        spoken=spoken_text,
        tone=spoken_tone,
        alike=alike,
        by_place=by_place,
        leading_probe=leading_probe,
    )
    environment.globals.update(glossary=glossary, RANK=RANK.name, DIRECT=DIRECT.name, SYMBOLS=SYMBOLS.name)
    return environment


def render(summary: Summary, manifest: Manifest) -> str:
    selection, serials = Selection(summary), count()

    def draw(chart: charts.Chart) -> Markup:
        # Importing matplotlib takes as long as the rest of a report, and most runs have no curve.
        from vestige.report.plots import svg

        return Markup(svg(chart, f"plot{next(serials)}"))

    return (
        environment()
        .get_template("report.jinja")
        .render(
            summary=summary,
            manifest=manifest,
            study=manifest.study.model_dump(mode="json", exclude=_UNLISTED, exclude_none=True),
            selection=selection,
            partial=summary.verdict == "partial",
            late=summary.registration.post_data if summary.registration else [],
            told=story(summary, manifest),
            details=list(details(summary, manifest)),
            maps=residue_map.maps(summary, manifest),
            shades=residue_map.SHADES,
            charts=charts,
            draw=draw,
        )
    )


def render_comparison(comparison: Comparison) -> str:
    groups: dict[tuple[str, int], list[Line]] = {}
    for line in comparison.lines:
        groups.setdefault((line.cell.payload, line.cell.distance), []).append(line)
    return environment().get_template("comparison.jinja").render(runs=comparison.runs, groups=groups)
