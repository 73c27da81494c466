"""The batched path, on a tiny model of each family."""

from functools import cache
from types import SimpleNamespace

import pytest
import torch
from batched_arms import (
    PASSAGES,
    QUESTIONS,
    check_arms,
    check_greedy_answers,
    check_request_helpers,
    engine_for,
    failed_self_checks,
    read_on,
    reading_at,
    resolve,
    scores_of,
    stock_cache,
)
from tiny import FAMILIES, build, tiny
from transformers import DynamicCache

from vestige.backends.transformers import stock
from vestige.backends.transformers.batched.prefill import BatchedPrefill
from vestige.backends.transformers.model.loaded import LoadedModel
from vestige.core.function import UserFunction
from vestige.errors import UnsupportedModelError

NEED_LINEAR = {
    "state-only",
    "kv-only",
    "unwritten",
    "conv-only",
    "recurrent-only",
    "sham",
    "state-layers:each",
    "blend:0.25",
}
NEED_KV = {"mask", "mask@+1", "mask@-1", "mask:1", "mask-layers:each", "kv-only", "unwritten", "later-kv"}
UNFIT = {
    **dict.fromkeys(["llama", "llama4", "gemma3", "gemma4"], NEED_LINEAR),
    **dict.fromkeys(["qwen4", "qwen4_moe"], {"evict-shift"}),
    "deepseek_v32": NEED_LINEAR | {"evict-shift"},
    "lfm2": {"recurrent-only"},
    "mamba2": NEED_KV | {"evict", "evict-shift", "sink-window", "trim-kv"},
}
QUICK = ("qwen3_5", "gemma4", "lfm2", "mamba2", "llama")
every_family = pytest.mark.parametrize(
    "family", [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in FAMILIES]
)


@cache
def engine_of(family):
    return engine_for(tiny(family))


@every_family
def test_every_arm_equals_stock_transformers(family):
    assert check_arms(engine_of(family)) == UNFIT.get(family, set())


@every_family
def test_the_self_checks_pass(family):
    assert failed_self_checks(engine_of(family)) == []


@every_family
def test_greedy_answers_equal_full_forwards(family):
    check_greedy_answers(engine_of(family))


@every_family
def test_the_request_helpers_do_what_the_built_in_arms_do(family):
    check_request_helpers(engine_of(family))


@pytest.mark.skipif("deepseek_v32" not in FAMILIES, reason="needs a later transformers")
def test_evicting_under_sparse_attention_drops_the_indexers_keys_too():
    model, engine, passage, question = tiny("deepseek_v32"), engine_of("deepseek_v32"), PASSAGES[1], QUESTIONS[1]
    seen = passage.prefix + passage.span + passage.filler
    held, kept = stock_cache(model, seen), [at for at in range(len(seen)) if at not in passage.place]
    assert len(kept) > model.config.index_topk
    for layer in held.layers:
        layer.keys, layer.values = layer.keys[:, :, kept], layer.values[:, :, kept]
        layer.compressed_states["indexer"] = layer.compressed_states["indexer"][:, kept]
    found = engine.prefill_with_logits(reading_at(engine, 8).evicted(), QUESTIONS)[1][1]
    torch.testing.assert_close(found, read_on(model, held, question, len(seen))[-1], atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    "family",
    [name for name in FAMILIES if name not in ("mamba2", "gemma4", "llama4", "qwen4", "qwen4_moe", "deepseek_v32")],
)
def test_masking_some_layers_equals_a_stock_mask_in_those_layers(family):
    model, engine, passage = tiny(family), engine_of(family), PASSAGES[1]
    layers = engine.loaded.layout.attention_layers
    ids = passage.prefix + passage.span + QUESTIONS[1]
    everywhere, nowhere = (
        stock._masks(model, len(ids), hidden, passage.place.stop) for hidden in (passage.place, range(0))
    )
    calls = []

    def swap_mask(module, args, kwargs):
        calls.append(module)
        mask = everywhere if len(calls) == len(layers) else nowhere
        if isinstance(mask, dict):
            mask = mask["sliding_attention" if len(calls) % 2 else "full_attention"]
        return args, kwargs | {"attention_mask": mask}

    attending = [
        module for module in model.modules() if hasattr(module, "is_causal") and "Vision" not in type(module).__name__
    ]
    hooks = [module.register_forward_pre_hook(swap_mask, with_kwargs=True) for module in attending]
    try:
        expected = stock.full_forward(model, ids)[-1]
    finally:
        for hook in hooks:
            hook.remove()
    reading = reading_at(engine, 0)
    last = layers[-1:]
    for state in (
        reading.masked(last),
        reading.redacted(UserFunction("own", lambda request: request.drop_rows(request.span, last))),
    ):
        torch.testing.assert_close(engine.prefill_with_logits(state, QUESTIONS)[1][1], expected, atol=1e-3, rtol=0)
    assert (expected - stock.full_forward(model, ids)[-1]).abs().max() > 0.01


def test_keys_are_moved_rightly_where_those_of_one_position_do_not_span_a_head():
    assert "evict-shift" not in check_arms(engine_for(build("llama", head_dim=48, num_hidden_layers=1)))


def test_doses_are_evenly_spaced_and_nested():
    layout = LoadedModel(build("llama", num_hidden_layers=8)).layout
    arms = [arm for share in (25, 50, 75) for arm in resolve(f"mask:{share}%", layout).values()]
    assert [arm.apply(SimpleNamespace(masked=lambda layers, shift: layers)) for arm in arms] == [
        [0, 4],
        [0, 2, 4, 6],
        [0, 1, 2, 4, 5, 6],
    ]


def test_only_jamba_is_fed_a_token_at_a_time():
    assert [family for family in FAMILIES if engine_of(family).loaded.stepwise] == ["jamba"]


def test_mask_and_evict_agree_at_distance_0_and_differ_after_it():
    engine = engine_of("qwen3_5")
    near, far = (
        [
            scores_of(engine, arm(reading_at(engine, distance)))[1]
            for arm in (BatchedPrefill.masked, BatchedPrefill.evicted)
        ]
        for distance in (0, 8)
    )
    assert near[0] == pytest.approx(near[1], abs=1e-5)
    assert far[0] != pytest.approx(far[1], abs=1e-2)


def test_an_unknown_kind_of_cache_is_refused(monkeypatch):
    class Compressed(type(DynamicCache(config=tiny("llama").config).layers[0])):
        pass

    monkeypatch.setattr("transformers.cache_utils.DYNAMIC_LAYER_TYPE_MAPPING", {"full_attention": Compressed})
    with pytest.raises(UnsupportedModelError, match="unknown kind of cache in layer 0: Compressed"):
        LoadedModel(build("llama"))
