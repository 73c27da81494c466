"""A study's items and filler, and the hashes that pin them down."""

import importlib.util
import sys
from collections import Counter
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from vestige import limits
from vestige.errors import VestigeError
from vestige.files import digest, read_text
from vestige.items.item import Item, mentions
from vestige.items.load import load_items
from vestige.items.payloads import generate
from vestige.study import arm_names
from vestige.study.study import Study


@dataclass(frozen=True)
class Materials:
    items: list[Item]
    filler: str | None
    hashes: dict[str, str]


def _items(study: Study) -> list[Item]:
    seeds = study.all_seeds
    own = load_items(study.items) if study.items else []
    if study.n and own:
        seen: Counter[str] = Counter()
        own = [item for item in own if seen.update([item.payload]) or seen[item.payload] <= study.n]
    if len(seeds) * (len(own) or len(study.payloads) * (study.n or 0)) > limits.ITEMS:
        raise VestigeError(f"more than the limit of {limits.ITEMS:,} items in all")
    if not own:
        return [item for seed in seeds for payload in study.payloads for item in generate(payload, study.n or 0, seed)]
    if len(seeds) == 1:
        return [item.draw(seeds[0]) for item in own]
    if any(item.secret is not None for item in own):
        raise VestigeError(f"{study.items}: several seeds would only repeat the items whose secret is fixed")
    return [item.model_copy(update={"id": f"{item.id}@{seed}"}).draw(seed) for seed in seeds for item in own]


def item_hashes(items: list[Item]) -> dict[str, str]:
    """One for each payload, so that a payload added later leaves the others as they were registered."""
    payloads = dict.fromkeys(item.payload for item in items)
    return {
        f"items/{payload}": digest(
            [item.model_dump(exclude_defaults=True) for item in items if item.payload == payload]
        )
        for payload in payloads
    }


def source_file(function: str) -> Path:
    """The file behind FILE.py:FUNC or MODULE:FUNC."""
    source = function.rpartition(":")[0]
    if source.endswith(".py"):
        return Path(source)
    # As `python -m` would, which a console script does not.
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        spec = importlib.util.find_spec(source)
    except Exception as error:  # Finding a submodule runs the user's package.
        raise VestigeError(f"cannot import {source!r}: {type(error).__name__}: {error}") from error
    if spec is None or not spec.origin:
        raise VestigeError(f"there is no module {source!r}")
    return Path(spec.origin)


def left_out(study: Study, item_id: str) -> bool:
    return any(item_id == pattern or fnmatchcase(item_id, pattern) for pattern in study.leave_out)


def gather(study: Study, callables: frozenset[str] = frozenset()) -> Materials:
    """Reads and checks every file that the study names. `callables` are arms that were given as objects."""
    items = _items(study)
    if study.leave_out and not any(left_out(study, item.id) for item in items):
        raise VestigeError(f"leave_out names no item. An id looks like {items[0].id!r}")
    hashes, filler = item_hashes(items), None
    if study.filler:
        filler = " ".join(read_text(study.filler).split())
        if not filler:
            raise VestigeError(f"{study.filler}: holds no text")
        # Labels and symbols are everyday words; naming one says nothing about the draw.
        for secret in {item.secret or "" for item in items if item.kind != "choice"}:
            if secret in filler and mentions(filler, secret):
                raise VestigeError(f"{study.filler}: the secret {secret!r} also stands in the filler")
        hashes["filler"] = digest(filler)
    functions = {name for name in (study.redaction, *study.arms) if arm_names.is_function(name)} - callables
    if len({arm_names.row_name(name) for name in functions}) < len(functions):
        raise VestigeError("two redactions have the same file name and function name: rename one")
    hashes |= {f"source/{arm_names.row_name(name)}": digest(read_text(source_file(name))) for name in sorted(functions)}
    return Materials(items, filler, hashes)
