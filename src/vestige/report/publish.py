"""Writes a run's summary and report from its rows."""

from pathlib import Path

from vestige.analysis.analyse import analyse
from vestige.analysis.summary import Summary
from vestige.files import digest, write_atomically
from vestige.report import html
from vestige.runs import folder


def writer() -> str:
    """A hash of the code that words a summary and its report. Only the same code gives the same words."""
    here = Path(__file__).parent
    paths = sorted([*here.glob("*.py"), *here.glob("templates/**/*.*"), *here.parent.glob("analysis/*.py")])
    return digest([path.read_text(encoding="utf-8") for path in paths])[:16]


def publish(path: Path) -> Summary:
    """The caller holds the folder's lock."""
    run = folder.read_run(path)
    summary = analyse(run.manifest, run.rows)
    summary.written_by = writer()
    write_atomically(path / folder.REPORT, html.render(summary, run.manifest))
    write_atomically(path / folder.SUMMARY, summary.model_dump_json(indent=1))
    return summary
