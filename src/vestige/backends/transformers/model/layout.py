"""Which kinds of state a model keeps in which layers, and how they move between a stock cache and a batch."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, Protocol

import torch
from torch import Tensor

from vestige.backends.transformers.model import cache as caches
from vestige.backends.transformers.model.cache import INDEXER_FIELDS, LINEAR_FIELDS, Cache
from vestige.backends.transformers.model.indexer import Indexer
from vestige.core.state import Slot
from vestige.errors import UnsupportedModelError, VestigeError


class LinearStore(Protocol):
    """Where a pass-through cache gets its linear state from."""

    discards: bool

    def __getitem__(self, slot: Slot, /) -> Tensor: ...

    def __setitem__(self, slot: Slot, tensor: Tensor, /) -> None: ...

    def written(self, slot: Slot, /) -> None: ...


class _Routed(dict[int, Tensor]):
    """Stands in for a layer's dict of states, and fetches each from a store when the model asks."""

    def __init__(self, store: LinearStore, layer: int, kind: Literal["conv", "recurrent"]) -> None:
        self.store, self.layer, self.kind = store, layer, kind

    def __getitem__(self, part: int) -> Tensor:
        return self.store[Slot(self.layer, self.kind, part)]

    def __setitem__(self, part: int, tensor: Tensor) -> None:
        self.store[Slot(self.layer, self.kind, part)] = tensor


def _update_recurrent(store: LinearStore, layer: int, state: Tensor, state_idx: int = 0, **options: Any) -> Tensor:
    if not store.discards:
        store[Slot(layer, "recurrent", state_idx)] = state
        store.written(Slot(layer, "recurrent", state_idx))
    return state


def _indexer_of(layer: Any) -> Indexer:
    (name, keys), *others = layer.compressed_states.items()
    tail = layer.compression_tails.get(name)
    if others or any(tensor is not None and tensor.dtype != layer.values.dtype for tensor in (keys, tail)):
        raise UnsupportedModelError("its attention keeps compressed state of a kind that vestige does not follow")
    group, tail_size = (1, 0) if tail is None else tail.shape[1:]
    return Indexer(name, group, keys.shape[2], tail_size, layer.values.shape[3])


def _blank_like(sample: Tensor, contexts: int = 1) -> Tensor:
    zeros = sample.new_zeros(contexts, *sample.shape[1:])
    # Some models cache the ids of their last tokens, and start from a padding id there.
    return zeros if sample.is_floating_point() else zeros + sample[..., :1]


def _all_held(values: Tensor) -> Tensor:
    return values.new_ones(len(values), values.shape[2], dtype=torch.bool)


class Layout:
    """Learned from a cache that the model has filled with one token."""

    def __init__(self, filled: Cache, config: Any) -> None:
        tensors = caches.tensors_of(filled)
        if not tensors:
            raise UnsupportedModelError("the model leaves its cache empty: it keeps its state elsewhere")
        if any(slot.is_kv and (tensor.ndim != 4 or tensor.shape[2] != 1) for slot, tensor in tensors.items()):
            raise UnsupportedModelError("the model does not cache one KV entry for each token")
        self._template = filled
        self.attributes = {name for owner in (filled, *filled.layers) for name in vars(owner)} | {*caches.COUNTERS}
        self.attributes.remove("layers")
        """Those of a stock cache and its layers."""
        self._samples = {
            slot: tensor if slot.is_linear else tensor[:, :, :0]
            for slot, tensor in tensors.items()
            if slot.kind != "indexer"
        }
        self.indexers = {
            slot.layer: _indexer_of(filled.layers[slot.layer]) for slot in tensors if slot.kind == "indexer"
        }
        """In these layers a batch's values have extra channels. See `indexer`."""
        self.linear = tuple(slot for slot in tensors if slot.is_linear)
        self.windows: dict[int, int | None] = {
            slot.layer: getattr(filled.layers[slot.layer], "sliding_window", None)
            for slot in tensors
            if slot.kind == "keys"
        }
        kinds = getattr(config, "layer_types", None) or ()
        self.chunked = frozenset(index for index, kind in enumerate(kinds) if kind == "chunked_attention")
        """Layers whose window does not slide: it starts again at each multiple of its length."""
        self.attention_layers = tuple(self.windows)
        self.linear_layers = tuple(dict.fromkeys(slot.layer for slot in self.linear))
        self.linear_bytes = sum(tensors[slot].nbytes for slot in self.linear)
        self.token_bytes = sum(tensor.nbytes for slot, tensor in self.extract(filled).items() if slot.is_kv)

    def blank(self, contexts: int = 1) -> dict[Slot, Tensor]:
        """The state before any token: no KV entries, and linear state of zeros."""
        return self._packed({slot: _blank_like(sample, contexts) for slot, sample in self._samples.items()})

    def attended_values(self, layer: int, values: Tensor) -> Tensor:
        """A view of a batch's values without an indexer's channels."""
        return values[..., : self.indexers[layer].value_size] if layer in self.indexers else values

    def _packed(self, tensors: dict[Slot, Tensor]) -> dict[Slot, Tensor]:
        """From a stock cache's tensors to a batch's."""
        packed = {slot: tensor for slot, tensor in tensors.items() if slot.kind != "indexer"}
        for layer, indexer in self.indexers.items():
            values = tensors[Slot(layer, "values")]
            keys = tensors.get(Slot(layer, "indexer", 0), values.new_zeros(len(values), 0, indexer.key_size))
            tail = tensors.get(Slot(layer, "indexer", 1))
            extra = indexer.pack(keys, tail, _all_held(values), values.shape[1])
            packed[Slot(layer, "values")] = torch.cat([values, extra], 3)
        return packed

    def _shell(self, length: int) -> Cache:
        cache = copy.copy(self._template)
        cache.layers = [copy.copy(layer) for layer in cache.layers]
        for layer in cache.layers:
            vars(layer).update({name: value.copy() for name, value in vars(layer).items() if isinstance(value, dict)})
            if hasattr(layer, "cumulative_length"):
                layer.cumulative_length = length
            if hasattr(layer, "cumulative_length_linear"):  # From 5.27 on.
                layer.cumulative_length_linear = torch.full_like(layer.cumulative_length_linear, length)
        return cache

    def _put_entries(self, cache: Cache, layer: int, tensors: dict[Slot, Tensor]) -> None:
        values = tensors[Slot(layer, "values")]
        if indexer := self.indexers.get(layer):
            own = tuple(tensors.get(Slot(layer, "indexer", part)) for part in (0, 1))
            if values.shape[3] > indexer.value_size:
                own, values = indexer.unpack(values, _all_held(values)), self.attended_values(layer, values).clone()
            for name, tensor in zip(INDEXER_FIELDS, own, strict=True):
                setattr(cache.layers[layer], name, {} if tensor is None else {indexer.name: tensor})
        caches.set_kv(cache, layer, tensors[Slot(layer, "keys")], values)

    def assemble(self, tensors: dict[Slot, Tensor], length: int) -> Cache:
        """A stock cache that has read `length` tokens, from a batch's tensors or a stock cache's. Not from copies."""
        cache = self._shell(length)
        for layer in self.attention_layers:
            self._put_entries(cache, layer, tensors)
        for slot in self.linear:
            getattr(cache.layers[slot.layer], f"{slot.kind}_states")[slot.part] = tensors[slot]
        return cache

    def keep_entries(self, cache: Cache, layer: int, kept: Tensor) -> None:
        """Move the `kept` KV entries of a layer to fresh storage, with their indexer keys. Mutates `cache`."""
        tensors = self.extract(cache) if layer in self.indexers else caches.tensors_of(cache, only_layer=layer)
        own = {slot: tensor[:, :, kept] for slot, tensor in tensors.items() if slot.layer == layer and slot.is_kv}
        self._put_entries(cache, layer, own)

    def pass_through(self, store: LinearStore, on_kv: Callable[..., tuple[Tensor, Tensor]]) -> Cache:
        """A cache for one call that stores nothing itself: new KV entries go to `on_kv(layer, keys, values)`."""
        cache = self._shell(1)
        for index in self.attention_layers:
            cache.layers[index].update = partial(on_kv, index)
        for index in self.linear_layers:
            layer = cache.layers[index]
            for kind, name in LINEAR_FIELDS.items():
                setattr(layer, name, _Routed(store, index, kind))
            layer.update_recurrent_state = partial(_update_recurrent, store, index)
        return cache

    def extract(self, cache: Cache) -> dict[Slot, Tensor]:
        """A batch's tensors, from a cache of batch 1 that other code has made. What it emptied comes back blank."""
        caches.require_cache(cache)
        if len(cache.layers) not in (len(self._template.layers), max(self.attention_layers, default=-1) + 1):
            raise VestigeError(f"it has {len(cache.layers)} layers, not {len(self._template.layers)}")
        tensors, filled = dict(self._samples), set()
        for slot, found in caches.tensors_as_read(cache, self._samples).items():
            where = f"layer {slot.layer}, {slot.kind}"
            if slot.kind == "indexer" and slot.layer in self.indexers:
                tensors[slot] = found
                continue
            if slot not in tensors or not isinstance(found, Tensor):
                raise VestigeError(f"{where}: the model keeps no such {type(found).__name__} there")
            if found.numel() == 0 and slot.is_kv:
                continue
            shape = list(tensors[slot].shape)
            if slot.is_kv and found.ndim == 4:
                shape[2] = found.shape[2]
            if (list(found.shape), found.dtype) != (shape, tensors[slot].dtype):
                raise VestigeError(
                    f"{where}: expected {shape, tensors[slot].dtype}, not {list(found.shape), found.dtype}"
                )
            tensors[slot] = found.to(tensors[slot].device)
            filled.add(slot)
        tensors |= {slot: _blank_like(self._samples[slot]) for slot in self._samples.keys() - filled}
        for layer in self.attention_layers:
            if tensors[Slot(layer, "keys")].shape[2] != tensors[Slot(layer, "values")].shape[2]:
                raise VestigeError(f"layer {layer} has different numbers of keys and values")
        return self._packed(tensors)
