import copy
import functools

import torch
from transformers import DynamicCache

from vestige.backends.transformers.model.cache import cache_keyword

_keyword = functools.cache(cache_keyword)


def empty(model):
    return DynamicCache(config=model.config)


@torch.no_grad()
def read(model, cache, rows, position):
    """Rows of one length. Returns [rows, vocabulary]."""
    ids = torch.tensor(rows, device=model.device)
    positions = torch.arange(position, position + ids.shape[1], device=model.device).expand_as(ids)
    return model(ids, position_ids=positions, logits_to_keep=1, **{_keyword(model): cache}).logits[:, -1]


def attention_layers(cache):
    return [layer for layer in cache.layers if getattr(layer, "keys", None) is not None]


def change_kv(cache, change):
    for layer in attention_layers(cache):
        layer.keys, layer.values = change(layer.keys), change(layer.values)


def linear_state(cache, kinds=("conv_states", "recurrent_states")):
    found = (getattr(layer, kind, {}).get(0) for layer in cache.layers for kind in kinds)
    return [tensor for tensor in found if tensor is not None]


def copy_linear_state(source, target, **which):
    for old, new in zip(linear_state(source, **which), linear_state(target, **which), strict=False):
        new.copy_(old)


def joined(caches, join):
    """One cache whose tensors are `join` of the others'."""
    result = copy.deepcopy(caches[0])
    for index, layer in enumerate(result.layers):
        others = [cache.layers[index] for cache in caches]
        if layer in attention_layers(result):
            layer.keys, layer.values = join([one.keys for one in others]), join([one.values for one in others])
        for kind in ("conv_states", "recurrent_states"):
            if getattr(layer, kind, {}).get(0) is not None:
                getattr(layer, kind)[0] = join([getattr(one, kind)[0] for one in others])
    return result
