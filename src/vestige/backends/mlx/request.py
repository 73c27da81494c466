"""What a user's redaction is given under mlx-lm."""

from collections.abc import Iterable, Sequence
from itertools import compress
from typing import Any

import mlx.core as mx

from vestige.backends.mlx import cache as caches
from vestige.backends.mlx import kv
from vestige.backends.mlx.arrays import Array
from vestige.backends.mlx.cache import Cache
from vestige.backends.mlx.model import LoadedModel
from vestige.core.request import BaseRequest, token_list
from vestige.core.state import Slot
from vestige.errors import VestigeError


class Request(BaseRequest):
    """One context to redact. `model` and `cache` are mlx-lm's own."""

    def __init__(
        self,
        loaded: LoadedModel,
        cache: Cache,
        input_ids: list[int],
        spans: range | Sequence[range],
        saved: Any = None,
        tokenizer: Any = None,
    ) -> None:
        super().__init__(input_ids, spans, saved, tokenizer)
        self.model, self.cache = loaded.model, cache
        self.input_ids = mx.array([input_ids], dtype=mx.int32)
        self.attention_layers = loaded.layout.attention_layers
        self.linear_layers = loaded.layout.linear_layers
        self._loaded, self._is_pinned = loaded, False
        self._indices: dict[int, list[int]] | None = {}
        """For each layer that has lost entries, the index into `input_ids` of the others. None once that is unknown."""

    @property
    def next_position(self) -> int:
        """The position of the next token: the cache's own `offset`, as in mlx-lm, until it is set."""
        offset = None if self._is_pinned else caches.offset_of(self.cache)
        return self._position if offset is None else offset

    @next_position.setter
    def next_position(self, position: int) -> None:
        self._position, self._is_pinned = position, True

    def make_cache(self) -> Cache:
        """mlx-lm's `make_prompt_cache`, with the audit's `max_kv_size`. `read` applies its `kv_bits`."""
        return self._loaded.make_cache()

    def read(self, ids: Array | Sequence[int]) -> None:
        """Prefill more tokens from `next_position`, and move that on. For a redaction that replays."""
        if tokens := token_list(ids):
            position = self._checked_position() if self._is_pinned else None
            self._loaded.feed(tokens, self.cache, position, logits=False)
            self._indices = None
            if position is not None:
                self._position = position + len(tokens)

    def _kv_layer(self, layer: int) -> kv.KvLayer:
        if layer not in self.attention_layers:
            raise VestigeError(f"layer {layer} holds no KV entries. The attention layers: {self.attention_layers}")
        return caches.kv_layers(self.cache)[layer]

    def _pin_position(self) -> None:
        """Before a helper changes `offset`."""
        self.next_position = self.next_position

    def set_kv(self, layer: int, keys: Array, values: Array) -> None:
        """Replace the layer's entries. `next_position` stays."""
        self._pin_position()
        if keys.shape[2] != len(kv.live_indices(self._kv_layer(layer))):
            self._indices = None
        kv.set_entries(self._kv_layer(layer), keys, values)

    def drop_rows(self, tokens: Iterable[int], layers: Iterable[int] | None = None) -> None:
        """Remove the KV entries of these indices or ranges, into fresh buffers. Positions keep their gap."""
        unwanted = set(token_list(tokens))
        self._pin_position()
        for number in self.attention_layers if layers is None else layers:
            layer = self._kv_layer(number)
            held = (self._indices or {}).get(number, kv.in_window(layer, range(layer.offset)))
            if self._indices is None or len(held) != len(kv.live_indices(layer)):
                raise VestigeError("`drop_rows` cannot follow `read` or a direct edit of the cache: drop first")
            wanted = [index not in unwanted for index in held]
            kv.keep_entries(layer, wanted)
            self._indices[number] = list(compress(held, wanted))

    def hide_rows(self, tokens: Iterable[int], layers: Iterable[int] | None = None) -> None:
        raise VestigeError("mlx-lm's caches cannot hide entries: use `drop_rows`, or a subclass with its own mask")

    def linear_state(self, layer: int) -> dict[str, Array]:
        """The layer's live `conv` and `recurrent` arrays (and `conv1`, ... if it has more), to change in place."""
        if layer not in self.linear_layers:
            raise VestigeError(f"layer {layer} holds no linear state. These do: {self.linear_layers}")
        arrays, places = caches.linear_layers(self.cache)[layer], self._loaded.layout.places
        return {f"{slot.kind}{slot.part or ''}": arrays[place] for slot, place in places.items() if slot.layer == layer}

    def kv(self, layer: int) -> tuple[Array, Array]:
        """Copies of the layer's live keys and values, each [1, heads, entries, size], oldest first and dequantised."""
        blank = self._loaded.layout.blank
        return kv.entries(self._kv_layer(layer)) or (blank[Slot(layer, "keys")], blank[Slot(layer, "values")])
