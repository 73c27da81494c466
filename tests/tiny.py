"""Tiny random models of every supported family, and the bundled models. All are cached: do not mutate them."""

import json
import math
from functools import cache
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, cache_utils

from vestige.backends.transformers.batched.runner import BatchedRunner
from vestige.backends.transformers.batched.self_checks import BatchedSelfChecks
from vestige.backends.transformers.engine import TransformersEngine
from vestige.core.backend import BACKENDS
from vestige.core.renderer import Renderer
from vestige.core.tokenizer import load_tokenizer
from vestige.reference import locate
from vestige.store.settings import Settings
from vestige.study.study import make_study

CONFIGS = json.loads((Path(__file__).parent / "families.json").read_text())
# Sparse attention needs the cache layer that later releases of transformers have.
_INDEXED = ("qwen4", "qwen4_moe", "deepseek_v32")
FAMILIES = [name for name in CONFIGS if name not in _INDEXED or hasattr(cache_utils, "DynamicCompressedLayer")]


def build(family, vocabulary=128, seed=0, **changes):
    settings = json.loads(json.dumps(CONFIGS[family]))
    settings.get("text_config", settings).update(vocab_size=vocabulary, **changes)
    return remembering(AutoConfig.for_model(settings.pop("model_type"), **settings), seed)


def remembering(config, seed=0, loader=AutoModelForCausalLM):
    """Stock initialisation forgets at once, which would hide a lost state. These weights remember."""
    torch.manual_seed(seed)
    model = loader.from_config(config).eval()
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if "A_log" in name:
                weight.fill_(math.log(0.05))
            elif "dt_bias" in name or name.endswith("dt_proj.bias"):
                weight.fill_(-1)
            elif "conv" in name and weight.ndim == 3:
                weight.normal_(0, 0.5)
            elif weight.ndim >= 2:
                weight.normal_(0, weight.shape[-1] ** -0.5)
    return model


tiny = cache(build)


@cache
def bundled(name):
    return AutoModelForCausalLM.from_pretrained(locate(name))


@cache
def bundled_tokenizer():
    return AutoTokenizer.from_pretrained(locate("reference"))


def runner_of(model, batched=None):
    return BatchedRunner(Settings(), Renderer(bundled_tokenizer()), TransformersEngine(model), batched)


def runner_around(batched):
    """For a `BatchedModel` that a test has made, and may have changed."""
    runner = runner_of(batched.loaded.model, batched)
    runner.engine.loaded = runner.engine._calls = runner.loaded = batched.loaded
    return runner


def self_checks_of(batched, text):
    return BatchedSelfChecks(runner_around(batched), text)


@cache
def started_backend(model):
    backend = runner_of(model)
    backend.start([])
    return backend


def saved(model, folder, tokenizer=None):
    """As a checkpoint on the hub is."""
    model.save_pretrained(folder)
    (tokenizer or bundled_tokenizer()).save_pretrained(folder)
    return str(Path(folder).resolve())


def started_from(folder, **options):
    """The backend and its setup, as `vestige check --model FOLDER` has them."""
    study = make_study(None, {"model": str(folder), **options})
    backend = BACKENDS[study.backend].open(study, Renderer(load_tokenizer(study)))
    return backend, backend.start([])


def random_ids(count, seed):
    return torch.randint(3, 120, (count,), generator=torch.Generator().manual_seed(seed)).tolist()
