"""One forward call on a `State`: either extending its contexts, or trying branches and keeping nothing."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from vestige.backends.transformers import attention
from vestige.backends.transformers.attention import Exchange, Pending, visibility
from vestige.backends.transformers.fused.delta import DeltaState
from vestige.backends.transformers.fused.fusion import Fusion
from vestige.backends.transformers.state import State
from vestige.core.state import Slot
from vestige.errors import UnsupportedModelError


class _DeepEnough(Exception):
    """Ends a forward call once it has filled every layer that its state has."""


class _LinearStore:
    """The linear state of some contexts, copied out a layer at a time: all at once is 148 MiB a context at 27B."""

    def __init__(self, state: State, chosen: Tensor | None, *, discards: bool) -> None:
        self.linear, self.chosen, self.discards = state.linear, chosen, discards
        self.out: dict[Slot, Tensor] = {}
        self.unwritten: set[Slot] | None = None
        if state.is_shallow:
            self.unwritten = {slot for slot in state.linear if slot.kind == "recurrent"}
            self.unwritten |= {Slot(layer, "keys") for layer in state.kv}

    def written(self, slot: Slot) -> None:
        if self.unwritten is not None:
            self.unwritten.discard(slot)
            if not self.unwritten:
                raise _DeepEnough

    def in_place(self, layer: int) -> DeltaState:
        conv, recurrent = self.linear[Slot(layer, "conv")], self.linear[Slot(layer, "recurrent")]
        return DeltaState(
            conv, recurrent, None if self.chosen is None else self.chosen.to(conv.device), not self.discards
        )

    def __getitem__(self, slot: Slot) -> Tensor:
        if self.chosen is None:
            return self.linear[slot]
        if slot not in self.out:
            if any(other.layer != slot.layer for other in self.out):
                self.put_back()
            self.out[slot] = self.linear[slot].index_select(0, self.chosen.to(self.linear[slot].device))
        return self.out[slot]

    def __setitem__(self, slot: Slot, tensor: Tensor) -> None:
        self[slot].copy_(tensor)

    def put_back(self) -> None:
        if self.chosen is not None and not self.discards:
            for slot, tensor in self.out.items():
                self.linear[slot].index_copy_(0, self.chosen.to(tensor.device), tensor)
        self.out.clear()


def _run(
    fusion: Fusion,
    ids: Tensor,
    positions: Tensor,
    store: _LinearStore,
    offer: Callable[..., tuple[Pending, Tensor]],
) -> tuple[Tensor, Exchange]:
    exchange, loaded = Exchange(), fusion.loaded

    def require_taken() -> None:
        if exchange.pending is not None:
            raise UnsupportedModelError(
                f"{type(loaded.model).__name__} does not use transformers' AttentionInterface, "
                "so KV entries cannot be hidden from it"
            )

    def on_kv(layer: int, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        require_taken()
        exchange.pending, values = offer(layer, keys, values)
        store.written(Slot(layer, "keys"))
        return exchange.pending.keys, values

    token = attention.exchange.set(exchange)
    try:
        with loaded.attention(attention.IMPLEMENTATION), fusion.active(store):
            logits = loaded.call(ids, positions, loaded.layout.pass_through(store, on_kv), every=store.discards)
        require_taken()
    except _DeepEnough:
        logits = torch.zeros(len(ids), 1, 0, device=ids.device)
    finally:
        attention.exchange.reset(token)
    store.put_back()
    return logits, exchange


def extend(
    fusion: Fusion,
    state: State,
    ids: Tensor,
    positions: Tensor,
    columns: Tensor,
    width: int,
    chosen: Tensor | None = None,
) -> tuple[Tensor, Exchange]:
    """Prefill `ids` into the empty `columns` of all contexts, or of those `chosen`. Returns the last logits.

    Mutates the state's tensors. `width` bounds the columns in use.
    """

    def offer(layer: int, keys: Tensor, values: Tensor) -> tuple[Pending, Tensor]:
        kv, at, queries = state.kv[layer], columns.to(keys.device), positions.to(keys.device)
        # Layers may hold different numbers of entries, so columns count from the end.
        spare = state.width - kv.keys.shape[2]
        at, end = at - spare if spare else at, width - spare
        if chosen is None:
            for held, new, axis in ((kv.keys, keys, 2), (kv.values, values, 2), (kv.positions, queries, 1)):
                held.index_copy_(axis, at, new.to(held.dtype))
        else:
            which = chosen.to(keys.device)[:, None]
            kv.keys[which, :, at], kv.values[which, :, at] = keys.transpose(1, 2), values.transpose(1, 2)
            kv.positions[which, at] = queries
            kv = kv.take(which[:, 0])
        visible = visibility(kv.positions[:, :end], kv.hidden, queries, fusion.loaded.layout.windows[layer])
        return Pending(visible, kv.keys[:, :, :end]), kv.values[:, :, :end]

    logits, exchange = _run(fusion, ids, positions, _LinearStore(state, chosen, discards=False), offer)
    return logits[:, 0], exchange


def branch(fusion: Fusion, state: State, chosen: Tensor, ids: Tensor, *, share: bool) -> Tensor:
    """Logits at every token of `ids`, [contexts, branches, tokens], after the `chosen`. Mutates nothing.

    With `share`, a context's branches attend to one copy of its KV entries.
    """
    contexts, branches, tokens = ids.shape
    starts = torch.tensor(state.next_positions, device=ids.device)[chosen]
    positions = starts[:, None] + torch.arange(tokens, device=ids.device)

    def offer(layer: int, keys: Tensor, values: Tensor) -> tuple[Pending, Tensor]:
        kv, queries, window = (
            state.kv[layer].take(chosen),
            positions.to(keys.device),
            fusion.loaded.layout.windows[layer],
        )
        past, own = (visibility(held, kv.hidden, queries, window) for held in (kv.positions, queries))
        if share:
            apart = torch.eye(branches, dtype=torch.bool, device=keys.device)
            own = (own[:, None, :, None] & apart[:, None, :, None]).reshape(contexts, branches * tokens, -1)
            return Pending(torch.cat([past.repeat(1, branches, 1), own], 2), keys, kv), values
        keys, values = (
            torch.cat([held.repeat_interleave(branches, 0), new], 2)
            for held, new in ((kv.keys, keys), (kv.values, values))
        )
        return Pending(torch.cat([past, own], 2).repeat_interleave(branches, 0), keys), values

    store = _LinearStore(state, chosen.repeat_interleave(branches), discards=True)
    logits, _ = _run(fusion, ids.flatten(0, 1), positions.repeat_interleave(branches, 0), store, offer)
    return torch.unflatten(logits, 0, (contexts, branches))
