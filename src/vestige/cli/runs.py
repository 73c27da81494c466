"""Commands that work on stored runs. None of them imports torch."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from vestige.cli import options as shared
from vestige.cli.options import INVALID, NOT_MET, option
from vestige.errors import VestigeError

if TYPE_CHECKING:
    from vestige.store.summary import Summary

RunFolder = Annotated[Path, typer.Argument(metavar="RUN", show_default=False)]


def present(summary: "Summary", path: Path, *, as_json: bool) -> None:
    from rich.console import Console

    from vestige.report.terminal import show
    from vestige.store.folder import REPORT, read_manifest

    if as_json:
        print(json.dumps(summary.model_dump(mode="json"), indent=1))
    else:
        show(Console(), summary, read_manifest(path), path / REPORT)


def report(run: RunFolder, as_json: shared.Json = False) -> None:
    """Analyse a run again from its rows, and rewrite its summary and report."""
    from vestige.report.publish import publish
    from vestige.store import folder

    folder.read_manifest(run)
    with folder.locked(run):
        summary = publish(run)
    present(summary, run, as_json=as_json)
    if summary.verdict == "invalid":
        raise typer.Exit(INVALID)


def compare(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", show_default=False)],
    out: Annotated[Path | None, option("FILE.html", "Also write the comparison as a page.")] = None,
    as_json: shared.Json = False,
) -> None:
    """Set runs side by side, paired with the first where their items match."""
    from rich.console import Console

    from vestige.analysis.compare import compare_runs
    from vestige.files import write_atomically
    from vestige.report import html, reasons
    from vestige.report.terminal import show_comparison
    from vestige.store.folder import REPORT, read_run

    if out and (
        out.suffix.lower() not in (".html", ".htm") or out.resolve() in [(run / REPORT).resolve() for run in runs]
    ):
        raise VestigeError(f"{out}: give a name that ends in .html, other than a run's own report")
    comparison = compare_runs([(str(path), read_run(path)) for path in runs])
    for line in comparison.lines:
        line.cell.reason = reasons.sentence(line.cell.why)
    if out:
        write_atomically(out, html.render_comparison(comparison))
    if as_json:
        print(json.dumps(comparison.model_dump(mode="json"), indent=1))
    else:
        show_comparison(Console(), comparison)


def bundle(run: RunFolder, out: Annotated[Path | None, option("FILE.zip", "Default: RUN.zip.")] = None) -> None:
    """Pack a finished run as a zip with checksums."""
    from vestige.report.text import visible
    from vestige.store.bundle import make_bundle

    target = out or run.resolve().with_name(f"{run.resolve().name}.zip")
    print(visible(f"Wrote {target}\nsha256 {make_bundle(run, target)}"))


def verify(path: Annotated[Path, typer.Argument(metavar="BUNDLE.zip|RUN", show_default=False)]) -> None:
    """Recompute every number from the rows, without a model, and name what differs."""
    from vestige.report.text import visible
    from vestige.report.verify import verify_path

    faults, with_report = verify_path(path)
    for fault in faults[:20]:
        print(visible(fault))
    if faults:
        print(f"Not verified: {len(faults)} differences.")
        raise typer.Exit(NOT_MET)
    print("Verified: the hashes hold, and every number in the summary follows from the rows.")
    if not with_report:
        print("Not checked: the wording and report.html, which another release wrote. `vestige report` rebuilds them.")
