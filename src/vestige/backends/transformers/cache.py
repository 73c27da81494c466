"""The only module that knows the inside of a transformers cache, and how its versions differ."""

import copy
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, Protocol

import torch
from torch import Tensor
from transformers import cache_utils

from vestige.core.state import Slot
from vestige.errors import UnsupportedModelError, VestigeError

Cache = Any
"""A `transformers.Cache`."""

# Exact classes: a subclass may keep state in places, or read it in ways, that are not followed here.
_KNOWN_LAYERS = tuple(
    getattr(cache_utils, name, None)
    for name in (
        "DynamicLayer",
        "DynamicSlidingWindowLayer",
        "LinearAttentionLayer",
        "LinearAttentionAndFullAttentionLayer",
        "LinearAttentionAndSlidingWindowAttentionLayer",
        "DummyLayer",
    )
)
_LINEAR_FIELDS: dict[Literal["conv", "recurrent"], str] = {
    "conv": "conv_states",
    "recurrent": "recurrent_states",
}


class LinearStore(Protocol):
    """Where a pass-through cache gets its linear state from."""

    discards: bool

    def __getitem__(self, slot: Slot, /) -> Tensor: ...

    def __setitem__(self, slot: Slot, tensor: Tensor, /) -> None: ...

    def written(self, slot: Slot, /) -> None: ...


def cache_keyword(model: Any) -> str:
    """The name under which the model takes its cache. A wrong one is ignored without a word."""
    parameters = inspect.signature(model.forward).parameters
    for name in ("cache", "past_key_values", "cache_params"):
        if name in parameters:
            return name
    raise UnsupportedModelError(f"{type(model).__name__} takes no cache, so there is nothing to redact")


def new_cache(model: Any) -> Cache:
    try:
        cache = cache_utils.DynamicCache(config=model.config)
    except KeyError as error:
        raise UnsupportedModelError(f"unknown kind of cache layer: {error}") from error
    require_known(cache, UnsupportedModelError)
    if getattr(model.config.get_text_config(), "attention_chunk_size", None):
        raise UnsupportedModelError("unknown kind of cache layer: chunked attention")
    return cache


def require_known(cache: Cache, error: type[VestigeError]) -> None:
    if not isinstance(cache, cache_utils.Cache):
        raise error(f"expected a transformers Cache, not {type(cache).__name__}")
    for index, layer in enumerate(cache.layers):
        if type(layer) not in _KNOWN_LAYERS:
            raise error(f"unknown kind of cache in layer {index}: {type(layer).__name__}")


def tensors_of(cache: Cache) -> dict[Slot, Tensor]:
    """The live tensors that the model would read. Linear state marked as absent is left out."""
    found = {}
    for index, layer in enumerate(cache.layers):
        if getattr(layer, "keys", None) is not None and getattr(layer, "is_initialized", False):
            found[Slot(index, "keys")], found[Slot(index, "values")] = layer.keys, layer.values
        for kind, name in _LINEAR_FIELDS.items():
            for part, tensor in getattr(layer, name, {}).items():
                if tensor is not None and layer.has_previous_state[part]:
                    found[Slot(index, kind, part)] = tensor
    return found


def counters_of(cache: Cache) -> dict[int, int]:
    """How many tokens each layer that counts them has read."""
    names = ("cumulative_length", "cumulative_length_linear")
    layers = enumerate(cache.layers)
    return {index: int(getattr(layer, name)) for index, layer in layers for name in names if hasattr(layer, name)}


def set_kv(cache: Cache, layer: int, keys: Tensor, values: Tensor) -> None:
    """Mutates `cache`."""
    cache.layers[layer].keys, cache.layers[layer].values = keys, values
    if hasattr(cache.layers[layer], "cumulative_length") and keys.shape[2] < cache.layers[layer].sliding_window - 1:
        # A window that is not full is masked by this count, so the next forward call would fail on a stale one.
        cache.layers[layer].cumulative_length = keys.shape[2]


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


class Layout:
    """Which kinds of state a model keeps in which layers, learned from a cache that it has filled."""

    def __init__(self, filled: Cache) -> None:
        tensors = tensors_of(filled)
        if not tensors:
            raise UnsupportedModelError("the model leaves its cache empty: it keeps its state elsewhere")
        self._template = filled
        self._samples = {slot: tensor if slot.is_linear else tensor[:, :, :0] for slot, tensor in tensors.items()}
        self.linear = tuple(slot for slot in tensors if slot.is_linear)
        self.windows: dict[int, int | None] = {
            slot.layer: getattr(filled.layers[slot.layer], "sliding_window", None)
            for slot in tensors
            if slot.kind == "keys"
        }
        self.attention_layers = tuple(self.windows)
        self.linear_layers = tuple(dict.fromkeys(slot.layer for slot in self.linear))
        self.linear_bytes = sum(tensors[slot].nbytes for slot in self.linear)
        self.token_bytes = sum(tensor[:, :, 0].nbytes for slot, tensor in tensors.items() if not slot.is_linear)

    def blank(self, contexts: int = 1) -> dict[Slot, Tensor]:
        """The state before any token: no KV rows, and linear state of zeros."""
        return {slot: sample.new_zeros(contexts, *sample.shape[1:]) for slot, sample in self._samples.items()}

    def _shell(self, length: int) -> Cache:
        cache = copy.copy(self._template)
        cache.layers = [copy.copy(layer) for layer in cache.layers]
        for layer in cache.layers:
            vars(layer).update({name: dict(value) for name, value in vars(layer).items() if type(value) is dict})
            if hasattr(layer, "cumulative_length"):
                layer.cumulative_length = length
            if hasattr(layer, "cumulative_length_linear"):  # From 5.27 on.
                layer.cumulative_length_linear = torch.full_like(layer.cumulative_length_linear, length)
        return cache

    def assemble(self, tensors: dict[Slot, Tensor], length: int) -> Cache:
        """A stock cache that has read `length` tokens. It holds `tensors` themselves, not copies."""
        cache = self._shell(length)
        for layer in self.attention_layers:
            set_kv(cache, layer, tensors[Slot(layer, "keys")], tensors[Slot(layer, "values")])
        for slot in self.linear:
            getattr(cache.layers[slot.layer], f"{slot.kind}_states")[slot.part] = tensors[slot]
        return cache

    def pass_through(self, store: LinearStore, on_kv: Callable[..., tuple[Tensor, Tensor]]) -> Cache:
        """A cache for one call that stores nothing itself: new KV entries go to `on_kv(layer, keys, values)`."""
        cache = self._shell(1)
        for index in self.attention_layers:
            cache.layers[index].update = partial(on_kv, index)
        for index in self.linear_layers:
            layer = cache.layers[index]
            for kind, name in _LINEAR_FIELDS.items():
                setattr(layer, name, _Routed(store, index, kind))
            layer.update_recurrent_state = partial(_update_recurrent, store, index)
        return cache

    def extract(self, cache: Cache) -> dict[Slot, Tensor]:
        """Every slot of a cache of batch 1 that other code has changed. What it emptied comes back blank."""
        require_known(cache, VestigeError)
        if len(cache.layers) != len(self._template.layers):
            raise VestigeError(f"it has {len(cache.layers)} layers, not {len(self._template.layers)}")
        tensors = self.blank()
        for slot, found in tensors_of(cache).items():
            where = f"layer {slot.layer}, {slot.kind}"
            if slot not in tensors or not isinstance(found, Tensor):
                raise VestigeError(f"{where}: the model keeps no such {type(found).__name__} there")
            if found.numel() == 0 and not slot.is_linear:
                continue
            shape = list(tensors[slot].shape)
            if not slot.is_linear and found.ndim == 4:
                shape[2] = found.shape[2]
            expected = (shape, tensors[slot].dtype, tensors[slot].device)
            if (list(found.shape), found.dtype, found.device) != expected:
                raise VestigeError(f"{where}: expected {expected}, not {list(found.shape), found.dtype, found.device}")
            tensors[slot] = found
        for layer in self.attention_layers:
            if tensors[Slot(layer, "keys")].shape[2] != tensors[Slot(layer, "values")].shape[2]:
                raise VestigeError(f"layer {layer} has different numbers of keys and values")
        return tensors
