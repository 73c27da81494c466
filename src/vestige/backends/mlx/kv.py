"""mlx-lm's three kinds of KV cache for one layer: plain, quantised and rotating."""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx
from mlx.utils import tree_map
from mlx_lm.models.cache import KVCache, QuantizedKVCache, RotatingKVCache

from vestige.backends.mlx.arrays import Array

KINDS = (KVCache, QuantizedKVCache, RotatingKVCache)
KvLayer = Any


def buffers(layer: KvLayer) -> list[Array]:
    """Keys and values as they are stored, [batch, heads, capacity, size]. Quantised ones are three arrays each."""
    if layer.keys is None:
        return []
    return [*layer.keys, *layer.values] if isinstance(layer, QuantizedKVCache) else [layer.keys, layer.values]


def window(layer: KvLayer) -> int | None:
    return layer.max_size if isinstance(layer, RotatingKVCache) else None


def in_window(layer: KvLayer, oldest_first: Sequence[int]) -> list[int]:
    """Those that the next token can attend to. It takes the window's last place itself."""
    excess = len(oldest_first) - (window(layer) or len(oldest_first) + 1) + 1
    return [*oldest_first[: layer.keep], *oldest_first[layer.keep + excess :]] if excess > 0 else list(oldest_first)


def live_indices(layer: KvLayer) -> list[int]:
    """Where the entries that the next token attends to lie in the buffers, oldest first."""
    if layer.keys is None:
        return []
    if not isinstance(layer, RotatingKVCache):
        return list(range(layer.offset))
    capacity, cursor = layer.keys.shape[2], layer._idx
    if cursor != capacity and cursor < layer.offset:
        return in_window(layer, [*range(layer.keep), *range(cursor, capacity), *range(layer.keep, cursor)])
    return in_window(layer, range(cursor))


def _taken(stored: Any, indices: list[int]) -> Any:
    chosen = mx.array(indices, dtype=mx.int32)
    return tree_map(lambda array: mx.take(array, chosen, axis=2), stored)


def entries(layer: KvLayer) -> tuple[Array, Array] | None:
    """Copies of the live keys and values, dequantised. None if there are none."""
    if not (indices := live_indices(layer)):
        return None
    keys, values = _taken((layer.keys, layer.values), indices)
    if isinstance(layer, QuantizedKVCache):
        keys, values = (
            mx.dequantize(packed, scales, biases, layer.group_size, layer.bits)
            for packed, scales, biases in (keys, values)
        )
    return keys, values


def _store(layer: KvLayer, keys: Any, values: Any, count: int) -> None:
    layer.keys, layer.values = (keys, values) if count else (None, None)
    layer.offset = count
    if isinstance(layer, RotatingKVCache):
        layer._idx = count


def set_entries(layer: KvLayer, keys: Array, values: Array) -> None:
    """The layer's `offset` becomes their number."""
    count = keys.shape[2]
    if count and isinstance(layer, QuantizedKVCache):
        keys, values = (list(mx.quantize(one, group_size=layer.group_size, bits=layer.bits)) for one in (keys, values))
    _store(layer, keys, values, count)


def wind_on(layer: KvLayer, position: int) -> None:
    """Let a rotating layer that `set_entries` has filled count the tokens that have left its window."""
    if window(layer) == layer.offset + 1 and 0 < layer.offset < position:
        # mlx-lm's full buffer also has the entry that the next token overwrites.
        layer.keys, layer.values = (
            mx.concatenate([one[:, :, : layer.keep], mx.zeros_like(one[:, :, :1]), one[:, :, layer.keep :]], 2)
            for one in (layer.keys, layer.values)
        )
        layer.offset, layer._idx = position, layer.max_size


def keep_entries(layer: KvLayer, wanted: Sequence[bool]) -> None:
    """Copy some of the live entries into fresh buffers. The layer's `offset` becomes their number."""
    indices = [index for index, is_wanted in zip(live_indices(layer), wanted, strict=True) if is_wanted]
    keys, values = _taken((layer.keys, layer.values), indices) if indices else (None, None)
    _store(layer, keys, values, len(indices))


class Positioned:
    """Stands in for a layer during one call, so that the new tokens get a position of our choice.

    mlx-lm uses `offset` both as the number of entries and as the next position. They part once entries are evicted.
    """

    def __init__(self, layer: KvLayer, position: int) -> None:
        self._layer, self._gap = layer, position - layer.offset

    @property
    def offset(self) -> int:
        return int(self._layer.offset + self._gap)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)
