"""Runs an audit into a folder: resumes what is done, stores rows as they come, sweeps, and writes the report."""

import re
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from itertools import count
from pathlib import Path
from typing import Protocol

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn, TimeRemainingColumn

from vestige.analysis import stopping
from vestige.analysis.analyse import so_far
from vestige.analysis.findings import needs_sweep
from vestige.auditing.resume import Measure, resumed
from vestige.errors import VestigeError
from vestige.files import digest, write_atomically
from vestige.report.finding_texts import why_unmet
from vestige.report.publish import publish
from vestige.report.terminal import plain
from vestige.store import folder
from vestige.store.item import Item
from vestige.store.records import Manifest, Row, Setup, Sweep
from vestige.store.settings import Registration, Settings
from vestige.store.summary import Cell, Summary
from vestige.store.withheld import holds_users_text, shared_manifest, without_exception_message, without_folder
from vestige.study.materials import Materials

RUNS = Path("vestige-runs")
_SECONDS_A_LINE = 10
_LONG_RUN_SECONDS = 60
_SERVERS_WORDS = re.compile(r"( answered \d{3}\b[^:]*| gave an answer that cannot be used): .*", re.DOTALL)


class RowSource(Protocol):
    """Where rows come from: a pipeline in this process, or one in each Ray worker."""

    setup: Setup

    def rows(self, items: list[Item], today: str | None = None) -> Iterator[list[Row]]:
        """Measure items in batches, and yield each batch's rows."""

    def seconds_for(self, count: int) -> float | None:
        """About how long so many items take, if that can be told."""

    def sweep(self, advance: Callable[[int, int], None]) -> Sweep:
        """Try the audited redaction at many shapes."""


@dataclass(frozen=True)
class Result:
    """What `vestige.audit()` found. `summary.findings` has the four answers, and `folder` the report."""

    summary: Summary
    folder: Path
    unmet: str | None
    """Why `require` is not met, if it was given and is not."""
    passed: bool
    """Whether `require` is met, or `erased` if none was given."""

    @property
    def verdict(self) -> str:
        return self.summary.verdict

    @property
    def cells(self) -> list[Cell]:
        return self.summary.cells


def _default_folder(manifest: Manifest) -> Path:
    """An unfinished run of the same audit, or else a new folder.

    A finished one is not reused: code that a redaction imports, or a server's settings, may have changed unseen.
    """
    name = re.sub(r"[^\w.]+", "-", f"{Path(manifest.model).name}-{manifest.redaction}").strip("-.")[:80]
    name = f"{name}-{digest(folder.identity(manifest))[:8]}"
    paths = (RUNS / (name if number == 1 else f"{name}-{number}") for number in count(1))
    return next(path for path in paths if not folder.is_finished(path))


@contextmanager
def progress_bar(what: str, console: Console) -> Iterator[Callable[[int, int], None]]:
    """Gives a function to call with how many are done, of how many. A log gets a line now and then."""
    columns = (what.capitalize(), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TimeRemainingColumn())
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        task, printed = progress.add_task("", total=None), time.monotonic()

        def advance(done: int, total: int) -> None:
            nonlocal printed
            progress.update(task, completed=done, total=total)
            if (
                not console.is_terminal
                and 0 < done <= total
                and (done == total or time.monotonic() - printed > _SECONDS_A_LINE)
            ):
                console.print(f"{done}/{total} {what}")
                printed = time.monotonic()

        yield advance


def _announce_time(source: RowSource, count: int, study: Settings, console: Console) -> None:
    if count and not console.quiet and (seconds := source.seconds_for(count) or 0) >= _LONG_RUN_SECONDS:
        length = f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"
        less = "The run stops as soon as its answer is decided." if study.sequential else "--n makes it shorter."
        console.print(f"Roughly {length} for {count:,} items. {less}")


def _measure(
    path: Path, measure: Measure, manifest: Manifest, materials: Materials, rows: list[Row], console: Console
) -> Manifest:
    """Measure what `rows` lack. A sequential run stops at the first look that decides it."""
    study, most = manifest.study, max(materials.indices.values()) + 1
    done = {row.item for row in rows}
    with progress_bar("items", console) as advance:
        for look in stopping.looks(most, materials.least) if study.sequential else [most]:
            wanted = materials.first(look)
            advance(len(done), len(wanted))
            for new in measure([item for item in wanted if item.id not in done]):
                folder.append(path, new)
                done.update(row.item for row in new)
                advance(len(done), len(wanted))
            if missing := sum(item.id not in done for item in wanted):
                raise VestigeError(f"none of the chosen probes applies to {missing} of the items")

            # A resumed run may be past this look, and had then not stopped at it.
            if look < most and len(done) == len(wanted):
                summary = so_far(manifest, folder.read_run(path).rows)
                if stopping.is_decided(summary, study, has_least=look >= materials.least):
                    manifest = manifest.model_copy(update={"stopped_at": len(done)})
                    folder.write_manifest(path, manifest)
                    break
    return manifest


def _sweep(path: Path, source: RowSource, manifest: Manifest, console: Console) -> None:
    study, rows = manifest.study, folder.read_run(path).rows
    # Also where the items have failed, to name the lines. No hash covers the later chats, so it is never reused.
    checks_file = bool(study.scrubber and study.items) and any(row.twins for row in rows)
    if checks_file or (manifest.sweep is None and needs_sweep(manifest, rows)):
        with progress_bar(
            "chats" if checks_file else "items checked" if study.scrubber else "shapes", console
        ) as advance:
            folder.write_manifest(path, manifest.model_copy(update={"sweep": source.sweep(advance)}))


@contextmanager
def _errors_kept_in(path: Path) -> Iterator[None]:
    """What a user's function raises, or a server answers, may quote a chat. That goes to the run folder alone."""
    try:
        yield
    except VestigeError as error:
        told = _SERVERS_WORDS.sub(r"\1", without_exception_message(str(error)))
        if told == str(error):
            raise
        write_atomically(path / folder.ERROR, "".join(traceback.format_exception(error)), owner_only=True)
        kept = Path(without_folder(str(path)), folder.ERROR)
        # In place, and without its causes: a new error would keep this one as its context.
        error.args = (f"{told}\nIts message may quote a chat, so it is only in {kept}",)
        error.__cause__ = error.__context__ = None
        raise


def run(
    study: Settings, materials: Materials, source: RowSource, registration: Registration | None, console: Console
) -> Result:
    manifest = Manifest(
        **dict(source.setup),
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        seed=study.all_seeds[0],
        items=len(materials.items),
        study=study.model_copy(update={"out": None, "ray": None, "find": None}),
        hashes=materials.hashes | {"study": digest(study.protocol())},
        registration=registration,
    )
    path = study.out or _default_folder(manifest)
    try:
        folder.make_private(path)
        with folder.locked(path), _errors_kept_in(path) if holds_users_text(study) else nullcontext():
            manifest, rows = folder.stored_progress(path, manifest)
            measure = partial(source.rows, today=manifest.today)
            manifest = resumed(path, manifest, source.setup, measure, materials.items, rows)
            folder.begin(path, manifest, materials.items, rows)
            if done := {row.item for row in rows}:
                console.print(
                    plain(f"{without_folder(str(path))} holds {len(done)} of {manifest.items} items already.")
                )
            _announce_time(source, manifest.items - len(done), study, console)
            manifest = _measure(path, measure, manifest, materials, rows, console)
            _sweep(path, source, manifest, console)
            summary = publish(path)
    except OSError as error:
        raise VestigeError(
            f"cannot write to {path}: {error.strerror or error}. The same command resumes the run"
        ) from error
    # One shape is a check that was asked for, and a redaction that raises has not done its job.
    causes = [cause for failure in summary.sweep.failures for cause in failure.causes] if summary.sweep else []
    require = study.require or ("erased" if study.shape or any(cause.code == "raised" for cause in causes) else None)
    passed = summary.meets(require or "erased", retained=study.retained)
    unmet = why_unmet(summary, shared_manifest(manifest, materials.items), require) if require and not passed else None
    return Result(summary, path, unmet, passed)
