"""Lets a prefill that goes on from a cache use flash attention.

Stock transformers gives such a call an explicit mask, which rules that kernel out and copies the KV entries for each
query head. Where the mask is the plain causal one, PyTorch can be told so instead.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import causal_mask_function, sdpa_mask

from vestige.backends.transformers.model.loaded import LoadedModel

_IMPLEMENTATION = "vestige_causal"
_TAG = "_vestige_is_causal"


def _mask(**options: Any) -> Tensor | None:
    """The stock mask, tagged if it is plain causal. A mask that a model goes on to change loses the tag."""
    mask: Tensor | None = sdpa_mask(**options)
    is_plain = options.get("mask_function") is causal_mask_function and options.get("attention_mask") is None
    if mask is not None and is_plain and options["q_offset"] + options["q_length"] == options["kv_length"]:
        setattr(mask, _TAG, True)
    return mask


def _has_kernel(query: Tensor, key: Tensor, value: Tensor) -> bool:
    cuda = torch.backends.cuda
    return query.is_cuda and cuda.can_use_flash_attention(cuda.SDPAParams(query, key, value, None, 0.0, False, True))


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> Any:
    has_bias = any(options.get(name) is not None for name in ("position_bias", "softcap", "s_aux"))
    if not hasattr(attention_mask, _TAG) or has_bias or not _has_kernel(query, key, value):
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    causal = causal_lower_right(query.shape[2], key.shape[2])
    output = scaled_dot_product_attention(query, key, value, causal, scale=options.get("scaling"), enable_gqa=True)
    return output.transpose(1, 2).contiguous(), None


def flash_prefill(loaded: LoadedModel, tokens: int) -> AbstractContextManager[None]:
    """Around a forward call. It changes nothing for a model that does not use transformers' `sdpa` function."""
    uses_sdpa = loaded.config._attn_implementation == "sdpa" and loaded.model._can_set_attn_implementation()
    is_plain = uses_sdpa and not loaded.layout.indexers
    return loaded.attention(_IMPLEMENTATION) if is_plain and tokens > 1 else nullcontext()


AttentionInterface.register(_IMPLEMENTATION, _attend)
AttentionMaskInterface.register(_IMPLEMENTATION, _mask)
