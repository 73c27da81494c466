"""Built-in relays, after the published designs."""

import re
from collections.abc import Collection
from functools import partial
from itertools import pairwise
from typing import Any

from vestige.core.arm import is_function
from vestige.core.function import UserFunction
from vestige.errors import VestigeError, unknown

LATENT_STEPS = 4
_CHOSEN_LAYERS = re.compile(r"layers:(\d{1,4}(-\d{1,4})?)(\+\d{1,4}(-\d{1,4})?)*")


def _whole(request: Any) -> None:
    pass


def _clear_linear_state(request: Any, layers: Collection[int]) -> None:
    for layer in layers:
        for state in request.linear_state(layer).values():
            state[:] = 0


def _layers(request: Any, chosen: set[int] | None = None) -> None:
    every = sorted({*request.attention_layers, *request.linear_layers})
    chosen = chosen or set(every[len(every) // 2 :])
    if missing := chosen.difference(every):
        raise VestigeError(f"layer {min(missing)} holds no state. These do: {every}")
    request.drop_rows(range(request.input_ids.shape[1]), set(request.attention_layers) - chosen)
    _clear_linear_state(request, set(request.linear_layers) - chosen)


def _filtered(request: Any) -> None:
    request.drop_rows(request.spans)


def _no_recurrent(request: Any) -> None:
    _clear_linear_state(request, request.linear_layers)


def _latent(request: Any) -> None:
    """Each step feeds the last hidden state back, scaled to the size of an embedding."""
    import torch

    from vestige.backends.transformers.model.cache import cache_keyword

    model, request.cache = request.model, request.make_cache()
    size = model.get_input_embeddings()(request.input_ids[:, :1]).norm()
    inputs, positions = {"input_ids": request.input_ids}, range(request.input_ids.shape[1])
    for _ in range(1 + LATENT_STEPS):
        inputs |= {cache_keyword(model): request.cache}
        inputs["position_ids"] = torch.tensor([positions], device=request.input_ids.device)
        hidden = model.base_model(**inputs, use_cache=True).last_hidden_state[:, -1:]
        request.next_position = positions.stop
        inputs, positions = {"inputs_embeds": hidden * size / hidden.norm()}, range(positions.stop, positions.stop + 1)


def _clean(request: Any) -> None:
    import warnings

    from vestige.context.context import Context
    from vestige.errors import LeftoverWarning

    tokens, context = request.input_ids[0].tolist(), Context(request._engine)
    edges = [0, *(edge for span in request.spans for edge in (span.start, span.stop)), len(tokens)]
    parts = enumerate(pairwise(edges))
    handles = [context.append(tokens[start:stop], private=bool(index % 2)) for index, (start, stop) in parts]
    with warnings.catch_warnings(action="ignore", category=LeftoverWarning):  # The report names echoes.
        context.erase(handles[1::2])
    request.cache, request.next_position = request._engine.fork(context.cache), len(context)


RELAYS = {
    "whole": ("the whole cache", _whole),
    "layers": ("the upper half of the layers, or those named, as in layers:0-3+8", _layers),
    "filtered": ("the cache without the private KV entries", _filtered),
    "no-recurrent": ("the KV cache, with no linear state", _no_recurrent),
    "latent": (f"the whole cache after {LATENT_STEPS} latent steps, as in LatentMAS", _latent),
    "clean": ("the cache of a Context that erased the private spans", _clean),
}


def canonical(typed: object) -> str:
    """The spelling under which a relay is stored. Raises ValueError, for a settings validator."""
    name = str(typed).strip()
    if is_function(name):
        return name
    folded = name.lower().replace("_", "-")
    if folded not in RELAYS and not _CHOSEN_LAYERS.fullmatch(folded):
        raise ValueError(unknown("relay", name, [*RELAYS, "FILE.py:FUNC", "MODULE:FUNC"]))
    if any(int(low) > int(high) for low, high in re.findall(r"(\d+)-(\d+)", folded)):
        raise ValueError("write a range of layers from the lower to the higher")
    return folded


def built_in(name: str) -> UserFunction:
    if name in RELAYS:
        return UserFunction(name, RELAYS[name][1])
    ranges = re.findall(r"(\d+)(?:-(\d+))?", name)
    chosen = {layer for low, high in ranges for layer in range(int(low), int(high or low) + 1)}
    return UserFunction(name, partial(_layers, chosen=chosen))
