"""One prefilled context, and how two of them differ."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor

from vestige.backends.mlx import cache as caches
from vestige.backends.mlx import kv
from vestige.backends.mlx.arrays import Array, to_torch
from vestige.backends.mlx.cache import Cache
from vestige.backends.mlx.model import LoadedModel
from vestige.checks.bits import SAME, distances
from vestige.core.state import Slot, Snapshot, Trace
from vestige.store.records import Difference


@dataclass(frozen=True)
class State:
    """No method changes `cache`. Copies are cheap: mlx shares an array's memory until one of them is written."""

    loaded: LoadedModel
    cache: Cache
    next_position: int = 0
    is_pinned: bool = False
    """Whether `next_position` overrides the offsets in the cache."""
    trace: Trace = field(default_factory=Trace)
    logits: Array | None = None
    """After each token of the last call, where they were asked for."""

    @staticmethod
    def empty(loaded: LoadedModel) -> "State":
        return State(loaded, loaded.make_cache())

    def copy_of_cache(self) -> Cache:
        return copy.deepcopy(self.cache, {id(self.loaded.model): self.loaded.model})

    def after(self, tokens: Sequence[int], *, logits: bool = True) -> "State":
        """A copy that has also read `tokens`."""
        if not tokens:
            return self
        cache = self.copy_of_cache()
        found = self.loaded.feed(tokens, cache, self.next_position if self.is_pinned else None, logits=logits)
        next_position = self.next_position + len(tokens)
        return replace(self, cache=cache, next_position=next_position, logits=found if logits else None)

    def logits_along(self, tokens: Sequence[int]) -> Tensor:
        """After each of `tokens`, as [tokens, vocabulary]."""
        return to_torch(self.after(tokens).logits).float()

    @cached_property
    def tensors(self) -> dict[Slot, Tensor]:
        return {slot: to_torch(array) for slot, array in self.loaded.layout.extract(self.cache).items()}

    def is_finite(self) -> bool:
        return all(tensor.isfinite().all() for tensor in self.tensors.values())


@dataclass(frozen=True)
class LiveSnapshot(Snapshot):
    """With the cache itself, whose offsets and subclasses may change what the model makes of the tensors."""

    state: State | None = None


def _largest_gaps(first: State, second: State) -> dict[str, float]:
    gaps: dict[str, float] = {}
    for slot, tensor in first.tensors.items():
        name, other = f"{slot.layer}/{slot.kind if slot.is_linear else 'kv'}", second.tensors[slot]
        gaps[name] = max(gaps.get(name, SAME), float(distances(tensor, other.to(tensor.dtype))))

    # Quantised entries can differ and still dequantise alike, as when only their scales were zeroed.
    others = caches.kv_layers(second.cache)
    for number, layer in caches.kv_layers(first.cache).items():
        if gaps.get(f"{number}/kv") == SAME:
            own, other_parts = (list(map(to_torch, kv.stored_entries(one))) for one in (layer, others[number]))
            if len(own) != len(other_parts) or any(
                one.dtype != two.dtype or distances(one, two) != SAME for one, two in zip(own, other_parts, strict=True)
            ):
                gaps[f"{number}/kv"] = 0.0
    return {name: gap for name, gap in gaps.items() if gap != SAME}


def difference(first: State, second: State, logits: tuple[Tensor, Tensor] | None = None) -> Difference:
    """Compare every bit of two contexts, and of their `logits` if those are given."""
    state = _largest_gaps(first, second)
    gap = float(distances(*(torch.atleast_2d(one) for one in logits))) if logits else SAME
    attributes = first.trace.remainder.differences(second.trace.remainder)
    attributes += ["next_position"] * (first.next_position != second.next_position)
    return Difference(
        identical=gap == SAME and not state and not attributes,
        logits=max(gap, 0),
        state=state,
        storage=bool(attributes),
        attributes=attributes,
    )
