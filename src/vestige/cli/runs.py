"""Commands that work on stored runs. None of them imports torch."""

import json
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from vestige.cli import options as shared
from vestige.cli.options import INVALID, NOT_MET, flag, option
from vestige.cli.output import ShowText, relative
from vestige.errors import VestigeError

if TYPE_CHECKING:
    from vestige.store.settings import Settings
    from vestige.store.summary import Summary

RunFolder = Annotated[Path, typer.Argument(metavar="RUN", show_default=False)]


def require_markdown_target(path: Path | None) -> None:
    """Before a long run, and so that a slip cannot overwrite an input."""
    if path and (path.is_dir() or not path.parent.is_dir()):
        raise VestigeError(f"cannot write {path}: it is a folder, or its folder does not exist")
    if path and path.exists() and path.suffix.lower() not in ("", ".md", ".markdown", ".txt"):
        raise VestigeError(f"{path} exists and is not a Markdown file")


def write_markdown(path: Path, text: str) -> None:
    # Other commands of a step write to GitHub's summary too.
    is_shared = str(path) == os.environ.get("GITHUB_STEP_SUMMARY")
    with path.open("a" if is_shared else "w", encoding="utf-8") as file:
        file.write(text)


def _for_terminal(study: "Settings") -> "Settings":
    """The command that repeats a failure must run as it is printed, so it keeps its paths."""
    paths = {
        name: relative(path)
        for name in ("model", "tokenizer", "redaction", "relay", "receiver")
        if (path := getattr(study, name))
    }
    # Without the ./ a folder would be taken for a hub name.
    changed = {name: path for name, path in paths.items() if path != getattr(study, name)}
    return study.model_copy(update={name: f"./{path}" for name, path in changed.items()})


def present(
    summary: "Summary", path: Path, *, as_json: bool, markdown: Path | None = None, show_text: bool = False
) -> None:
    from rich.console import Console

    from vestige.report.markdown import as_markdown
    from vestige.report.publish import example_with_text
    from vestige.report.terminal import show
    from vestige.store.folder import REPORT, read_items, read_manifest, read_run
    from vestige.store.withheld import shared_manifest

    stored = read_manifest(path)
    manifest = shared_manifest(stored, read_items(path))
    if as_json:
        print(json.dumps(summary.model_dump(mode="json"), indent=1))
    else:
        shown = example_with_text(summary, read_run(path)) if show_text else summary
        show(
            Console(),
            shown,
            manifest.model_copy(update={"study": _for_terminal(stored.study)}),
            relative(path / REPORT),
        )
    if markdown:
        write_markdown(markdown, as_markdown(summary, manifest))


def report(
    run: RunFolder, as_json: shared.Json = False, markdown: shared.Markdown = None, show_text: ShowText = False
) -> None:
    """Rebuild a stored run's summary and report."""
    from vestige.report.publish import publish
    from vestige.store import folder

    require_markdown_target(markdown)
    folder.read_manifest(run)
    folder.make_private(run)
    with folder.locked(run):
        summary = publish(run)
    present(summary, run, as_json=as_json, markdown=markdown, show_text=show_text)
    if summary.is_invalid:
        raise typer.Exit(INVALID)


def compare(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", show_default=False)],
    out: Annotated[Path | None, option("FILE.html", "Also write the comparison as a page.")] = None,
    as_json: shared.Json = False,
    fail_on_regression: Annotated[bool, flag("--fail-on-regression", "Exit with 3 if a later run is worse.")] = False,
) -> None:
    """Compare runs with the first one, item by item where possible."""
    from rich.console import Console

    from vestige.analysis.compare import compare_runs
    from vestige.files import write_atomically
    from vestige.report import html, reasons
    from vestige.report.story import headline_text
    from vestige.report.terminal import show_comparison
    from vestige.report.text import visible
    from vestige.store.folder import REPORT, read_run
    from vestige.store.withheld import without_folder

    if out and (
        out.suffix.lower() not in (".html", ".htm") or out.resolve() in [(run / REPORT).resolve() for run in runs]
    ):
        raise VestigeError(f"{out}: give a name that ends in .html, other than a run's own report")
    comparison = compare_runs([(without_folder(str(path)), read_run(path)) for path in runs], headline_text)
    for line in comparison.lines:
        line.cell.reason = reasons.sentence(line.cell.why)
    if out:
        write_atomically(out, html.render_comparison(comparison))
    if as_json:
        print(json.dumps(comparison.model_dump(mode="json"), indent=1))
    else:
        show_comparison(Console(), comparison)
    if fail_on_regression and comparison.regressions:
        for regression in comparison.regressions:
            print(visible(f"Regression in #{regression.run + 1}: {reasons.sentence(regression.why)}."), file=sys.stderr)
        raise typer.Exit(NOT_MET)


def bundle(run: RunFolder, out: Annotated[Path | None, option("FILE.zip", "Default: RUN.zip.")] = None) -> None:
    """Zip a finished run for sharing, without your chats' text."""
    from vestige.report.bundle import make_bundle
    from vestige.report.text import visible

    target = out or run.resolve().with_name(f"{run.resolve().name}.zip")
    print(visible(f"Wrote {relative(target)}\nsha256 {make_bundle(run, target)}"))


def verify(path: Annotated[Path, typer.Argument(metavar="BUNDLE.zip|RUN", show_default=False)]) -> None:
    """Recompute the numbers of a run or bundle. Loads no model."""
    from vestige.report.text import visible
    from vestige.report.verify import verify_path

    faults, unchecked = verify_path(path)
    for fault in faults[:20]:
        print(visible(fault))
    if faults:
        print(f"Not verified: {len(faults)} differences.")
        raise typer.Exit(NOT_MET)
    print("Verified: the hashes match, and every number in the summary follows from the stored measurements.")
    for what in unchecked:
        print(f"Not checked: {what}.")
