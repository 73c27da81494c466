"""The summary in a terminal: the verdict, the evidence, where the residue sits, and what to do next."""

import math
from collections.abc import Iterable

from rich import box
from rich.console import Console, Group
from rich.table import Table
from rich.text import Text

from vestige.analysis.compare import Comparison, Line
from vestige.core.arm import CONTROLS
from vestige.probes.direct import DIRECT
from vestige.probes.rank import RANK
from vestige.report import causes
from vestige.report.text import visible
from vestige.report.wording import residue_places
from vestige.store.records import Gate, Manifest
from vestige.store.summary import Cell, Summary

_STYLES = {"leak": "bold red", "erased": "bold green", "invalid": "bold magenta", "bounded": "bold blue"}


def plain(value: object, style: str = "") -> Text:
    """Never read as markup."""
    return Text(visible(value), style)


def verdict_text(verdict: str | None) -> Text:
    return plain(verdict or "", _STYLES.get((verdict or "").lower(), "bold yellow"))


def table(headers: Iterable[str], rows: Iterable[Iterable[object]]) -> Table:
    result = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for header in headers:
        result.add_column(plain(header), overflow="fold")
    for row in rows:
        result.add_row(*(value if isinstance(value, Text) else plain(value) for value in row))
    return result


def gate_table(gates: list[Gate]) -> Table:
    def figure(value: float | None) -> str:
        return "" if value is None else f"{value:.2g}"

    rows = (
        (
            gate.name,
            gate.dtype,
            "pass" if gate.passed else plain("FAIL", "bold red"),
            figure(gate.error),
            figure(gate.tolerance),
            gate.detail,
        )
        for gate in gates
    )
    return table(("gate", "dtype", "result", "error", "limit", "what"), rows)


def _hits(cells: list[Cell | None], probe: str) -> str:
    """The first cell's hits, and the others' in brackets."""
    own, *controls = (str(cell.probes[probe].hits) if cell and probe in cell.probes else "-" for cell in cells)
    return f"{own} ({'/'.join(controls)})" if controls and own != "-" else own


def _down(lower_bound: float) -> float:
    return math.floor(10 * lower_bound) / 10


def _evidence(summary: Summary) -> Group:
    """With one arm the controls stand beside it in brackets. With more they get rows, which keeps lines short."""
    several = len({cell.arm for cell in summary.cells} - {*CONTROLS}) > 1

    def row(cell: Cell) -> list[object]:
        verdict = verdict_text(cell.verdict)
        if cell.bits:
            verdict.append(f" ≥{_down(cell.bits)}/{cell.bits_ceiling:.3g} bits", "not bold")
        elif cell.verdict == "leak":
            verdict.append(f" by {next(name for name, test in cell.tests.items() if test.rejects)}", "not bold")
        verdict.append(" damaging" if cell.verdict and cell.retention.status == "damaged" else "")
        verdict.append(" post-data" if cell.post_data else "", "italic")
        graded = f"{cell.graded.score.mean:+z.2f}" if cell.graded and cell.arm != "deleted" else "-"
        controls = [] if several else [summary.cell(cell.payload, cell.distance, arm) for arm in CONTROLS]
        hits = [_hits([cell, *controls], probe) for probe in (DIRECT.name, RANK.name)]
        return [cell.payload, cell.distance, *([cell.arm] if several else []), cell.n, *hits, graded, verdict]

    headers = ["payload", "dist", *(["arm"] if several else []), "N", "written", "top-1", "nats", "verdict"]
    result = table(headers, (row(cell) for cell in summary.cells if several or cell.arm not in CONTROLS))
    brackets = "" if several else "In brackets: span visible / never there. "
    return Group(result, plain(f"{brackets}nats: gain over never there.", "dim"))


def _findings(summary: Summary) -> Iterable[tuple[str, str]]:
    if summary.verdict != "partial":
        yield "Findings", "; ".join(f"{name}: {answer}" for name, answer in summary.findings) + "."
    yield from causes.lines(summary)
    if server := summary.server:
        yield "Depends on span", f"{server.depends.answer}: {server.depends.detail}."
        yield "Recovered", f"{server.recovered.answer}: {server.recovered.detail}."
        yield "Still cached", f"{server.cached.answer}: {server.cached.detail}."
        for use in server.reuse:
            reused = "an unknown number" if use.reused_tokens is None else f"{use.reused_tokens:.0f}"
            taken = f"path exercised in {use.exercised} of {use.probes} probes"
            yield (
                "Reused",
                f"{use.payload} at {use.distance}: {reused} of {use.prompt_tokens:.0f} tokens; {taken}.",
            )
    if places := residue_places(cell for cell in summary.cells if cell.arm == summary.redaction):
        yield "Residue", "; ".join(places) + "."
    if summary.gates and all(gate.passed for gate in summary.gates):
        yield "Gates", "all passed."
    if status := summary.registration:
        changes = "matches" if status.matches else f"post-data: {'; '.join(status.changes)}"
        yield "Registered", f"{status.time}, {changes}."
    for one in summary.registered:
        late = " (post-data)" if one.post_data else ""
        yield "Settings rule", f"{one.payload} at distance {one.distance}, {one.arm}: {one.outcome}{late}."
    for rung in (rung for rung in summary.ladder if rung.arm == summary.redaction):
        found = f"{rung.bits_recovered:.1f} of {rung.bits_planted:g} recovered, at least {_down(rung.bits_at_least)}"
        yield "Bits", f"{found}, at distance {rung.distance}."
    for curve in summary.calibration:
        reach = "not reached" if curve.smallest_alpha is None else f"from alpha {curve.smallest_alpha:g}"
        yield "80% power", f"{curve.probe} on {curve.payload} at distance {curve.distance}: {reach}."
    yield from (("Skipped", f"{reason}.") for reason in summary.skipped.values())
    yield from (("Next", line) for line in summary.advice)
    yield from (("Note", line) for line in summary.notes)


def show(console: Console, summary: Summary, manifest: Manifest, report: object) -> None:
    console.print(Text.assemble(verdict_text(summary.verdict.upper()), "  ", plain(summary.sentence)))
    console.print("", _evidence(summary), "", sep="\n")
    if not all(gate.passed for gate in summary.gates):
        console.print(gate_table(summary.gates), "")
    lines = Table.grid(padding=(0, 2))
    lines.add_column(no_wrap=True)
    lines.add_column(overflow="fold")
    for heading, line in _findings(summary):
        lines.add_row(plain(heading, "bold"), plain(line))
    console.print(lines)
    if command := causes.repeat_command(summary, manifest):
        console.print(Text.assemble(plain("Repeat", "bold"), "  ", plain(command)), soft_wrap=True)
    console.print(Text.assemble(plain("Report", "bold"), "  ", plain(report)), soft_wrap=True)


def show_comparison(console: Console, comparison: Comparison) -> None:
    runs = (
        (
            number,
            run.name,
            run.model,
            run.redaction,
            ",".join(map(str, run.seeds)),
            run.verdict + " post-data" * run.post_data,
        )
        for number, run in enumerate(comparison.runs, 1)
    )
    console.print(table(("#", "run", "model", "redaction", "seeds", "verdict"), runs), "")

    def row(line: Line) -> list[object]:
        cell, pair = line.cell, line.against_first
        counts = ["-" if count is None else count for count in (cell.exact, cell.top1)]
        against = (
            f"+{pair.only_here} -{pair.only_first} of {pair.n}, p {pair.p:.1g}" if pair else "unpaired" * bool(line.run)
        )
        verdict = verdict_text(cell.verdict).append(" post-data" * cell.post_data)
        return [cell.payload, cell.distance, line.run + 1, cell.n, *counts, verdict, against]

    headers = ("payload", "dist", "#", "N", "written", "top-1", "verdict", "hits against #1")
    console.print(table(headers, map(row, comparison.lines)))
