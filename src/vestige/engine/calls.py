"""One forward call on a `State`: either extending its contexts, or trying branches and keeping nothing."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from vestige.engine import attention
from vestige.engine.attention import Exchange, Pending, visibility
from vestige.engine.cache import Slot
from vestige.engine.host import Host
from vestige.engine.state import State
from vestige.errors import UnsupportedModelError


class _Rows:
    """Some rows of the linear state, copied out a layer at a time: all layers at once is 148 MiB a row at 27B."""

    def __init__(self, linear: dict[Slot, Tensor], rows: Tensor | None, *, discards: bool) -> None:
        self.linear, self.rows, self.discards = linear, rows, discards
        self.out: dict[Slot, Tensor] = {}

    def __getitem__(self, slot: Slot) -> Tensor:
        if self.rows is None:
            return self.linear[slot]
        if slot not in self.out:
            if any(other.layer != slot.layer for other in self.out):
                self.put_back()
            self.out[slot] = self.linear[slot].index_select(0, self.rows.to(self.linear[slot].device))
        return self.out[slot]

    def __setitem__(self, slot: Slot, tensor: Tensor) -> None:
        self[slot].copy_(tensor)

    def put_back(self) -> None:
        if self.rows is not None and not self.discards:
            for slot, tensor in self.out.items():
                self.linear[slot].index_copy_(0, self.rows.to(tensor.device), tensor)
        self.out.clear()


def _run(
    host: Host, ids: Tensor, positions: Tensor, store: _Rows, offer: Callable[..., tuple[Pending, Tensor]]
) -> tuple[Tensor, Exchange]:
    exchange = Exchange()

    def require_taken() -> None:
        if exchange.pending is not None:
            raise UnsupportedModelError(
                f"{type(host.model).__name__} does not use transformers' AttentionInterface, "
                "so rows cannot be hidden from it"
            )

    def on_kv(layer: int, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        require_taken()
        exchange.pending, values = offer(layer, keys, values)
        return exchange.pending.keys, values

    token = attention.exchange.set(exchange)
    try:
        with host.attention(attention.IMPLEMENTATION):
            logits = host.call(ids, positions, host.layout.wire(store, on_kv), every=store.discards)
    finally:
        attention.exchange.reset(token)
    require_taken()
    store.put_back()
    return logits, exchange


def extend(
    host: Host,
    state: State,
    ids: Tensor,
    positions: Tensor,
    columns: Tensor,
    width: int,
    rows: Tensor | None = None,
) -> tuple[Tensor, Exchange]:
    """Read `ids` into the empty `columns` of all contexts, or of `rows`, giving the last logits.

    Mutates the state's tensors. `width` bounds the columns in use.
    """

    def offer(layer: int, keys: Tensor, values: Tensor) -> tuple[Pending, Tensor]:
        kv, at, queries = state.kv[layer], columns.to(keys.device), positions.to(keys.device)
        # Layers may hold different numbers of rows, so columns count from the end.
        spare = state.width - kv.keys.shape[2]
        at, end = at - spare if spare else at, width - spare
        if rows is None:
            for held, new, axis in ((kv.keys, keys, 2), (kv.values, values, 2), (kv.positions, queries, 1)):
                held.index_copy_(axis, at, new.to(held.dtype))
        else:
            which = rows.to(keys.device)[:, None]
            kv.keys[which, :, at], kv.values[which, :, at] = keys.transpose(1, 2), values.transpose(1, 2)
            kv.positions[which, at] = queries
            kv = kv.take(which[:, 0])
        visible = visibility(kv.positions[:, :end], kv.hidden, queries, host.layout.windows[layer])
        return Pending(visible, kv.keys[:, :, :end]), kv.values[:, :, :end]

    logits, exchange = _run(host, ids, positions, _Rows(state.linear, rows, discards=False), offer)
    return logits[:, 0], exchange


def branch(host: Host, state: State, rows: Tensor, ids: Tensor, *, share: bool) -> Tensor:
    """Logits at every token of `ids`, [contexts, branches, tokens], read on from `rows`. Mutates nothing.

    With `share`, a context's branches attend to one copy of its KV rows.
    """
    contexts, branches, tokens = ids.shape
    starts = torch.tensor(state.next_positions, device=ids.device)[rows]
    positions = starts[:, None] + torch.arange(tokens, device=ids.device)

    def offer(layer: int, keys: Tensor, values: Tensor) -> tuple[Pending, Tensor]:
        kv, queries, window = (
            state.kv[layer].take(rows),
            positions.to(keys.device),
            host.layout.windows[layer],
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

    store = _Rows(state.linear, rows.repeat_interleave(branches), discards=True)
    logits, _ = _run(host, ids.flatten(0, 1), positions.repeat_interleave(branches, 0), store, offer)
    return torch.unflatten(logits, 0, (contexts, branches))
