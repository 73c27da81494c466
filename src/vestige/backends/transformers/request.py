"""What a user's redaction is given."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from vestige.backends.transformers import cache as caches
from vestige.backends.transformers.cache import Cache
from vestige.backends.transformers.model import LoadedModel
from vestige.backends.transformers.state import NEVER, State
from vestige.checks.storage import remainder
from vestige.core.request import BaseRequest, token_list
from vestige.core.state import Slot, Trace
from vestige.errors import VestigeError

_NOT_IN_INPUT = -1


def _keys_of(cache: Cache, only_layer: int | None = None) -> list[tuple[Slot, Tensor]]:
    tensors = caches.tensors_of(cache, only_layer=only_layer) if hasattr(cache, "layers") else {}
    return [(slot, tensor) for slot, tensor in tensors.items() if slot.kind == "keys" and tensor.ndim == 4]


class Request(BaseRequest):
    """One context to redact. The helpers act on `cache`, alike on every transformers version."""

    def __init__(
        self,
        loaded: LoadedModel,
        cache: Cache,
        input_ids: list[int],
        span: range | Sequence[range],
        saved: Any = None,
        tokenizer: Any = None,
    ) -> None:
        super().__init__(input_ids, span, saved, tokenizer)
        self.model = loaded.model
        self.input_ids = torch.tensor([input_ids], dtype=torch.long, device=loaded.device)
        self.attention_layers = loaded.layout.attention_layers
        self.linear_layers = loaded.layout.linear_layers
        self._loaded, self._cache = loaded, cache
        self._indices: dict[int, list[int]] = {}
        """For each layer that a helper has touched, the index into `input_ids` of each KV entry."""
        self._hidden: dict[int, Tensor] = {}

    @property
    def cache(self) -> Cache:
        """A transformers cache of batch 1, and this context's own. `prepare` sees it before it reads the span."""
        return self._cache

    @cache.setter
    def cache(self, cache: Cache) -> None:
        if cache is not self._cache:
            # A copy of a cache with hidden entries must keep them hidden.
            held = {slot.layer: tensor.shape[-2] for slot, tensor in _keys_of(cache)}
            self._hidden = {layer: mask for layer, mask in self._hidden.items() if len(mask) == held.get(layer)}
            self._indices = {layer: known for layer, known in self._indices.items() if len(known) == held.get(layer)}
        self._cache = cache

    def kv(self, layer: int) -> tuple[Tensor, Tensor]:
        """The layer's live keys and values, each [1, heads, entries, size]."""
        tensors = caches.tensors_of(self.cache, only_layer=layer)
        if Slot(layer, "keys") not in tensors:
            raise VestigeError(
                f"layer {layer} holds no KV entries. The attention layers: {list(self.attention_layers)}"
            )
        return tensors[Slot(layer, "keys")], tensors[Slot(layer, "values")]

    def set_kv(self, layer: int, keys: Tensor, values: Tensor) -> None:
        self.kv(layer)
        caches.set_kv(self.cache, layer, keys, values)

    def linear_state(self, layer: int) -> dict[str, Tensor]:
        """The layer's live `conv` and `recurrent` tensors (and `conv1`, ... if it has more), to change in place."""
        if layer not in self.linear_layers:
            raise VestigeError(f"layer {layer} holds no linear state. These do: {list(self.linear_layers)}")
        own = caches.tensors_of(self.cache, only_layer=layer).items()
        return {f"{slot.kind}{slot.part or ''}": tensor for slot, tensor in own if slot.is_linear}

    def _entry_count(self, layer: int) -> int:
        return next((keys.shape[2] for _, keys in _keys_of(self.cache, layer)), 0)

    def _in_window(self, layer: int, indices: Sequence[int]) -> list[int]:
        window = self._loaded.layout.windows[layer]
        if not window:
            return list(indices)
        # A static layer, or one that records its past, holds more than the next token can see.
        return list(indices[max(0, len(indices) - max(window - 1, self._entry_count(layer))) :])

    def _known_indices(self, layer: int) -> list[int]:
        """Raises if the layer's entries were changed in a way that cannot be followed."""
        count = self._entry_count(layer)
        known = self._indices.get(layer, self._in_window(layer, range(len(self._tokens))))
        # A checkpoint, or a cache that was cut back, ends at `next_position`.
        restored = self._in_window(layer, range(self.next_position))
        rewound = self.next_position < len(self._tokens) and layer not in self._indices
        for indices in (restored, known) if rewound else (known, restored):
            if len(indices) == count:
                return indices
        raise VestigeError(
            f"layer {layer} has {count} KV entries, expected {len(known)}: "
            "`drop_rows` and `hide_rows` cannot follow a direct edit of the cache"
        )

    def _entries_of(self, layer: int, tokens: Iterable[int]) -> Tensor:
        """Which of the layer's KV entries stand for these indices of `input_ids`."""
        device, wanted = self.kv(layer)[0].device, set(map(int, tokens))
        self._indices[layer] = self._known_indices(layer)
        return torch.tensor([index in wanted for index in self._indices[layer]], dtype=torch.bool, device=device)

    def _align(self, tokens: list[int], held: list[int]) -> list[int]:
        """The indices into `input_ids` that `tokens` stand for, when they are read after the entries `held`."""
        start = max(held, default=-1) + 1
        onward = range(start, len(self._tokens))
        kept = [index for index in onward if not any(index in span for span in self.spans)]
        for indices in (kept[: len(tokens)], list(onward[: len(tokens)])):
            if [self._tokens[index] for index in indices] == tokens:
                return indices
        # Otherwise kept text stands at the two ends, and a placeholder between them.
        span = self.spans[0]
        before = [index for index in kept if index < span.start]
        after = kept[len(before) :]
        if [self._tokens[index] for index in before] != tokens[: len(before)] or start >= span.stop:
            return [_NOT_IN_INPUT] * len(tokens)
        if [self._tokens[index] for index in after] != tokens[max(len(before), len(tokens) - len(after)) :]:
            after = []
        return [*before, *[span.start] * (len(tokens) - len(before) - len(after)), *after]

    def hide_rows(self, tokens: Iterable[int], layers: Iterable[int] | None = None) -> None:
        """Keep the question from attending to these tokens. Their KV entries stay in the cache."""
        tokens = token_list(tokens)
        for layer in self.attention_layers if layers is None else layers:
            self._hidden[layer] = self._entries_of(layer, tokens) | self._hidden.get(layer, False)

    def drop_rows(self, tokens: Iterable[int], layers: Iterable[int] | None = None) -> None:
        """Remove the KV entries of these indices or ranges, into fresh storage. Positions keep their gap."""
        tokens = token_list(tokens)
        for layer in self.attention_layers if layers is None else layers:
            gone = self._entries_of(layer, tokens)
            if self._loaded.layout.windows[layer]:
                # Closing the gap would pull older entries back into the window, so they are blanked and hidden.
                self.set_kv(layer, *(tensor.masked_fill(gone[:, None], 0) for tensor in self.kv(layer)))
                self.hide_rows(tokens, [layer])
                continue
            self._loaded.layout.keep_entries(self.cache, layer, ~gone)
            self._indices[layer] = list(compress(self._indices[layer], (~gone).tolist()))
            if layer in self._hidden:
                self._hidden[layer] = self._hidden[layer][~gone]

    def read(self, ids: Tensor | Sequence[int]) -> None:
        """Prefill more tokens from `next_position`, and move that on. For a redaction that replays."""
        if any(mask.any() for mask in self._hidden.values()):
            raise VestigeError("read() cannot honour hidden KV entries: read first, or drop them")
        tokens = token_list(ids)
        if not tokens:
            return
        followed = {}
        for layer in self.attention_layers:
            with suppress(VestigeError):  # Only a later `drop_rows` needs to know.
                held = self._known_indices(layer)
                followed[layer] = self._in_window(layer, held + self._align(tokens, held))
        self._loaded.feed(tokens, self._checked_position(), self.cache)
        self._indices, self._hidden = followed, {}
        self.next_position += len(tokens)

    def _as_state(self, *, traced: bool = True) -> State:
        tensors = self._loaded.layout.extract(self.cache)
        state = State.of(tensors, self._checked_position())
        for layer, hidden in self._hidden.items():
            if len(hidden) != state.kv[layer].keys.shape[2]:
                raise VestigeError(f"layer {layer}: KV entries were added or removed after some were hidden")
            state.kv[layer].positions[0, hidden] = NEVER
        held = {tuple((state.kv[layer].positions[0] != NEVER).tolist()) for layer in self._loaded.layout.indexers}
        if len(held) > 1:
            raise VestigeError(
                "the layers with a sparse-attention indexer share one mask, so they must keep the same entries"
            )
        replacement = self._declared()
        if not traced:
            return state
        skip = [self._loaded, self.model, self.tokenizer]
        rest = remainder(self.cache, tensors.values(), skip, self._loaded.layout.attributes)
        return replace(state, traces=(Trace(rest, replacement=replacement),))
