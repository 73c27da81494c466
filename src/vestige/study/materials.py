"""A study's items and filler, and the hashes that pin them down."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from itertools import count, cycle
from pathlib import Path
from typing import Any

from vestige import limits
from vestige.core.arm import is_function
from vestige.core.function import source_file
from vestige.core.text import mentions
from vestige.core.tokenizer import load_tokenizer
from vestige.errors import VestigeError
from vestige.files import digest, read_text
from vestige.importers.drafts import Draft
from vestige.importers.load import Loaded, load
from vestige.importers.real_values import RealValues
from vestige.payloads.generate import TokenCount, generate
from vestige.payloads.label import ONE_OF_FEW
from vestige.store.item import Item, item_hashes
from vestige.store.settings import Settings, stored_arm_name

DEFAULT_N, N_TO_BOUND, MOST_N = 32, 200, 400
_USED_AGAIN = re.compile(r"~\d+(@-?\d+)?$")


@dataclass(frozen=True)
class Materials:
    items: list[Item] = field(repr=False)
    filler: str | None = field(repr=False)
    hashes: dict[str, str]
    notes: list[str] = field(default_factory=list)
    least: int = limits.ITEMS
    """For each payload, the items that a sequential run measures before it can find nothing."""
    real: RealValues | None = field(default=None, compare=False)
    """The values in a user's file, where a scrubber is to be checked on all of it. They are never stored."""

    @cached_property
    def indices(self) -> dict[str, int]:
        """Each item's place among those of its payload."""
        counters: dict[str, Iterator[int]] = defaultdict(count)
        return {item.id: next(counters[item.payload]) for item in self.items}

    def first(self, number: int) -> list[Item]:
        """That many of each payload."""
        return [item for item in self.items if self.indices[item.id] < number]


def is_used_again(item_id: str) -> bool:
    """Whether the item is a further draw from one of a file's items."""
    return bool(_USED_AGAIN.search(item_id))


def default_n(require: object) -> int:
    return N_TO_BOUND if str(require).lower() == "bounded" else DEFAULT_N


def _chosen(drafts: list[Draft], study: Settings, *, reuse: bool) -> list[tuple[str, Draft]]:
    """For each payload, its first N drafts with their ids. Too few are used again, for fresh draws."""
    by_payload: dict[str, list[Draft]] = {}
    for draft in drafts:
        by_payload.setdefault(draft.fields.get("payload", ""), []).append(draft)
    kept: set[int] = set()
    again = []
    for own in by_payload.values():
        # A file that lists its candidates was written item by item, and is taken as it is.
        is_complete = all(draft.has_candidates for draft in own) and study.require != "bounded"
        wanted = study.n or (len(own) if is_complete else max(len(own), default_n(study.require)))
        wanted = max(wanted, len(own)) if study.sequential else wanted
        kept.update(map(id, own[:wanted]))
        reusable = [draft for draft in own if not draft.is_fixed] if reuse else []
        for extra, draft in zip(range(wanted - len(own)), cycle(reusable), strict=False):
            again.append((f"{draft.fields['id']}~{2 + extra // len(reusable)}", draft))
    return [(draft.fields["id"], draft) for draft in drafts if id(draft) in kept] + again


def _loaded(study: Settings, path: Path) -> Loaded:
    read = partial(load, path, study.find, study.plant, study.field, for_scrubber=bool(study.scrubber))
    if study.n and not study.sequential:
        return read(most=study.n)
    if study.scrubber and (study.find or study.plant):
        return read(most=default_n(study.require))
    # Every item of the file counts. If they are too many for the model, a scrubber is still judged on each chat.
    loaded = read(most_past_limit=default_n(study.require))
    if loaded.left_out and not study.scrubber:
        raise VestigeError(f"{path.name}: more than the limit of {limits.ITEMS:,} items. Give --n, to take the first")
    return loaded


def _items(study: Settings, count_tokens: TokenCount, *, reuse: bool) -> tuple[list[Item], Loaded]:
    """The items, and how a file was read."""
    seeds = study.all_seeds
    loaded = _loaded(study, study.items) if study.items else Loaded([], [])
    chosen = _chosen(loaded.drafts, study, reuse=reuse)
    if len(seeds) * (len(chosen) or len(study.payloads) * (study.n or 0)) > limits.ITEMS:
        raise VestigeError(f"more than the limit of {limits.ITEMS:,} items in all")
    if not chosen:
        return [
            item
            for seed in seeds
            for name in study.payloads
            for item in generate(name, study.n or 0, seed, count_tokens)
        ], loaded

    if len(seeds) > 1 and any(draft.is_fixed for _, draft in chosen):
        raise VestigeError("several seeds would only repeat the items whose secret is fixed")
    items = [
        draft.item(f"{name}@{seed}" if len(seeds) > 1 else name, seed, count_tokens)
        for seed in seeds
        for name, draft in chosen
    ]
    reused = ["The file has fewer items than are needed, so they are used again with fresh secrets."]
    return items, replace(loaded, notes=loaded.notes + reused * (len(chosen) > len(loaded.drafts)))


def gather(
    study: Settings, callables: frozenset[str] = frozenset(), tokenizer: Any = None, *, reuse: bool = True
) -> Materials:
    """Reads and checks every file that the study names. `callables` are arms that were given as objects."""
    # Loaded only if candidates must be drawn to one length.
    lazy = cache(lambda: load_tokenizer(study) if tokenizer is None else tokenizer)
    items, loaded = _items(study, lambda text: len(lazy().encode(text, add_special_tokens=False)), reuse=reuse)
    if study.leave_out and not any(study.leaves_out(item.id) for item in items):
        hint = "`vestige items --show-text` lists the ids" if study.items else f"An id looks like {items[0].id!r}"
        raise VestigeError(f"leave_out names no item. {hint}")
    hashes, filler = item_hashes(items), None
    if study.filler:
        filler = " ".join(read_text(study.filler).split())
        if not filler:
            raise VestigeError(f"{study.filler}: holds no text")
        # Labels and symbols are everyday words; naming one says nothing about the draw.
        for secret in {item.secret or "" for item in items if item.kind != ONE_OF_FEW.name}:
            if secret in filler and mentions(filler, secret):
                raise VestigeError(f"{study.filler}: the secret {secret!r} also appears in the filler")
        hashes["filler"] = digest(filler)
    functions = {name for name in (study.audited_arm, *study.arms) if is_function(name)} - callables
    if len({stored_arm_name(name) for name in functions}) < len(functions):
        raise VestigeError("two redactions have the same file name and function name: rename one")
    hashes |= {f"source/{stored_arm_name(name)}": digest(read_text(source_file(name))) for name in sorted(functions)}
    # Every item of a user's file counts: the one with an echo may be the last.
    from_file = Counter(item.payload for item in items if study.items and not is_used_again(item.id))
    least = max([DEFAULT_N, *from_file.values()]) if study.sequential else limits.ITEMS
    return Materials(items, filler, hashes, loaded.notes, least, loaded.real if study.scrubber else None)
