"""Writes a run's summary and report from its rows."""

from pathlib import Path

from vestige.analysis.analyse import analyse
from vestige.core.arm import ARMS
from vestige.core.payload import PAYLOADS
from vestige.core.probe import PROBES
from vestige.files import digest, write_atomically
from vestige.report import html
from vestige.report.wording import worded
from vestige.store import folder
from vestige.store.summary import Summary


def writer() -> str:
    """A hash of the code that words a summary and its report. Only the same code gives the same words."""
    here = Path(__file__).parent
    paths = sorted([*here.glob("*.py"), *here.glob("templates/**/*.*")])
    descriptions = [one.description for registry in (ARMS, PAYLOADS, PROBES) for one in registry.values()]
    numbers = sorted(path for name in ("analysis", "probes", "stats") for path in here.parent.glob(f"{name}/*.py"))
    return digest([descriptions, *(path.read_text(encoding="utf-8") for path in (*paths, *numbers))])[:16]


def summarise(run: folder.Run) -> Summary:
    summary = worded(analyse(run.manifest, run.rows), run.manifest, run.items)
    summary.written_by = writer()
    return summary


def publish(path: Path) -> Summary:
    """The caller holds the folder's lock."""
    run = folder.read_run(path)
    summary = summarise(run)
    write_atomically(path / folder.REPORT, html.render(summary, run.manifest))
    write_atomically(path / folder.SUMMARY, summary.model_dump_json(indent=1))
    return summary
