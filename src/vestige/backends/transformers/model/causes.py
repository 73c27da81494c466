"""Why a model cannot be audited. Asked only once a trial or a self-check has failed, so none can refuse a right one."""

import copy
from contextlib import suppress
from typing import Any

import torch
from transformers import DynamicCache

from vestige.backends.transformers import stock
from vestige.backends.transformers.model.cache import cache_keyword

_IDS = [3, 4, 5]
_ROUNDING_STEPS = 16


def _run(model: Any, **arguments: Any) -> Any:
    with torch.no_grad():
        return model(input_ids=torch.tensor([_IDS], device=stock.device_of(model)), use_cache=True, **arguments)


def _differ(model: Any, first: Any, second: Any) -> bool:
    rounding = max(1e-3, _ROUNDING_STEPS * torch.finfo(model.dtype).eps)
    return bool((first.logits - second.logits).float().norm() > rounding * first.logits.float().norm())


def own_cache(model: Any) -> str | None:
    with suppress(Exception):  # The model's own code.
        if (kind := type(_run(model)[cache_keyword(model)])) is not DynamicCache:
            return f"keeps its state in a cache class of its own, {kind.__name__}"
    return None


def own_positions(model: Any) -> str | None:
    if "position_ids" not in stock.arguments_of(model):
        return "takes no position_ids, so the contexts of a batch cannot each have their own"
    with suppress(Exception):
        positions = torch.arange(len(_IDS), device=stock.device_of(model))[None]
        if _differ(model, _run(model), _run(model, position_ids=positions)):
            return "does not count its positions from 0"
    return None


def state_outside_the_cache(model: Any) -> str | None:
    with suppress(Exception):
        name = cache_keyword(model)
        positions = torch.arange(len(_IDS), 2 * len(_IDS), device=stock.device_of(model))[None]
        cache = DynamicCache(config=model.config)
        _run(model, **{name: cache})
        if _differ(model, *(_run(model, position_ids=positions, **{name: copy.deepcopy(cache)}) for _ in range(2))):
            return "keeps state outside its cache, where no redaction of the cache reaches it"
    return None
