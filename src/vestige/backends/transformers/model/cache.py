"""The inside of a transformers cache: its kinds of layer, and how its versions differ."""

import copy
import inspect
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import cache_utils

from vestige.core.state import Slot
from vestige.errors import UnsupportedModelError, VestigeError

Cache = Any
"""A `transformers.Cache`."""


def _classes(*names: str) -> tuple[type, ...]:
    """Those that this version has."""
    return tuple(getattr(cache_utils, name) for name in names if hasattr(cache_utils, name))


INDEXED_LAYERS = _classes("DynamicCompressedLayer")
_QUANTISED_LAYERS = _classes("BaseQuantizedLayer", "QuantizedLayer")
_ANY_LAYER = _classes("CacheLayerMixin", "LinearAttentionCacheLayerMixin", "DummyLayer")
# Exact classes: a model with a subclass of its own keeps state in places that a batch would not follow.
_MODELS_LAYERS = INDEXED_LAYERS + _classes(
    "DynamicLayer",
    "DynamicSlidingWindowLayer",
    "LinearAttentionLayer",
    "LinearAttentionAndFullAttentionLayer",
    "LinearAttentionAndSlidingWindowAttentionLayer",
    "DummyLayer",
)
LINEAR_FIELDS: dict[Literal["conv", "recurrent"], str] = {"conv": "conv_states", "recurrent": "recurrent_states"}
INDEXER_FIELDS = ("compressed_states", "compression_tails")
COUNTERS = ("cumulative_length", "cumulative_length_int", "cumulative_length_linear")


def cache_keyword(model: Any) -> str:
    """The name under which the model takes its cache. A wrong one is ignored without a word."""
    parameters = inspect.signature(model.forward).parameters
    for name in ("cache", "past_key_values", "cache_params"):
        if name in parameters:
            return name
    raise UnsupportedModelError(f"{type(model).__name__} takes no transformers cache")


def new_cache(model: Any) -> Cache:
    try:
        cache = cache_utils.DynamicCache(config=model.config)
    except KeyError as error:
        raise UnsupportedModelError(f"unknown kind of cache layer: {error}") from error
    for index, layer in enumerate(cache.layers):
        if type(layer) not in _MODELS_LAYERS:
            hint = ". Upgrade transformers" if type(layer).__name__ == "DynamicIndexedLayer" else ""
            raise UnsupportedModelError(f"unknown kind of cache in layer {index}: {type(layer).__name__}{hint}")
    return cache


def require_cache(cache: Cache) -> None:
    if not isinstance(cache, cache_utils.Cache):
        raise VestigeError(f"expected a transformers Cache, not {type(cache).__name__}")
    for index, layer in enumerate(getattr(cache, "layers", [cache])):
        if not isinstance(layer, _ANY_LAYER):
            raise VestigeError(f"unknown kind of cache in layer {index}: {type(layer).__name__}")


def _filled_part(layer: Any, buffer: Tensor) -> Tensor:
    return buffer[:, :, : max(0, int(layer.get_seq_length()))] if isinstance(layer, cache_utils.StaticLayer) else buffer


def _stored_kv(layer: Any) -> tuple[Tensor, Tensor]:
    if isinstance(layer, _QUANTISED_LAYERS):
        quantised: Any = layer
        # The newest entries are not yet quantised.
        return (
            torch.cat([quantised._dequantize(quantised._quantized_keys), quantised.keys], -2),
            torch.cat([quantised._dequantize(quantised._quantized_values), quantised.values], -2),
        )
    return _filled_part(layer, layer.keys), _filled_part(layer, layer.values)


def _conv_window(layer: Any, part: int, state: Any) -> Any:
    """A layer that records its past keeps every input, and does not pad the first ones."""
    if not getattr(layer, "record_past", False) or state.shape[-1] == layer.conv_kernel_size[part]:
        return state
    return pad(state, (layer.conv_kernel_size[part] - state.shape[-1], 0))


def tensors_of(cache: Cache, *, only_layer: int | None = None) -> dict[Slot, Tensor]:
    """The tensors that the model would read, live unless they are quantised. What is marked as absent is left out."""
    found = {}
    for index, layer in enumerate(cache.layers):
        if only_layer not in (None, index):
            continue
        if getattr(layer, "keys", None) is not None and getattr(layer, "is_initialized", False):
            found[Slot(index, "keys")], found[Slot(index, "values")] = _stored_kv(layer)
        for kind, name in LINEAR_FIELDS.items():
            for part, tensor in getattr(layer, name, {}).items():
                if tensor is not None and layer.has_previous_state[part]:
                    found[Slot(index, kind, part)] = _conv_window(layer, part, tensor) if kind == "conv" else tensor
        for part, name in enumerate(INDEXER_FIELDS):
            for stream, tensor in enumerate(getattr(layer, name, {}).values()):
                found[Slot(index, "indexer", 2 * stream + part)] = tensor
    return found


def _is_overridden(owner: object, method: str) -> bool:
    """Whether code outside transformers supplies the method."""
    function = getattr(owner, method, None)
    return function is not None and not str(getattr(function, "__module__", "")).startswith("transformers.")


def has_room(cache: Cache, tokens: int) -> bool:
    """Writing past the end of a static layer is an error from which a GPU does not recover."""
    static = (layer for layer in cache.layers if isinstance(layer, cache_utils.StaticLayer) and not layer.is_sliding)
    return all(int(layer.get_seq_length()) + tokens <= layer.max_cache_len for layer in static)


def tensors_as_read(cache: Cache, samples: dict[Slot, Tensor]) -> dict[Slot, Tensor]:
    """As `tensors_of`, but a subclass that decides what the model gets is asked, on a copy, as the model would ask.

    `samples` give the shapes of KV entries.
    """
    found, spare = tensors_of(cache), None
    for slot in samples:
        if slot.is_linear and slot in found and _is_overridden(cache, f"get_{slot.kind}_state"):
            found[slot] = getattr(cache, f"get_{slot.kind}_state")(slot.layer, state_idx=slot.part)
        if slot.kind != "keys" or slot.layer >= len(cache.layers):
            continue
        if _is_overridden(cache, "update") or _is_overridden(cache.layers[slot.layer], "update"):
            pair = (slot, Slot(slot.layer, "values"))
            try:
                spare = copy.deepcopy(cache) if spare is None else spare
                handed = spare.update(*(pad(samples[one], (0, 0, 0, 1)) for one in pair), slot.layer)
                for one, tensor in zip(pair, handed, strict=True):
                    found[one] = _filled_part(spare.layers[slot.layer], tensor)[:, :, :-1]
            except Exception as error:  # The user's own code.
                raise VestigeError(
                    f"layer {slot.layer} has an `update` of its own, which failed when a copy of the cache was given "
                    f"one more token: {type(error).__name__}: {error}"
                ) from error
    return found


def counters_of(cache: Cache) -> dict[int, int]:
    """How many tokens each layer that counts them has read."""
    layers = enumerate(cache.layers)
    return {index: int(getattr(layer, name)) for index, layer in layers for name in COUNTERS if hasattr(layer, name)}


def _refill(layer: Any, keys: Tensor, values: Tensor, reset: Callable[[Any], None]) -> None:
    keys, values = keys.clone(), values.clone()  # They may be views of what is reset.
    reset(layer)
    if keys.numel():
        layer.update(keys, values)


def _reset_static(layer: Any) -> None:
    """Not the layer's own `reset`, which would clear linear state too."""
    cache_utils.CacheLayerMixin.reset(layer)
    if hasattr(layer, "cumulative_length_int"):
        layer.cumulative_length_int = 0


def _reset_quantised(layer: Any) -> None:
    layer.keys = layer.values = layer._quantized_keys = layer._quantized_values = None
    layer.is_initialized, layer.cumulative_length = False, 0


def set_kv(cache: Cache, index: int, keys: Tensor, values: Tensor) -> None:
    """Mutates `cache`."""
    layer = cache.layers[index]
    if isinstance(layer, cache_utils.StaticLayer):
        _refill(layer, keys, values, _reset_static)
    elif isinstance(layer, _QUANTISED_LAYERS):
        _refill(layer, keys, values, _reset_quantised)
    else:
        layer.keys, layer.values = keys, values
        if keys.shape[2] < getattr(layer, "sliding_window", 0) - 1:
            # A window that is not full is masked by this count, so the next forward call would fail on a stale one.
            layer.cumulative_length = keys.shape[2]
