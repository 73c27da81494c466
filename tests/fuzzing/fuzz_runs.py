"""Runs the fuzzer on the zoo's model, with no run folder."""

from functools import cache

import tiny
import torch

from vestige.fuzzing.opening import opened
from vestige.fuzzing.options import Options
from vestige.fuzzing.search import Search


@cache
def small_hybrid(dtype="float32"):
    """One linear layer and one attention layer."""
    layers = ["linear_attention", "full_attention"]
    return tiny.build("qwen3_5", num_hidden_layers=2, layer_types=layers).to(getattr(torch, dtype))


def searched(manager, scripts=200, seed=0, dtype="float32", model=None, shrink=True):
    """The findings, up to the first fault. `manager` is a class or a target's name."""
    name, kind = (manager, None) if isinstance(manager, str) else (None, manager)
    with opened(Options(target=name), kind, model or small_hybrid(dtype)) as target:
        target.shrink_attempts *= shrink
        search = Search(target, seed)
        for number in range(scripts):
            search.run(number)
            if search.groups:
                break
        return search.concluded()
