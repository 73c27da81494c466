"""Finds what a prompt cache holds but the model does not read: trimmed entries, memory behind slices, attributes."""

import copy
import ctypes
from collections.abc import Iterable
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_lm.models.cache import QuantizedKVCache
from torch import Tensor

from vestige.backends.mlx import cache as caches
from vestige.backends.mlx import kv
from vestige.backends.mlx.arrays import Array, from_raw, raw_view
from vestige.backends.mlx.cache import Cache, Layout
from vestige.core.state import Remainder
from vestige.engine.storage import digested

_MODEL_STATE = ("offset", "_idx", "keep", "max_size", "bits", "group_size", "cache", "lengths", "left_padding")


def _addresses(view: np.ndarray[Any, Any]) -> range:
    """From the array's first byte to its last, with whatever lies between its rows."""
    reaches = [(size - 1) * stride for size, stride in zip(view.shape, view.strides, strict=True)]
    low, high = sum(min(0, reach) for reach in reaches), sum(max(0, reach) for reach in reaches)
    return range(view.ctypes.data + low, view.ctypes.data + high + view.itemsize)


def _named_layers(cache: Cache) -> dict[str, object]:
    def name(number: int, part: object) -> str:
        return f"cache[{number}]" + ("" if part is cache[number] else f"[{list(cache[number].caches).index(part)}]")

    return {name(number, part): part for number, part in caches.parts(cache)}


class Leftovers:
    """A slice keeps its parent's memory, and mlx does not say how much that is. So the parents are remembered."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self._parents: dict[int, Array] = {}

    def watch(self, cache: Cache) -> None:
        """Follow the cache's arrays, also through later writes in place."""
        self._parents |= {id(array): array for array in caches.arrays_in(cache)}

    def watch_as_it_is(self, cache: Cache) -> None:
        """Also keep the memory that they have now, which a write in place would let go."""
        self.watch(cache)
        self._parents |= {id(array): array for array in map(copy.copy, caches.arrays_in(cache))}

    def _read_parts(self, cache: Cache) -> dict[int, Any]:
        """For each array that the model reads, the index of the part that it reads."""
        attention, linear = caches.kv_layers(cache), caches.linear_layers(cache)
        found: dict[int, Any] = {id(linear[slot.layer][place]): ... for slot, place in self.layout.places.items()}
        for layer in map(attention.__getitem__, self.layout.attention_layers):
            # Quantised entries can differ and still dequantise alike, as when only their scales were zeroed.
            if not isinstance(layer, QuantizedKVCache):
                found |= dict.fromkeys(map(id, kv.buffers(layer)), np.s_[:, :, kv.live_indices(layer)])
        return found

    def of(self, cache: Cache, skip: Iterable[object]) -> Remainder:
        read = self._read_parts(cache)
        parents = [raw_view(array) for array in self._parents.values() if array.size]
        extents = list(map(_addresses, parents))

        def unread(value: Any) -> Tensor | None:
            if not isinstance(value, mx.array) or not value.size:
                return None
            view = raw_view(value)
            own = _addresses(view)
            shared = [own, *(extent for extent in extents if own.start in extent)]
            start, stop = min(extent.start for extent in shared), max(extent.stop for extent in shared)
            memory = np.frombuffer(bytearray(ctypes.string_at(start, stop - start)), np.uint8)
            if id(value) in read:
                np.ndarray(view.shape, view.dtype, memory, view.ctypes.data - start, view.strides)[read[id(value)]] = 0
            return from_raw(memory[: len(memory) - len(memory) % view.itemsize].view(view.dtype), value)

        return digested(cache, _named_layers(cache), skip, unread, _MODEL_STATE, lambda one: isinstance(one, mx.array))
