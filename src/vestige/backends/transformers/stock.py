"""The plain reference: stock transformers, with none of the engine's code."""

import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS


def device_of(model: Any) -> torch.device:
    device: torch.device = model.get_input_embeddings().weight.device
    return torch.device("cpu") if device.type == "meta" else device


def arguments_of(model: Any) -> set[str]:
    """Those that its forward takes. A wrapper may hand the positions on to its decoder without naming them."""
    own, inner = (inspect.signature(one.forward).parameters.keys() for one in (model, model.get_decoder()))
    return {*own, *(inner & {"position_ids"} if "kwargs" in own else ())}


def _blocked(length: int, hidden: range, hidden_from: int) -> Tensor:
    at = torch.arange(length)
    return (at > at[:, None]) | ((at >= hidden.start) & (at < hidden.stop) & (at[:, None] >= hidden_from))


def _masks(model: Any, length: int, hidden: range, hidden_from: int) -> Any:
    config, at = model.config.get_text_config(), torch.arange(length, device=device_of(model))
    blocked = _blocked(length, hidden, hidden_from).to(at.device)

    def as_floats(blocked: Tensor) -> Tensor:
        zeros = torch.zeros(1, 1, length, length, dtype=model.dtype, device=at.device)
        return zeros.masked_fill(blocked, torch.finfo(model.dtype).min)

    window, kinds = getattr(config, "sliding_window", None), getattr(config, "layer_types", None)
    sliding = as_floats(blocked | (at[:, None] - at >= (window or length)))
    if kinds and {"sliding_attention", "chunked_attention", "hybrid_sliding"} & set(kinds):
        chunks = at // (getattr(config, "attention_chunk_size", None) or length)
        return dict.fromkeys([*kinds, "linear_attention", "conv"]) | {
            **dict.fromkeys(["full_attention", "hybrid"], as_floats(blocked)),
            **dict.fromkeys(["sliding_attention", "hybrid_sliding"], sliding),
            "chunked_attention": as_floats(blocked | (chunks != chunks[:, None])),
        }
    return as_floats(blocked) if kinds else sliding


@contextmanager
def _hiding_after_the_indexer(model: Any, blocked: Tensor) -> Iterator[None]:
    """Sparse attention builds its mask itself and takes no 4D one, so the mask is changed on its way to the kernel."""
    config = model.config.get_text_config()

    def attend(module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor, **options: Any) -> Any:
        mask = attention_mask.masked_fill(blocked.to(query.device), -torch.inf)
        return sys.modules[type(module).__module__].eager_attention_forward(module, query, key, value, mask, **options)

    previous, config._attn_implementation = config._attn_implementation, "eager"
    ALL_ATTENTION_FUNCTIONS["eager"] = attend
    try:
        yield
    finally:
        del ALL_ATTENTION_FUNCTIONS["eager"]
        config._attn_implementation = previous


@torch.no_grad()
def full_forward(model: Any, ids: list[int], hidden: range | None = None, hidden_from: int | None = None) -> Tensor:
    """Logits at every token. Tokens from `hidden_from` (or the end of `hidden`) on may not attend to `hidden`."""
    kinds = getattr(model.config.get_text_config(), "layer_types", None) or ()
    if hidden is not None and "indexed_attention" in kinds:
        with _hiding_after_the_indexer(model, _blocked(len(ids), hidden, hidden_from or hidden.stop)):
            return full_forward(model, ids)
    tokens, given = torch.tensor([ids], device=device_of(model)), {}
    if hidden is not None:
        given["attention_mask"] = _masks(model, len(ids), hidden, hidden_from or hidden.stop)
        if "position_ids" in arguments_of(model):  # OPT would count them from the mask.
            given["position_ids"] = torch.arange(len(ids), device=tokens.device)[None]
    output = model(input_ids=tokens, use_cache=False, **given)
    logits: Tensor = output.logits[0].float().cpu()
    return logits
