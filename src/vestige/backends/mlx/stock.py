"""The plain reference: mlx-lm's own forward pass."""

from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np
import torch
from mlx_lm.models.base import create_causal_mask
from mlx_lm.models.cache import make_prompt_cache
from torch import Tensor

from vestige.backends.mlx import cache as caches
from vestige.backends.mlx.arrays import Array


def forward(model: Any, tokens: list[int], cache: Any = None) -> Tensor:
    return torch.from_numpy(np.array(model(mx.array([tokens]), cache=cache)[0].astype(mx.float32)))


def masked_forward(model: Any, tokens: list[int], span: range, hidden_from: int) -> Tensor:
    """One call in which the tokens from `hidden_from` on cannot attend to the span."""
    at = mx.arange(len(tokens))
    hidden = (at[:, None] >= hidden_from) & (at >= span.start) & (at < span.stop)

    def mask(own_window: int | None, count: int, window_size: int | None = None, **_: object) -> Array:
        return create_causal_mask(count, window_size=window_size or own_window) & ~hidden

    cache = make_prompt_cache(model)
    for layer in caches.kv_layers(cache).values():
        layer.make_mask = partial(mask, getattr(layer, "max_size", None))
    return forward(model, tokens, cache)
