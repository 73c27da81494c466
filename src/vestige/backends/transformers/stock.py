"""The plain reference: stock transformers, with none of the engine's code."""

import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from vestige.backends.transformers.sdpa import without_cudnn_attention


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


@contextmanager
def rounded_otherwise(model: Any, epsilon: float) -> Iterator[None]:
    """Move embeddings by a rounding step. All later rounding then falls differently, as it does in other kernels."""
    generator = torch.Generator().manual_seed(0)

    def nudge(module: Any, args: Any, embedded: Tensor) -> Tensor:
        steps = torch.randint(-1, 2, embedded.shape, generator=generator).to(embedded.device)
        return (embedded.float() * (1 + 0.75 * epsilon * steps)).to(embedded.dtype)

    with model.get_input_embeddings().register_forward_hook(nudge):
        yield


@torch.no_grad()
@without_cudnn_attention()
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


@torch.no_grad()
@without_cudnn_attention()
def in_segments(model: Any, segments: list[list[int]]) -> Tensor:
    """Logits at every token, read a segment a call with the model's own cache."""
    parameters = arguments_of(model)
    name = next(name for name in ("cache", "past_key_values", "cache_params") if name in parameters)
    cache, done, logits = None, 0, []
    for segment in segments:
        ids = torch.tensor([segment], device=device_of(model))
        positions = {"position_ids": done + torch.arange(len(segment), device=ids.device)[None]}
        output = model(
            input_ids=ids,
            use_cache=True,
            **{name: cache},
            **(positions if "position_ids" in parameters else {}),
        )
        cache, done = output[name], done + len(segment)
        logits.append(output.logits[0].float().cpu())
    return torch.cat(logits)


@torch.no_grad()
@without_cudnn_attention()
def prefilled_cache(model: Any, ids: list[int], positions: list[int], call_sizes: list[int]) -> Any:
    """The model's own cache, after it has read `ids` at these positions in calls of these sizes."""
    parameters = arguments_of(model)
    name = next(name for name in ("cache", "past_key_values", "cache_params") if name in parameters)
    tokens, places = (torch.tensor([row], device=device_of(model)).split(call_sizes, 1) for row in (ids, positions))
    cache = DynamicCache(config=model.config)
    for segment, at in zip(tokens, places, strict=True):
        optional = {"position_ids": at, "logits_to_keep": 1}
        given = {key: value for key, value in optional.items() if key in parameters}
        model(input_ids=segment, use_cache=True, **{name: cache}, **given)
    return cache
