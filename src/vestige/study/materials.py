"""A study's items and filler, and the hashes that pin them down."""

from collections import Counter
from dataclasses import dataclass

from vestige import limits
from vestige.core.arm import is_function
from vestige.core.function import source_file
from vestige.core.text import mentions
from vestige.errors import VestigeError
from vestige.files import digest, read_text
from vestige.importers.load import load_items
from vestige.payloads.label import ONE_OF_FEW
from vestige.payloads.notes import generate
from vestige.store.item import Item, item_hashes
from vestige.store.settings import Settings, stored_arm_name


@dataclass(frozen=True)
class Materials:
    items: list[Item]
    filler: str | None
    hashes: dict[str, str]


def _items(study: Settings) -> list[Item]:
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


def gather(study: Settings, callables: frozenset[str] = frozenset()) -> Materials:
    """Reads and checks every file that the study names. `callables` are arms that were given as objects."""
    items = _items(study)
    if study.leave_out and not any(study.leaves_out(item.id) for item in items):
        raise VestigeError(f"leave_out names no item. An id looks like {items[0].id!r}")
    hashes, filler = item_hashes(items), None
    if study.filler:
        filler = " ".join(read_text(study.filler).split())
        if not filler:
            raise VestigeError(f"{study.filler}: holds no text")
        # Labels and symbols are everyday words; naming one says nothing about the draw.
        for secret in {item.secret or "" for item in items if item.kind != ONE_OF_FEW.name}:
            if secret in filler and mentions(filler, secret):
                raise VestigeError(f"{study.filler}: the secret {secret!r} also stands in the filler")
        hashes["filler"] = digest(filler)
    functions = {name for name in (study.redaction, *study.arms) if is_function(name)} - callables
    if len({stored_arm_name(name) for name in functions}) < len(functions):
        raise VestigeError("two redactions have the same file name and function name: rename one")
    hashes |= {f"source/{stored_arm_name(name)}": digest(read_text(source_file(name))) for name in sorted(functions)}
    return Materials(items, filler, hashes)
