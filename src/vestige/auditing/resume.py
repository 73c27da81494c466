"""Whether stored rows may be added to. No hash covers a server's settings, or what a redaction imports or reads."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from vestige.auditing.targets import target_of
from vestige.errors import VestigeError
from vestige.store import folder
from vestige.store.item import Item
from vestige.store.records import Manifest, Row, Setup

Measure = Callable[[list[Item]], Iterator[list[Row]]]

_RESUMED = "The run was resumed. A spot check found no change between its parts, but cannot rule one out."


def _sample(items: list[Item], rows: list[Row]) -> list[Item]:
    """Each payload's finished item with the longest span, which a partial redaction is likeliest to miss."""
    done = {row.item for row in rows}
    by_length = sorted(items, key=lambda item: len(item.span_with(item.secret or "")))
    return list({item.payload: item for item in by_length if item.id in done}.values())


def _remeasured(measure: Measure, items: list[Item], rows: list[Row]) -> list[tuple[Row, Row | None]]:
    sample = _sample(items, rows)
    again = {(row.item, row.distance, row.arm, row.probe): row for some in measure(sample) for row in some}
    ids = {item.id for item in sample}
    return [(row, again.get((row.item, row.distance, row.arm, row.probe))) for row in rows if row.item in ids]


def resumed(
    path: Path, stored: Manifest, setup: Setup, measure: Measure, items: list[Item], rows: list[Row]
) -> Manifest:
    """The manifest to go on with, if a few of the finished items still measure as they did."""
    target = target_of(stored.study)
    if not rows or not (what := target.unhashed(stored)):
        return stored
    if folder.is_finished(path):
        raise VestigeError(
            f"{path} holds a finished run, and {what} may have changed. "
            "Choose a new folder, or see the old result with `vestige report`"
        )
    if change := target.change_since(stored, rows, setup, partial(_remeasured, measure, items, rows)):
        raise VestigeError(f"{path} holds another run: {change}. Choose another folder")
    return stored.model_copy(update={"notes": list(dict.fromkeys([*stored.notes, _RESUMED]))})
