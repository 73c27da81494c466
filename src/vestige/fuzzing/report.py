"""A fuzzing run in words: for a terminal, as Markdown and as a page."""

from pathlib import Path
from textwrap import indent

from rich.console import Console

from vestige.fuzzing.records import FuzzSummary, Group
from vestige.report.html import environment
from vestige.report.markdown import escaped, markdown_list, markdown_table
from vestige.report.terminal import plain, table
from vestige.report.text import counted, visible
from vestige.store.folder import REPORT

_HEADERS = ["operation", "ran", "refused"]
_TONES = {"passed": ("good", "bold green"), "failed": ("bad", "bold red"), "undecided": ("warn", "bold yellow")}
_TITLES = {"gone": "not gone", "intact": "not intact", "gone at rest": "not gone at rest"}


def script_file(number: int) -> str:
    return f"fault-{number}.json"


def _headline(summary: FuzzSummary) -> str:
    if summary.faults:
        return f"{counted(len(summary.faults), 'fault').upper()} FOUND"
    return "NO FAULT FOUND" if summary.verdict == "passed" else "UNDECIDED"


def _subject(summary: FuzzSummary) -> str:
    about = summary.about
    on_model = f" on {about.model}" if about.model else ""
    return f"{about.target}{on_model}, {counted(summary.coverage.scripts, 'script')}, seed {summary.seed}"


def _title(number: int, group: Group) -> str:
    needs = f" (needs {', '.join(group.operations)})" if group.operations else ""
    return f"Fault {number}: {_TITLES.get(group.fault.check, group.fault.check)}{needs}"


def _frequency(group: Group) -> str:
    others = [check for check in group.checks if check != group.fault.check]
    also = f" Some of them fail `{'` or `'.join(others)}`." if others else ""
    return f"Seen in {counted(group.scripts, 'script')}, first in script {group.first_script}.{also}"


def _operations(summary: FuzzSummary) -> list[list[str]]:
    ran, refused = summary.coverage.ran, summary.coverage.refused
    return [[op, f"{ran.get(op, 0):,}", f"{refused.get(op, 0):,}"] for op in summary.about.operations]


def _details(summary: FuzzSummary) -> list[tuple[str, str]]:
    coverage, about = summary.coverage, summary.about
    lacking: dict[str, list[str]] = {}
    for op, why in about.lacking.items():
        lacking.setdefault(why, []).append(op)
    for op in about.operations:
        if not coverage.ran.get(op):
            lacking.setdefault("always refused" if coverage.refused.get(op) else "in no script", []).append(op)
    blamed = {op for group in summary.faults for op in group.operations or about.operations}
    sound = [op for op in about.operations if coverage.ran.get(op) and op not in blamed]
    aside = ", ".join(coverage.set_aside)
    unconfirmed = f"{counted(coverage.unconfirmed, 'failure')} did not come back on fresh tokens"
    lines = [
        *(("Undecided", reason) for reason in coverage.undecided),
        ("In no fault", ", ".join(sound) if summary.faults else ""),
        ("Compared", ", ".join(f"{check} {count:,} times" for check, count in sorted(coverage.checks.items()))),
        ("Not covered", "; ".join(f"{', '.join(ops)} ({why})" for why, ops in lacking.items())),
        ("Set aside", aside and f"what differs in a plain repeat, in {aside}"),
        ("Unconfirmed", unconfirmed if coverage.unconfirmed else ""),
        *(("Note", note) for note in about.notes),
        ("Setup", ", ".join(f"{name} {value}" for name, value in about.setup.items())),
        ("Time", f"{summary.seconds:.1f} s, with {summary.seconds_in_target:.1f} s inside the target"),
    ]
    return [(heading, text) for heading, text in lines if text]


def _code(group: Group) -> str:
    return indent(visible(group.fault.code), "    ")


def unmet(summary: FuzzSummary) -> str | None:
    faults = (
        f"{_title(number, group)}: {visible(group.fault.cause)}\n\n{_code(group)}".rstrip()
        for number, group in enumerate(summary.faults, 1)
    )
    return "\n\n".join(faults) or "; ".join(summary.coverage.undecided) or None


def show(console: Console, summary: FuzzSummary, path: Path) -> None:
    def line(text: str = "", style: str = "") -> None:
        console.print(plain(text, style), soft_wrap=True)  # Code and paths must survive being copied.

    console.print(plain(_headline(summary), _TONES[summary.verdict][1]) + plain(f": {_subject(summary)}"))
    for number, group in enumerate(summary.faults, 1):
        line(f"\n{_title(number, group)}", "bold")
        console.print(plain(group.fault.cause))
        line(f"\n{_code(group)}\n" if group.fault.code else "")
        console.print(plain(_frequency(group)))
        line(f"To repeat it, add: --replay {path / script_file(number)}")
    line()
    console.print(table(_HEADERS, _operations(summary)))
    line()
    for heading, text in _details(summary):
        console.print(plain(f"{heading}: ", "bold") + plain(text))
    line(f"Report: {path / REPORT}")


def as_markdown(summary: FuzzSummary) -> str:
    blocks = [f"## {_headline(summary)}: {escaped(_subject(summary))}"]
    for number, group in enumerate(summary.faults, 1):
        blocks += [f"### {escaped(_title(number, group))}", escaped(group.fault.cause), _code(group)]
        blocks.append(escaped(_frequency(group)))
    blocks += markdown_table(_HEADERS, _operations(summary))
    blocks += markdown_list(_details(summary))
    return "\n\n".join(filter(None, blocks)) + "\n"


def as_page(summary: FuzzSummary) -> str:
    faults = [
        {
            "title": _title(number, group),
            "frequency": _frequency(group),
            "file": script_file(number),
            "fault": group.fault,
            "seqs": sorted({seq for row in group.fault.timeline for seq in (*row.seqs, *row.holds)}),
        }
        for number, group in enumerate(summary.faults, 1)
    ]
    template = environment().get_template("fuzz.jinja")
    return template.render(
        headline=_headline(summary),
        tone=_TONES[summary.verdict][0],
        subject=_subject(summary),
        faults=faults,
        headers=_HEADERS,
        operations=_operations(summary),
        details=_details(summary),
    )
