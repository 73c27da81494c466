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
from vestige.report.publish import publish
from vestige.report.terminal import plain
from vestige.runs import folder
from vestige.runs.records import Manifest, Row, Setup
from vestige.study.arm_names import is_function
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


def _measures_alike(old: Row, new: Row | None, tolerance: float) -> bool:
    if new is None:
        return False
    if old.twins is None or new.twins is None:
        scores = zip(old.logprobs or (), new.logprobs or (), strict=True)
        return all(abs((a or 0) - (b or 0)) <= tolerance for a, b in scores)
    return all(difference.identical == new.twins[name].identical for name, difference in old.twins.items())


def _require_unchanged(path: Path, source: Source, items: list[Item], rows: list[Row]) -> None:
    """A hash covers a user's redaction, but not what it imports or reads. So one item is measured again."""
    own = [row for row in rows if row.item == rows[0].item and is_function(row.arm)]
    # One that is not deterministic cannot be checked this way, and cannot be `erased` either.
    if not own or any(not row.twins["repeat"].identical for row in own if row.twins):
        return
    again = source.rows([item for item in items if item.id == rows[0].item])
    found = {(row.distance, row.arm, row.probe): row for some in again for row in some}
    # A candidate's score is a sum over some 20 tokens.
    tolerance = 20 * source.setup.tolerance
    for row in own:
        if not _measures_alike(row, found.get((row.distance, row.arm, row.probe)), tolerance):
            raise VestigeError(
                f"{path} holds another run: {row.arm} no longer gives the same rows. Choose another folder"
            )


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
            if study.server and folder.is_finished(path):
                raise VestigeError(f"{path} holds a finished run, and the server may have changed. Choose a new folder")
            _require_unchanged(path, source, materials.items, rows)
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
