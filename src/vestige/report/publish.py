"""Writes a run's summary and report from its rows."""

from pathlib import Path

from vestige.analysis.analyse import analyse
from vestige.analysis.sharing import shared_run, shared_summary
from vestige.core.arm import ARMS
from vestige.core.payload import PAYLOADS
from vestige.core.probe import PROBES
from vestige.files import digest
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


def summarise(run: folder.Run, shared: folder.Run) -> Summary:
    """The summary that is stored and shared. `shared` is `shared_run(run)`."""
    items = () if run.manifest.study.items else run.items
    summary = worded(shared_summary(run, shared), shared.manifest, items)
    summary.written_by = writer()
    return summary


def summarise_with_text(run: folder.Run) -> Summary:
    """With the chats' own ids, text and answers, as earlier releases stored it."""
    return worded(analyse(run.manifest, run.rows), run.manifest, run.items)


def example_with_text(summary: Summary, run: folder.Run) -> Summary:
    """For the owner's terminal."""
    return summary.model_copy(update={"example": summarise_with_text(run).example, "text_withheld": False})


def publish(path: Path) -> Summary:
    """The caller holds the folder's lock."""
    run = folder.read_run(path)
    shared = shared_run(run)
    summary = summarise(run, shared)
    folder.write_results(path, summary, html.render(summary, shared.manifest))
    return summary
