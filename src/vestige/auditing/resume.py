"""Whether stored rows may be added to. No hash covers a server's settings, or what a redaction imports or reads."""

from collections.abc import Callable, Iterator
from pathlib import Path

from vestige.core.arm import is_function
from vestige.errors import VestigeError
from vestige.probes.cached import CACHED
from vestige.store import folder
from vestige.store.item import Item
from vestige.store.records import Manifest, Row, Setup

Measure = Callable[[list[Item]], Iterator[list[Row]]]

_CANARY_NATS, _CLEAR_NATS, _REUSE_TOKENS = 0.5, 1.0, 8
"""Above what batching does to a server's scores, and what a random opening does to its reuse."""
_SCORED_TOKENS = 20
"""About as many as a candidate's score is summed over."""
_RESUMED = "The run was resumed. A spot check found no change between its parts, but cannot rule one out."


def _sample(items: list[Item], rows: list[Row]) -> list[Item]:
    """Each payload's finished item with the longest span, which a partial redaction is likeliest to miss."""
    done = {row.item for row in rows}
    by_length = sorted(items, key=lambda item: len(item.span_with(item.secret or "")))
    return list({item.payload: item for item in by_length if item.id in done}.values())


def _differing(row: Row) -> set[str]:
    return {name for name, difference in (row.twins or {}).items() if not difference.identical}


def _redacts_alike(old: Row, new: Row | None, tolerance: float) -> bool:
    if new is None:
        return False
    if old.twins is None or new.twins is None:
        scores = zip(old.logprobs or (), new.logprobs or (), strict=True)
        return all(abs((a or 0) - (b or 0)) <= _SCORED_TOKENS * tolerance for a, b in scores)
    return _differing(old) == _differing(new)


def _serves_alike(old: Row, new: Row | None) -> bool:
    """Openings are random, so only the path through the cache and a clear dependence can be compared."""
    if new is None or not (old.exercised and new.exercised) or old.probe == CACHED.name:
        return True
    reuses = old.arm in ("edit", "shift") and old.prompt_tokens == new.prompt_tokens
    if reuses and abs((old.reused or 0) - (new.reused or 0)) > _REUSE_TOKENS:
        return False
    if old.twins is None or new.twins is None:
        return True
    less, more = sorted(twins["scrambled"].logits for twins in (old.twins, new.twins))
    return more <= max(_CLEAR_NATS, 10 * less, 10 * old.twins["repeat"].logits, 10 * new.twins["repeat"].logits)


def _change(stored: Manifest, setup: Setup, measure: Measure, items: list[Item], rows: list[Row]) -> str | None:
    if any(abs(old - new) > _CANARY_NATS for old, new in zip(stored.canary, setup.canary, strict=False)):
        return "the server scores a fixed prompt differently, so its model has changed"
    sample = _sample(items, rows)
    again = {(row.item, row.distance, row.arm, row.probe): row for some in measure(sample) for row in some}
    ids = {item.id for item in sample}
    pairs = [(row, again.get((row.item, row.distance, row.arm, row.probe))) for row in rows if row.item in ids]
    if stored.study.server:
        return None if all(_serves_alike(*pair) for pair in pairs) else "the server uses its cache differently"
    # One that is not deterministic cannot be checked this way, and cannot be `erased` either.
    erratic = {row.arm for row in rows if "repeat" in _differing(row)}
    for old, new in pairs:
        if is_function(old.arm) and old.arm not in erratic and not _redacts_alike(old, new, setup.tolerance):
            return f"{old.arm} no longer gives the same rows"
    return None


def resumed(
    path: Path, stored: Manifest, setup: Setup, measure: Measure, items: list[Item], rows: list[Row]
) -> Manifest:
    """The manifest to go on with, if a few of the finished items still measure as they did."""
    if not rows or not (stored.study.server or any(map(is_function, stored.arms))):
        return stored
    if folder.is_finished(path):
        what = "the server" if stored.study.server else "code that the redaction uses"
        raise VestigeError(
            f"{path} holds a finished run, and {what} may have changed. "
            "Choose a new folder, or see the old result with `vestige report`"
        )
    if change := _change(stored, setup, measure, items, rows):
        raise VestigeError(f"{path} holds another run: {change}. Choose another folder")
    return stored.model_copy(update={"notes": list(dict.fromkeys([*stored.notes, _RESUMED]))})
