"""One forward call on a `State`: either extending its contexts, or trying branches and keeping nothing."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from vestige.backends.transformers.batched import attention
from vestige.backends.transformers.batched.attention import Exchange, Pending, PendingKernel, visibility, visible_until
from vestige.backends.transformers.batched.state import KV, NEVER, State
from vestige.backends.transformers.kernels.delta import DeltaKernel, DeltaState, Sequences
from vestige.backends.transformers.kernels.entries import Entries
from vestige.backends.transformers.kernels.fusion import Fusion
from vestige.backends.transformers.model.indexer import IndexedCall
from vestige.backends.transformers.model.memory import sent_to
from vestige.core.state import Slot
from vestige.errors import UnsupportedModelError

Offer = Callable[[int, Tensor, Tensor], tuple[Pending | PendingKernel, Tensor]]
"""Given a layer's new keys and values: how the layer is to attend, and the values to hand back to it."""


class _DeepEnough(Exception):
    """Ends a forward call once it has filled every layer that its state has."""


class LinearRows:
    """The linear state of some contexts, copied out a layer at a time: all at once is 148 MiB a context at 27B."""

    def __init__(self, state: State, sequences: Sequences, *, stops_early: bool = False) -> None:
        self.linear, self.sequences, self.is_shallow = state.linear, sequences, state.is_shallow
        self.chosen, self.discards = sequences.index, not sequences.writes
        self.out: dict[Slot, Tensor] = {}
        self.unwritten: set[Slot] | None = None
        self.lent: set[Slot] = set()
        if state.is_shallow or stops_early:
            self.unwritten = {slot for slot in state.linear if slot.kind == "recurrent"}
            self.unwritten |= {Slot(layer, "keys") for layer in state.kv}

    def written(self, slot: Slot) -> None:
        if self.unwritten is not None:
            self.unwritten.discard(slot)
            if not self.unwritten:
                raise _DeepEnough

    def reach(self, layer: int) -> None:
        """Earlier layers are done. Some write in place and do not say so, as Mamba's step in transformers 5.17."""
        for slot in [slot for slot in self.lent if slot.layer < layer]:
            self.lent.remove(slot)
            self.written(slot)

    def advance(self, index: int, kernel: DeltaKernel, mixed: Tensor, decay: Tensor, strength: Tensor) -> Tensor:
        self.reach(index)
        conv, recurrent = Slot(index, "conv"), Slot(index, "recurrent")
        state = DeltaState(self.linear[conv], self.linear[recurrent], self.sequences, self.unwritten != {recurrent})
        read = kernel(mixed, decay, strength, state)
        self.written(recurrent)
        return read

    def __getitem__(self, slot: Slot) -> Tensor:
        if self.is_shallow:
            self.reach(slot.layer)
            self.lent.add(slot)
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


def _last_real_tokens(model: Any, lengths: Tensor | None) -> AbstractContextManager[object]:
    """For a while, the output layer is given only each sequence's last token before its padding."""
    if lengths is None:
        return nullcontext()

    def select(module: Any, args: tuple[Tensor]) -> Tensor:
        return args[0].take_along_dim((lengths.to(args[0].device) - 1)[:, None, None], 1)

    hook: AbstractContextManager[object] = model.get_output_embeddings().register_forward_pre_hook(select)
    return hook


def _window(fusion: Fusion, layer: int) -> tuple[int | None, bool]:
    return fusion.loaded.layout.windows[layer], layer in fusion.loaded.layout.chunked


def _indexed_columns(fusion: Fusion, state: State, chosen: Tensor | None) -> Tensor | None:
    """Which columns hold a KV entry in the layers that have an indexer. It is the same in all of them."""
    for layer in fusion.loaded.layout.indexers.keys() & state.kv.keys():
        held = state.kv[layer].positions != NEVER
        return held if chosen is None else held[chosen.to(held.device)]
    return None


def _entries(kv: KV, window: tuple[int | None, bool]) -> Entries:
    return Entries(kv.keys, kv.values, kv.positions, visible_until(kv.positions, kv.hidden, *window))


def run(
    fusion: Fusion, ids: Tensor, positions: Tensor, store: LinearRows, offer: Offer, indexed: IndexedCall | None = None
) -> tuple[Tensor, Exchange]:
    """Logits of every token if the store discards, and else of each sequence's last real one."""
    exchange, loaded, lengths = Exchange(positions, indexed), fusion.loaded, store.sequences.lengths
    if fusion.graphs and ids.numel() <= fusion.graphs.most_tokens and not store.is_shallow:
        every = fusion.graphs.replay(ids, positions, (store, offer))
        if lengths is not None:
            return every[torch.arange(len(ids), device=ids.device), lengths - 1][:, None], exchange
        return (every if store.discards else every[:, -1:]).clone(), exchange

    def require_taken() -> None:
        if exchange.pending is not None:
            raise UnsupportedModelError(
                f"{type(loaded.model).__name__} does not use transformers' AttentionInterface, "
                "so KV entries cannot be hidden from it"
            )

    def on_kv(layer: int, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        require_taken()
        store.reach(layer)
        written = partial(store.written, Slot(layer, "keys"))
        if indexed and (indexer := loaded.layout.indexers.get(layer)):
            exchange.pending, values = offer(layer, keys, pad(values, (0, indexer.channels(values.shape[1]))))
            indexed.lend(cache.layers[layer], layer, indexer, values, written)
            return exchange.pending.keys, loaded.layout.attended_values(layer, values)
        exchange.pending, values = offer(layer, keys, values)
        exchange.values = values
        written()
        return exchange.pending.keys, values

    cache, mask = loaded.layout.pass_through(store, on_kv), None
    if loaded.bias_extent:
        attention.size_for_bias(cache, loaded.bias_extent)
    if indexed:
        indexed.size(cache, ids.shape[1])
        mask = indexed.attention_mask
    token = attention.exchange.set(exchange)
    try:
        with loaded.attention(attention.IMPLEMENTATION), fusion.active(store), _last_real_tokens(loaded.model, lengths):
            logits = loaded.call(ids, positions, cache, every=store.discards or lengths is not None, mask=mask)
        require_taken()
    except _DeepEnough:
        logits = torch.zeros(len(ids), 1, 0, device=ids.device)
    finally:
        attention.exchange.reset(token)
        cache.layers.clear()  # They refer back to the cache, and would keep the state alive until a collection.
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
    lengths: Tensor | None = None,
    needs_logits: bool = True,
) -> tuple[Tensor, Exchange]:
    """Prefill `ids` into the empty `columns` of all contexts, or of those `chosen`. Returns the last logits.

    Mutates the state's tensors. `width` bounds the columns in use. With `lengths`, the rest of `ids` is padding.
    """
    sequences = Sequences(chosen, lengths)
    is_padding = None if lengths is None else torch.arange(ids.shape[1], device=ids.device) >= lengths[:, None]
    stored = positions if is_padding is None else positions.masked_fill(is_padding, NEVER)

    def offer(layer: int, keys: Tensor, values: Tensor) -> tuple[Pending | PendingKernel, Tensor]:
        kv, at, queries = state.kv[layer], columns.to(keys.device), positions.to(keys.device)
        if is_padding is not None:  # Padding has read the span too, and no arm would remove its entries.
            keys, values = (one.masked_fill(is_padding.to(one.device)[:, None, :, None], 0) for one in (keys, values))
        # Layers may hold different numbers of entries, so columns count from the end.
        spare = state.width - kv.keys.shape[2]
        at, end = at - spare if spare else at, width - spare
        if chosen is None:
            for held, new, axis in ((kv.keys, keys, 2), (kv.values, values, 2), (kv.positions, stored, 1)):
                held.index_copy_(axis, at, new.to(held))
        else:
            which = chosen.to(keys.device)[:, None]
            kv.keys[which, :, at], kv.values[which, :, at] = keys.transpose(1, 2), values.transpose(1, 2)
            kv.positions[which, at] = stored.to(keys.device)
        if kernel := fusion.attention:
            past, index = _entries(kv, _window(fusion, layer)), sequences.on(keys.device, *ids.shape)[0]
            later = kv.width - end
            return PendingKernel(
                keys, lambda query, scale: kernel(query, queries, past, index, None, scale, later)
            ), values
        kv = kv if chosen is None else kv.take(chosen)
        visible = visibility(kv.positions[:, :end], kv.hidden, queries, *_window(fusion, layer))
        return Pending(visible, kv.keys[:, :, :end], positions=kv.positions[:, :end]), kv.values[:, :, :end]

    def keep_indexer(layer: int, extra: Tensor) -> None:
        which = slice(None) if chosen is None else chosen.to(extra.device)
        state.kv[layer].values[which, :, : extra.shape[2], -extra.shape[3] :] = extra

    indexed = None
    if (held := _indexed_columns(fusion, state, chosen)) is not None:
        spare = state.width - held.shape[1]
        held = held[:, : width - spare]
        indexed = IndexedCall(held, held.index_fill(1, columns.to(held.device) - spare, True), keep_indexer)
    # Only a fused layer is known to have written all its linear state by the time that it says so.
    store = LinearRows(state, sequences, stops_early=not needs_logits and fusion.takes_padding)
    logits, exchange = run(fusion, ids, positions, store, offer, indexed)
    return logits[:, 0], exchange


def branch(fusion: Fusion, state: State, chosen: Tensor, ids: Tensor, *, share: bool) -> Tensor:
    """Logits at every token of `ids`, [contexts, branches, tokens], after the `chosen`. Mutates nothing.

    With `share`, a context's branches attend to one copy of its KV entries.
    """
    contexts, branches, tokens = ids.shape
    starts = sent_to(ids.device, state.next_positions)[chosen]
    positions = starts[:, None] + torch.arange(tokens, device=ids.device)
    index, at = chosen.repeat_interleave(branches), positions.repeat_interleave(branches, 0)

    def offer(layer: int, keys: Tensor, values: Tensor) -> tuple[Pending | PendingKernel, Tensor]:
        if kernel := fusion.attention:
            kv, window = state.kv[layer], _window(fusion, layer)
            held, new = _entries(kv, window), _entries(KV(keys, values, at, kv.hidden[index]), window)
            return PendingKernel(keys, lambda query, scale: kernel(query, at, held, index, new, scale)), values
        kv, queries = state.kv[layer].take(chosen), positions.to(keys.device)
        past, own = (visibility(held, kv.hidden, queries, *_window(fusion, layer)) for held in (kv.positions, queries))
        if share:
            apart = torch.eye(branches, dtype=torch.bool, device=keys.device)
            own = (own[:, None, :, None] & apart[:, None, :, None]).reshape(contexts, branches * tokens, -1)
            return Pending(torch.cat([past.repeat(1, branches, 1), own], 2), keys, kv), values
        keys, values = (
            torch.cat([held.repeat_interleave(branches, 0), new], 2)
            for held, new in ((kv.keys, keys), (kv.values, values))
        )
        visible, places = (
            torch.cat(pair, -1).repeat_interleave(branches, 0) for pair in ((past, own), (kv.positions, queries))
        )
        return Pending(visible, keys, positions=places), values

    store, indexed = LinearRows(state, Sequences(index, writes=False)), None
    if (before := _indexed_columns(fusion, state, index)) is not None:
        indexed = IndexedCall(pad(before, (0, tokens)), pad(before, (0, tokens), value=True))
    logits, _ = run(fusion, ids.flatten(0, 1), at, store, offer, indexed)
    return torch.unflatten(logits, 0, (contexts, branches))
