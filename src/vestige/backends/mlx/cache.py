"""mlx-lm's prompt cache: a list with one object for each layer that has state."""

from collections.abc import Iterator
from typing import Any, Literal

import mlx.core as mx
from mlx_lm.models.cache import ArraysCache, CacheList

from vestige.backends.mlx import kv
from vestige.backends.mlx.arrays import Array
from vestige.core.state import Slot
from vestige.errors import VestigeError

Cache = list[Any]


def parts(cache: Cache) -> Iterator[tuple[int, Any]]:
    """With their layer numbers. A layer with both attention and linear state has two, in a `CacheList`."""
    for number, layer in enumerate(cache):
        for part in layer.caches if isinstance(layer, CacheList) else (layer,):
            yield number, part


def kv_layers(cache: Cache) -> dict[int, kv.KvLayer]:
    return {number: part for number, part in parts(cache) if isinstance(part, kv.KINDS)}


def linear_layers(cache: Cache) -> dict[int, Any]:
    return {number: part for number, part in parts(cache) if isinstance(part, ArraysCache)}


def arrays_in(cache: Cache) -> list[Array]:
    linear = [array for layer in linear_layers(cache).values() for array in layer.cache if array is not None]
    return linear + [array for layer in kv_layers(cache).values() for array in kv.buffers(layer)]


def offset_of(cache: Cache) -> int | None:
    """The position that mlx-lm gives the next token. None without attention."""
    return next((layer.offset for layer in kv_layers(cache).values()), None)


def at_position(cache: Cache, position: int) -> Cache:
    """The same layers, for one call whose first token has this position."""

    def placed(layer: Any) -> Any:
        if isinstance(layer, CacheList):
            return CacheList(*map(placed, layer.caches))
        return kv.Positioned(layer, position) if isinstance(layer, kv.KINDS) and layer.offset != position else layer

    return list(map(placed, cache))


def require_known(cache: object) -> None:
    """State of another kind could hold the span unseen."""
    if not isinstance(cache, list | tuple):
        raise VestigeError(f"expected mlx-lm's prompt cache, a list of layers, not {type(cache).__name__}")
    found = list(parts(list(cache)))
    for number, part in found:
        if not isinstance(part, (*kv.KINDS, ArraysCache)):
            raise VestigeError(
                f"layer {number} of the cache is a {type(part).__name__}. "
                "vestige reads KVCache, QuantizedKVCache, RotatingKVCache, ArraysCache and their subclasses"
            )
    if len({(number, isinstance(part, ArraysCache)) for number, part in found}) < len(found):
        raise VestigeError("a layer has two caches of one kind, and vestige reads only one of each")


def _kind(before: Array, after: Array) -> Literal["conv", "recurrent"]:
    """mlx-lm does not name linear state. Conv state is the kind that one more token shifts by one place."""
    return "conv" if after.ndim == 3 and mx.array_equal(before[:, 1:], after[:, :-1]) else "recurrent"


class Layout:
    """Which state a model keeps, learned from its cache before and after one more token."""

    def __init__(self, before: Cache, after: Cache) -> None:
        self.size = len(after)
        self.windows = {number: kv.window(layer) for number, layer in kv_layers(after).items() if kv.buffers(layer)}
        self.blank: dict[Slot, Array] = {}
        """Each slot before any token: zeros, or no KV entries."""
        self.places: dict[Slot, int] = {}
        """Where each slot of linear state lies in its `ArraysCache`."""
        for number, layer in kv_layers(after).items():
            for slot, array in zip(
                (Slot(number, "keys"), Slot(number, "values")), kv.entries(layer) or (), strict=False
            ):
                self.blank[slot] = array[:, :, :0]
        for number, layer in linear_layers(after).items():
            earlier = linear_layers(before)[number].cache
            for place, array in enumerate(layer.cache):
                if array is not None:
                    kind = _kind(earlier[place], array)
                    slot = Slot(number, kind, sum(other[:2] == (number, kind) for other in self.places))
                    self.places[slot], self.blank[slot] = place, mx.zeros_like(array)
        self.attention_layers = list(self.windows)
        self.linear_layers = sorted({slot.layer for slot in self.places})

    def require_fit(self, cache: Cache) -> None:
        require_known(cache)
        if len(cache) != self.size:
            raise VestigeError(f"it has {len(cache)} layers, and the model's has {self.size}")
        for wanted, found, what in (
            (self.attention_layers, kv_layers(cache), "KV cache"),
            (self.linear_layers, linear_layers(cache), "ArraysCache"),
        ):
            if missing := [number for number in wanted if number not in found]:
                raise VestigeError(f"layer {missing[0]} has no {what}")
        for number, layer in kv_layers(cache).items():
            capacity = min((array.shape[2] for array in kv.buffers(layer)), default=0)
            needed = max(kv.live_indices(layer), default=-1) + 1 if capacity else layer.offset
            if layer.offset < 0 or needed > capacity:
                raise VestigeError(f"layer {number} has offset {layer.offset}, but room for {capacity} KV entries")
        for slot, array in self.extract(cache).items():
            expected = self.blank[slot].shape
            if not slot.is_linear:
                expected = (*expected[:2], array.shape[2], *expected[3:])
            if array.shape != expected:
                raise VestigeError(f"layer {slot.layer}: {slot.kind} has shape {array.shape}, expected {expected}")

    def extract(self, cache: Cache) -> dict[Slot, Array]:
        """All that the next token can read, in the order of the layers."""
        found, attention, linear = dict(self.blank), kv_layers(cache), linear_layers(cache)
        for number in self.attention_layers:
            if entries := kv.entries(attention[number]):
                found[Slot(number, "keys")], found[Slot(number, "values")] = entries
        for slot, place in self.places.items():
            if (array := linear[slot.layer][place]) is not None:
                found[slot] = array
        return dict(sorted(found.items()))

    def fill(self, empty: Cache, arrays: dict[Slot, Array]) -> Cache:
        attention, linear = kv_layers(empty), linear_layers(empty)
        for number in self.attention_layers:
            kv.set_entries(attention[number], arrays[Slot(number, "keys")], arrays[Slot(number, "values")])
        for slot, place in self.places.items():
            linear[slot.layer][place] = arrays[slot]
        return empty
