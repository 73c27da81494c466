"""Attention with a mask for each layer and context. Stock transformers has one mask for all layers."""

import sys
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.weak import WeakTensorKeyDictionary
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from vestige.backends.transformers.batched.state import KV, NEVER
from vestige.backends.transformers.kernels.fusion import HeadShape
from vestige.backends.transformers.model.indexer import IndexedCall
from vestige.errors import UnsupportedModelError

IMPLEMENTATION = "vestige"


@dataclass
class Pending:
    """What the cache has just handed to a layer, for the attention call that follows."""

    visible: Tensor
    """[contexts, queries, keys]"""
    keys: Tensor
    shared: KV | None = None
    """Set where the batch holds branches that all attend to these entries, which the cache did not hand over."""
    positions: Tensor | None = None
    """[contexts, keys]. Needed only for a position bias."""


@dataclass
class PendingKernel:
    """In the place of `Pending`, where a fused kernel does the attending."""

    keys: Tensor
    attend: Callable[[Tensor, float], Tensor]
    """From the queries and their scale, to the output."""


class Exchange:
    """Passes masks from the cache to attention. Layer numbers would not do: Zamba2 gives them all as -1."""

    def __init__(self, queries: Tensor, indexed: IndexedCall | None = None) -> None:
        # Packages such as kvpress wrap every registered function, and would apply one context's mask to a batch.
        ALL_ATTENTION_FUNCTIONS[IMPLEMENTATION] = _attend
        self.queries, self.indexed = queries, indexed
        self.earlier = WeakTensorKeyDictionary()
        """`visible` and `shared` by the keys that they came with, for layers that reuse another layer's KV entries."""
        self.pending: Pending | PendingKernel | None = None
        self.values: Tensor | None = None
        """What the cache handed over with the pending keys."""
        self.head_shapes: set[HeadShape | None] = set()
        """Of the layers that have attended. None stands for one that the fused kernel cannot replace."""
        self.keys_untouched = indexed is None
        """False for latent attention, and others that change keys or values between the cache and attention."""


exchange: ContextVar[Exchange] = ContextVar("exchange")


def visible_until(positions: Tensor, hidden: Tensor, window: int | None, chunked: bool = False) -> Tensor:
    """For each KV entry, the first position that may no longer see it."""
    until = (positions - positions % window if window and chunked else positions) + (window or NEVER)
    for start, stop in (bounds.split(1, 1) for bounds in hidden.unbind(1)):
        until = torch.where((positions >= start) & (positions < stop), torch.minimum(until, stop), until)
    return until


def visibility(positions: Tensor, hidden: Tensor, queries: Tensor, window: int | None, chunked: bool = False) -> Tensor:
    """Which KV entries each query may see, as [contexts, queries, keys]."""
    until = visible_until(positions, hidden, window, chunked)
    return (positions[:, None] <= queries[:, :, None]) & (queries[:, :, None] < until[:, None])


def _side_by_side(branches: Tensor, contexts: int) -> Tensor:
    """[contexts * branches, heads, tokens, size] as [contexts, heads, branches * tokens, size]."""
    return torch.unflatten(branches, 0, (contexts, -1)).transpose(1, 2).flatten(2, 3)


def size_for_bias(cache: Any, extent: int) -> None:
    """Have a model that goes by its cache's length compute its position bias for each distance up to `extent`."""
    cache.get_mask_sizes = lambda tokens, layer: (extent + tokens, -extent)
    cache.get_query_offset = lambda *args, **kwargs: 0


def _bias_by_position(bias: Tensor, queries: Tensor, keys: Tensor) -> Tensor:
    """From the bias that `size_for_bias` brings about to that of each KV entry. Past the extent it is 0."""
    tokens, width = bias.shape[2:]
    distances = queries.to(keys.device)[:, :, None] - keys[:, None]
    columns = torch.arange(width - tokens, width, device=keys.device)[:, None] - distances
    return bias.gather(3, columns.clamp(0, width - 1)[:, None].expand(-1, bias.shape[1], -1, -1))


def _eager(module: Any) -> Any:
    return sys.modules[type(module).__module__].eager_attention_forward


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, dropout: float = 0.0, **options: Any
) -> tuple[Tensor, None]:
    current = exchange.get()
    pending, current.pending = current.pending, None
    if attention_mask is not None and not current.indexed:
        raise UnsupportedModelError("its attention builds a mask of its own, which vestige does not follow")
    if pending is None and key not in current.earlier and getattr(module, "is_causal", True) is False:
        # Not over tokens: Inkling 2 attends to the outputs of earlier layers. The self-checks check that it is so.
        return _eager(module)(module, query, key, value, None, dropout=dropout, **options)[0], None
    if pending is None:
        if key not in current.earlier:
            raise UnsupportedModelError("a layer attends to KV entries that did not come straight from the cache")
        visible, shared = current.earlier[key]
        # Such layers cache nothing, so a model may run them only on the last tokens, whose logits are wanted.
        pending, current.values = Pending(visible if shared else visible[:, -query.shape[2] :], key, shared), None
    batch, heads, tokens, size = query.shape
    if isinstance(pending, PendingKernel):
        return pending.attend(query, options.get("scaling") or size**-0.5), None
    current.earlier[key] = pending.visible, pending.shared
    current.keys_untouched &= key is pending.keys and (current.values is None or value is current.values)
    if options.get("position_bias") is not None and pending.positions is not None:
        options["position_bias"] = _bias_by_position(options["position_bias"], current.queries, pending.positions)
        current.keys_untouched = False
    needs_eager = any(options.get(name) is not None for name in ("softcap", "s_aux", "sinks", "position_bias"))
    is_plain = key is pending.keys and value is current.values and value.shape[3] == size and not needs_eager
    current.head_shapes.add((heads, key.shape[1], size) if is_plain and not current.indexed else None)
    if pending.shared is not None:
        query, key, value = (_side_by_side(tensor, len(pending.visible)) for tensor in (query, key, value))
        key, value = torch.cat([pending.shared.keys, key], 2), torch.cat([pending.shared.values, value], 2)
    # A float mask: eager attention would add a boolean one as 0 and 1.
    mask = query.new_full(pending.visible.shape, -torch.inf).masked_fill_(pending.visible, 0)[:, None]
    if current.indexed and attention_mask is not None:
        mask = mask + current.indexed.picks_by_column(attention_mask)
    if needs_eager or mask.shape[1] > 1:
        output = _eager(module)(module, query, key, value, mask, dropout=dropout, **options)[0]
    elif query.is_cpu and query.shape[2] > 1:
        # On a GPU only the slowest kernel takes both a mask and shared keys.
        output = scaled_dot_product_attention(query, key, value, mask, scale=options.get("scaling"), enable_gqa=True)
        output = output.transpose(1, 2)
    else:
        # Heads that share keys become extra queries, so keys are not repeated.
        group = heads // key.shape[1]
        mask = mask if mask.shape[2] == 1 or group == 1 else mask.repeat(1, 1, group, 1)
        packed = query.reshape(len(query), key.shape[1], -1, query.shape[3])
        output = scaled_dot_product_attention(packed, key, value, mask, scale=options.get("scaling"))
        output = output.reshape(len(query), heads, -1, value.shape[3]).transpose(1, 2)
    return output.reshape(batch, tokens, heads, -1).contiguous(), None


AttentionInterface.register(IMPLEMENTATION, _attend)
AttentionMaskInterface.register(IMPLEMENTATION, lambda *args, **kwargs: None)
