"""The plain reference: stock transformers on one context, with none of the engine's code."""

import inspect
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache


def _device(model: Any) -> torch.device:
    device: torch.device = model.get_input_embeddings().weight.device
    return torch.device("cpu") if device.type == "meta" else device


def _masks(model: Any, length: int, hidden: range, hidden_from: int) -> Any:
    config, at = model.config.get_text_config(), torch.arange(length, device=_device(model))
    blocked = (at > at[:, None]) | ((at >= hidden.start) & (at < hidden.stop) & (at[:, None] >= hidden_from))

    def as_floats(blocked: Tensor) -> Tensor:
        zeros = torch.zeros(1, 1, length, length, dtype=model.dtype, device=at.device)
        return zeros.masked_fill(blocked, torch.finfo(model.dtype).min)

    window, kinds = getattr(config, "sliding_window", None), getattr(config, "layer_types", None)
    sliding = as_floats(blocked | (at[:, None] - at >= (window or length)))
    if kinds and "sliding_attention" in kinds:
        return dict.fromkeys(kinds) | {"full_attention": as_floats(blocked), "sliding_attention": sliding}
    return as_floats(blocked) if kinds else sliding


@torch.no_grad()
def full_forward(model: Any, ids: list[int], hidden: range | None = None, hidden_from: int | None = None) -> Tensor:
    """Logits at every token. Tokens from `hidden_from` (or the end of `hidden`) on may not attend to `hidden`."""
    mask = None if hidden is None else _masks(model, len(ids), hidden, hidden_from or hidden.stop)
    output = model(input_ids=torch.tensor([ids], device=_device(model)), attention_mask=mask, use_cache=False)
    logits: Tensor = output.logits[0].float().cpu()
    return logits


@torch.no_grad()
def in_segments(model: Any, segments: list[list[int]]) -> Tensor:
    """Logits at every token, read a segment a call with the model's own cache."""
    parameters = inspect.signature(model.forward).parameters
    name = next(name for name in ("cache", "past_key_values", "cache_params") if name in parameters)
    cache, done, logits = None, 0, []
    for segment in segments:
        ids = torch.tensor([segment], device=_device(model))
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
def prefilled_cache(model: Any, ids: list[int], positions: list[int], call_sizes: list[int]) -> Any:
    """The model's own cache, after it has read `ids` at these positions in calls of these sizes."""
    parameters = inspect.signature(model.forward).parameters
    name = next(name for name in ("cache", "past_key_values", "cache_params") if name in parameters)
    tokens, places = (torch.tensor([row], device=_device(model)).split(call_sizes, 1) for row in (ids, positions))
    cache = DynamicCache(config=model.config)
    for segment, at in zip(tokens, places, strict=True):
        optional = {"position_ids": at, "logits_to_keep": 1}
        given = {key: value for key, value in optional.items() if key in parameters}
        model(input_ids=segment, use_cache=True, **{name: cache}, **given)
    return cache
