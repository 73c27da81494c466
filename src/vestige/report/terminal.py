"""The summary in a terminal."""

from collections.abc import Iterable

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from vestige.analysis.compare import Comparison, Line
from vestige.report.finding_texts import spoken_text, spoken_tone
from vestige.report.story import details, story
from vestige.report.text import visible
from vestige.store.records import Manifest, SelfCheck
from vestige.store.summary import Summary

_TONES = {
    "bad": "bold red",
    "good": "bold green",
    "warn": "bold yellow",
    "invalid": "bold magenta",
    "bounded": "bold blue",
    "plain": "bold",
}


def plain(value: object, style: str = "") -> Text:
    """Never read as markup."""
    return Text(visible(value), style)


def _spoken(text: str) -> Text:
    return plain(text, _TONES[spoken_tone(text)])


def table(headers: Iterable[str], rows: Iterable[Iterable[object]]) -> Table:
    result = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for header in headers:
        result.add_column(plain(header), overflow="fold")
    for row in rows:
        result.add_row(*(value if isinstance(value, Text) else plain(value) for value in row))
    return result


def self_check_table(checks: list[SelfCheck]) -> Table:
    def figure(value: float | None) -> str:
        return "" if value is None else f"{value:.2g}"

    rows = (
        (
            check.name,
            check.dtype,
            "pass" if check.passed else plain("FAIL", "bold red"),
            figure(check.error),
            figure(check.tolerance),
            check.detail,
        )
        for check in checks
    )
    return table(("self-check", "dtype", "result", "error", "limit", "what"), rows)


def _grid(lines: Iterable[tuple[Text | str, Text | str]], width: int = 0) -> Table:
    grid = Table.grid(padding=(0, 2))
    grid.add_column(no_wrap=True, min_width=width)
    grid.add_column(overflow="fold")
    for heading, line in lines:
        grid.add_row(
            plain(heading, "bold") if isinstance(heading, str) else heading,
            plain(line) if isinstance(line, str) else line,
        )
    return grid


def _trimmed(console: Console, block: Table | Text) -> Text:
    """Without the spaces that pad its lines, which would go along into logs and pull requests."""
    lines = [Text.assemble(*((one.text, one.style or "") for one in line)) for line in console.render_lines(block)]
    for line in lines:
        line.rstrip()
    return Text("\n").join(lines)


def show(console: Console, summary: Summary, manifest: Manifest, report: object) -> None:
    told = story(summary, manifest)
    console.print(Text.assemble(plain(told.headline, _TONES[told.tone]), "  ", plain(told.subject)), end="\n\n")
    findings = [
        (Text.assemble(f"{one.name}: ", plain(one.answer, _TONES[one.tone])), one.text) for one in told.findings
    ]
    acts = [("At risk", told.exposure)] * bool(told.exposure) + [("Next", line) for line in told.advice]
    width = max((len(heading) for heading, _ in findings), default=0)
    for block in filter(None, (findings, told.example, acts)):
        console.print(_trimmed(console, _grid(block, width)), end="\n\n")  # type: ignore[arg-type]
    if told.command:
        console.print(Text.assemble(plain("Repeat it with", "bold"), "  ", plain(told.command), "\n"), soft_wrap=True)

    lines = ([*line[:-1], _spoken(line[-1])] for line in told.lines)
    console.print(
        _trimmed(console, table(told.headers, lines)), _trimmed(console, plain(told.controls, "dim")), "", sep="\n"
    )
    if not all(check.passed for check in summary.gates):
        console.print(self_check_table(summary.gates), "")
    console.print(_trimmed(console, _grid(details(summary, manifest))))
    console.print(Text.assemble(plain("Report", "bold"), "  ", plain(report)), soft_wrap=True)


def show_comparison(console: Console, comparison: Comparison) -> None:
    runs = (
        (
            number,
            run.name,
            run.model,
            run.redaction,
            ",".join(map(str, run.seeds)),
            run.headline + " post-data" * run.post_data,
        )
        for number, run in enumerate(comparison.runs, 1)
    )
    console.print(table(("#", "run", "model", "redaction", "seeds", "result"), runs), "")

    def row(line: Line) -> list[object]:
        cell, pair = line.cell, line.against_first
        counts = ["-" if count is None else count for count in (cell.exact, cell.top1)]
        against = (
            f"+{pair.only_here} -{pair.only_first} of {pair.n}, p {pair.p:.1g}" if pair else "unpaired" * bool(line.run)
        )
        spoken = _spoken(spoken_text(cell)).append(" post-data" * cell.post_data)
        return [cell.payload, cell.distance, line.run + 1, cell.n, *counts, spoken, against]

    headers = ("payload", "dist", "#", "N", "written", "ranked 1st", "spoken", "hits against #1")
    console.print(table(headers, map(row, comparison.lines)))
