"""Tiny random mlx-lm models, and the checks that an audit runs on them."""

import copy
import json
import math
from functools import cache
from importlib import import_module
from pathlib import Path

import mlx.core as mx
from mlx.utils import tree_map_with_path
from tiny import bundled_tokenizer

from vestige.auditing.choice import function_arm
from vestige.auditing.state_checks import StateChecks
from vestige.checks.subject import Subject
from vestige.core.arm import ARMS
from vestige.core.backend import BACKENDS
from vestige.core.function import UserFunction
from vestige.core.renderer import Renderer
from vestige.store.settings import Settings

FAMILIES = json.loads((Path(__file__).parent / "families.json").read_text())
COMMON = FAMILIES.pop("common")
"""Each family takes the keys that it knows."""


def build(family, dtype=mx.float32, seed=0, **changes):
    """Stock initialisation forgets at once, which would hide a lost state. These weights remember."""
    module = import_module(f"mlx_lm.models.{family}")
    config = copy.deepcopy({"model_type": family, **COMMON, **FAMILIES.get(family, {}), **changes})
    mx.random.seed(seed)
    model = module.Model(module.ModelArgs.from_dict(config))

    def drawn(path, weight):
        if "A_log" in path:
            return mx.full(weight.shape, math.log(0.05))
        if "dt_bias" in path or path.endswith("dt_proj.bias"):
            return mx.full(weight.shape, -1, dtype)
        if weight.ndim < 2:
            return weight.astype(dtype)
        return (mx.random.normal(weight.shape) * (0.5 if "conv.w" in path or "conv1d" in path else 32**-0.5)).astype(
            dtype
        )

    model.update(tree_map_with_path(drawn, model.parameters()))
    mx.eval(model.parameters())
    return model


def start(model, **settings):
    backend = BACKENDS["mlx"].open(Settings(backend="mlx", **settings), Renderer(bundled_tokenizer()), model)
    backend.setup = backend.start([])
    return backend


@cache
def started(family, kv_bits=None, max_kv_size=None, **changes):
    return start(build(family, **changes), kv_bits=kv_bits, max_kv_size=max_kv_size)


def failures(backend, redaction, shapes=((3, 4, 0), (5, 9, 6), (20, 3, 18)), prepare=None):
    """The codes of what a sweep over these shapes finds wrong, by finding; and its causes' texts."""
    arm = ARMS[redaction] if isinstance(redaction, str) else function_arm(UserFunction("test", redaction, prepare))
    *_, sweep = StateChecks(Subject(backend, arm), 1024).sweeper.steps(list(shapes), shrink=False)
    return {failure.finding: {cause.code: cause.text for cause in failure.causes} for failure in sweep.failures}
