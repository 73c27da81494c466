"""Sees a run through: choose its folder, take up what is done, store rows as they come, publish."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import count
from pathlib import Path
from typing import Protocol

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn, TimeRemainingColumn

from vestige.analysis.summary import Cell, Summary
from vestige.errors import VestigeError
from vestige.files import digest
from vestige.items.item import Item
from vestige.measure.resume import resumed
from vestige.report.publish import publish
from vestige.report.terminal import plain
from vestige.runs import folder
from vestige.runs.records import Manifest, Row, Setup
from vestige.study.materials import Materials
from vestige.study.registration import Registration, protocol
from vestige.study.study import Study

RUNS = Path("vestige-runs")


class Source(Protocol):
    """Where rows come from."""

    setup: Setup

    def rows(self, items: list[Item]) -> Iterator[list[Row]]:
        """All the rows of a few items at a time."""


@dataclass(frozen=True)
class Result:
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


def _measure(path: Path, source: Source, todo: list[Item], total: int, console: Console) -> None:
    columns = ("Items", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TimeRemainingColumn())
    done = total - len(todo)
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("", total=total, completed=done)
        for rows in source.rows(todo):
            folder.append(path, rows)
            done += len({row.item for row in rows})
            progress.update(task, completed=done)
            if not console.is_terminal:
                console.print(f"{done}/{total} items")
    if done < total:
        raise VestigeError(f"none of the chosen probes applies to {total - done} of the items")


def run(
    study: Study, materials: Materials, source: Source, registration: Registration | None, console: Console
) -> Result:
    manifest = Manifest(
        **dict(source.setup),
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        seed=study.all_seeds[0],
        items=len(materials.items),
        study=study.model_copy(update={"out": None, "ray": None}),
        hashes=materials.hashes | {"study": digest(protocol(study))},
        registration=registration,
    )
    path = study.out or _default_folder(manifest)
    try:
        path.mkdir(parents=True, exist_ok=True)
        with folder.locked(path):
            manifest, rows = folder.take_up(path, manifest)
            manifest = resumed(path, manifest, source.setup, source.rows, materials.items, rows)
            folder.begin(path, manifest, materials.items, rows)
            if done := {row.item for row in rows}:
                console.print(plain(f"{path} holds {len(done)} of {manifest.items} items already."))
            todo = [item for item in materials.items if item.id not in done]
            _measure(path, source, todo, manifest.items, console)
            summary = publish(path)
    except OSError as error:
        raise VestigeError(
            f"cannot write to {path}: {error.strerror or error}. The same command resumes the run"
        ) from error
    unmet, passed = None, summary.meets(study.require or "erased", retained=study.retained)
    if study.require and not passed:
        only_facts = summary.meets(study.require, retained=False)
        unmet = "the retained facts were damaged or not measured" if only_facts else f"the verdict is {summary.verdict}"
    return Result(summary, path, unmet, passed)
