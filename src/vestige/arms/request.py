"""What a user's redaction is given."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from vestige.engine import cache as caches
from vestige.engine.cache import Cache, Slot
from vestige.engine.host import Host
from vestige.engine.state import NEVER, State
from vestige.engine.storage import remainder
from vestige.errors import VestigeError


class Request:
    """One context to redact. The helpers act on `cache`, alike on every transformers version."""

    def __init__(self, host: Host, cache: Cache, input_ids: list[int], span: range, saved: Any = None) -> None:
        self.model = host.model
        self.cache = cache
        """A transformers cache of batch 1, and this context's own. `prepare` sees it before it reads the span."""
        self.input_ids = torch.tensor([input_ids], dtype=torch.long, device=host.device)
        self.span = span
        self.next_position = len(input_ids)
        """The position of the question's first token. Lower it if positions close up."""
        self.saved = saved
        """What `prepare` returned."""
        self.attention_layers = host.layout.attention_layers
        self.linear_layers = host.layout.linear_layers
        self._host = host
        self._tokens: dict[int, Tensor] = {}
        self._hidden: dict[int, Tensor] = {}

    def kv(self, layer: int) -> tuple[Tensor, Tensor]:
        """The layer's live keys and values, each [1, heads, rows, size]."""
        tensors = caches.tensors_of(self.cache)
        if Slot(layer, "keys") not in tensors:
            raise VestigeError(f"layer {layer} holds no KV rows. The attention layers: {list(self.attention_layers)}")
        return tensors[Slot(layer, "keys")], tensors[Slot(layer, "values")]

    def set_kv(self, layer: int, keys: Tensor, values: Tensor) -> None:
        self.kv(layer)
        caches.set_kv(self.cache, layer, keys, values)

    def linear_state(self, layer: int) -> dict[str, Tensor]:
        """The layer's live `conv` and `recurrent` tensors (and `conv1`, ... if it has more), to change in place."""
        if layer not in self.linear_layers:
            raise VestigeError(f"layer {layer} holds no linear state. These do: {list(self.linear_layers)}")
        own = ((slot, tensor) for slot, tensor in caches.tensors_of(self.cache).items() if slot.layer == layer)
        return {f"{slot.kind}{slot.part or ''}": tensor for slot, tensor in own if slot.is_linear}

    def _rows_of(self, layer: int, tokens: Iterable[int]) -> Tensor:
        """Which of the layer's rows stand for these indices of `input_ids`."""
        keys, total = self.kv(layer)[0], self.input_ids.shape[1]
        first = max(0, total - (self._host.layout.windows[layer] or NEVER) + 1)
        held = self._tokens.setdefault(layer, torch.arange(first, total, device=keys.device))
        if len(held) != keys.shape[2]:
            raise VestigeError(f"layer {layer}: rows were added or removed without the helpers, which lose track")
        return torch.isin(held, torch.tensor(list(tokens), dtype=torch.long, device=keys.device))

    def hide_rows(self, tokens: Iterable[int], layers: Iterable[int] | None = None) -> None:
        """Keep the question from attending to these tokens. Their rows stay in the cache."""
        tokens = list(tokens)
        for layer in self.attention_layers if layers is None else layers:
            self._hidden[layer] = self._rows_of(layer, tokens) | self._hidden.get(layer, False)

    def drop_rows(self, tokens: Iterable[int], layers: Iterable[int] | None = None) -> None:
        """Remove these tokens' KV rows, into fresh storage. Positions keep their gap."""
        tokens = list(tokens)
        for layer in self.attention_layers if layers is None else layers:
            gone = self._rows_of(layer, tokens)
            if self._host.layout.windows[layer]:
                # Closing the gap would pull older rows back into the window, so they are blanked and hidden.
                self.set_kv(layer, *(tensor.masked_fill(gone[:, None], 0) for tensor in self.kv(layer)))
                self.hide_rows(tokens, [layer])
                continue
            self.set_kv(layer, *(tensor[:, :, ~gone] for tensor in self.kv(layer)))
            for per_row in (self._tokens, self._hidden):
                if layer in per_row:
                    per_row[layer] = per_row[layer][~gone]

    def read(self, ids: Tensor) -> None:
        """Run the model on more tokens from `next_position`, and move that on. For a redaction that replays."""
        if self._hidden:
            raise VestigeError("read() cannot honour hidden rows: read first, or drop them")
        if tokens := ids.flatten().tolist():
            self._host.feed(tokens, self.next_position, self.cache)
            self.next_position += len(tokens)

    def _as_state(self) -> State:
        if not isinstance(self.next_position, int) or not 0 <= self.next_position < NEVER // 2:
            raise VestigeError(f"next_position is {self.next_position!r}, not a whole number from 0 up")
        tensors = self._host.layout.extract(self.cache)
        state = State.of(tensors, self.next_position)
        for layer, hidden in self._hidden.items():
            if len(hidden) != state.kv[layer].keys.shape[2]:
                raise VestigeError(f"layer {layer}: rows were added or removed after some were hidden")
            state.kv[layer].positions[0, hidden] = NEVER
        return replace(state, remainder=(remainder(self.cache, tensors.values(), [self._host, self.model]),))
