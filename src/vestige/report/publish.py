"""Writes a run's summary and report from its rows."""

from pathlib import Path

from vestige.analysis.analyse import analyse
from vestige.analysis.summary import Summary
from vestige.files import write_atomically
from vestige.report import html
from vestige.runs import folder


def publish(path: Path) -> Summary:
    """The caller holds the folder's lock."""
    run = folder.read_run(path)
    summary = analyse(run.manifest, run.rows)
    write_atomically(path / folder.REPORT, html.render(summary, run.manifest))
    write_atomically(path / folder.SUMMARY, summary.model_dump_json(indent=1))
    return summary
