"""Each self-check can fail."""

import random
from functools import cache, partial
from types import SimpleNamespace

import pytest
import torch
from faults import FAULTS
from tiny import FAMILIES, build, bundled, bundled_tokenizer, random_ids, self_checks_of, tiny
from transformers import AutoConfig, AutoModelForCausalLM

from vestige.backends.transformers.batched import calls
from vestige.backends.transformers.batched.model import BatchedModel, plan_calls
from vestige.backends.transformers.engine import TransformersEngine
from vestige.backends.transformers.model.indexer import Indexer
from vestige.backends.transformers.model.loaded import LoadedModel
from vestige.engine import self_checks
from vestige.errors import UnsupportedModelError
from vestige.payloads.filler import sentences


def checks_of(model, **host_changes):
    loaded = LoadedModel(model)
    vars(loaded).update(host_changes)
    return self_checks_of(BatchedModel(loaded), random_ids(200, 0))


def failed(model, **host_changes):
    return {check.name for check in checks_of(model, **host_changes).run() if not check.passed}


def test_jamba_fed_many_tokens_at_once_fails_carry():
    assert "carry" in failed(tiny("jamba"), stepwise=False)


def test_a_model_whose_state_does_nothing_fails_carry():
    model = build("lfm2")
    for name, weight in model.named_parameters():
        if name.endswith("conv.conv.weight"):
            weight.data[:, :, :-1] = 0
    assert failed(model) == {"carry"}


@cache
def coarse_experts(seed=0):
    return build("qwen3_5_moe", seed=seed).bfloat16()


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.exhaustive) for seed in range(1, 20))])
def test_right_expert_models_pass_in_bfloat16(seed):
    assert failed(coarse_experts(seed)) == set()


@cache
def deep():
    kinds = ["linear_attention"] * 3 + ["full_attention"]
    return build("qwen3_5", seed=4, num_hidden_layers=64, layer_types=kinds * 16)


@pytest.mark.slow
def test_a_deep_model_that_amplifies_rounding_passes_in_float32():
    checks = checks_of(deep())
    assert checks.tolerance > 1e-3 and all(check.passed for check in checks.run())
    assert self_checks.amplifies_rounding(checks.runner, checks.tolerance)
    assert not self_checks.amplifies_rounding(checks.runner, 1e-3)


@pytest.mark.parametrize(("nudge", "tolerance"), [(1, 1e-3), (1e6, 0.03)])
def test_the_float32_tolerance_is_bounded_on_both_sides(monkeypatch, nudge, tolerance):
    def nudged(engine, real=self_checks.rounded_otherwise):
        info = SimpleNamespace(epsilon=nudge * engine.info.epsilon)
        return real(SimpleNamespace(info=info, hook_embedding=engine.hook_embedding))

    monkeypatch.setattr(self_checks, "rounded_otherwise", nudged)
    assert checks_of(tiny("qwen3_5")).tolerance == tolerance


def test_a_stock_cache_that_loses_its_state_does_not_widen_the_float32_tolerance(monkeypatch):
    monkeypatch.setattr(TransformersEngine, "extend", lambda self, cache, tokens, position, every: self.forward(tokens))
    checks = checks_of(tiny("qwen3_5"))
    assert checks.draws[0].noise().median() > 0.03 and checks.tolerance == 1e-3


EXPECTED = {
    "recurrent state lost": {"continuation", "oracle"},
    "conv state lost": {"continuation", "oracle"},
    "candidates scored from a lost state": {"continuation"},
    "the mask hides nothing": {"swap"},
    "the mask misses one token": {"swap"},
    "eviction misses one token": {"oracle"},
    "attention sees one token ahead": {"continuation"},
}


@pytest.mark.parametrize(
    "make",
    [
        partial(tiny, "qwen3_5"),
        pytest.param(coarse_experts, marks=pytest.mark.slow),
        pytest.param(deep, marks=pytest.mark.exhaustive),
    ],
    ids=["float32", "bfloat16 with experts", "deep float32"],
)
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_fails_its_self_checks(fault, make):
    with FAULTS[fault]():
        assert failed(make()) >= EXPECTED[fault]


@pytest.mark.parametrize(
    ("fault", "gate"), [("attention sees one token ahead", "no-op"), ("the mask hides nothing", "oracle")]
)
def test_in_float32_a_second_self_check_fails_too(fault, gate):
    with FAULTS[fault]():
        assert gate in failed(tiny("llama"))


def test_a_fault_within_the_wider_limit_of_carry_fails_continuation(monkeypatch):
    def leaking_steps(fusion, state, ids, *rest):
        for slot, tensor in state.linear.items():
            tensor *= 0.9 if slot.kind == "recurrent" and ids.shape[1] == 1 else 1
        return extend(fusion, state, ids, *rest)

    extend, text = calls.extend, bundled_tokenizer()(sentences(random.Random(0), 60))["input_ids"]
    checks = self_checks_of(BatchedModel(LoadedModel(bundled.__wrapped__("carrier").half())), text)
    assert checks.continuation().passed
    monkeypatch.setattr(calls, "extend", leaking_steps)
    assert checks.tolerance < checks.carry().error < checks.carry().tolerance
    assert not checks.continuation().passed


def test_a_chunk_taken_for_a_sliding_window_fails_no_op(monkeypatch):
    real = calls.visibility
    monkeypatch.setattr(calls, "visibility", lambda *arguments: real(*arguments[:4]))
    assert "no-op" in failed(tiny("llama4"))


@pytest.mark.skipif("qwen4" not in FAMILIES, reason="needs a later transformers")
def test_an_engine_that_loses_the_indexers_keys_fails_continuation(monkeypatch):
    real = Indexer.pack
    monkeypatch.setattr(Indexer, "pack", lambda *arguments: 0 * real(*arguments))
    assert "continuation" in failed(tiny("qwen4"))


def test_nan_fails_every_self_check():
    model = build("qwen3_5")
    model.lm_head.weight.data[5] = torch.nan
    assert len(failed(model)) == 5


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("gpt2", {"n_embd": 32, "n_layer": 2, "n_head": 2}),
        (
            "gemma2",
            {
                "hidden_size": 32,
                "num_hidden_layers": 2,
                "intermediate_size": 32,
                "head_dim": 8,
                "sliding_window": 16,
            },
        ),
        (
            "mistral",
            {"hidden_size": 64, "num_hidden_layers": 2, "intermediate_size": 32, "sliding_window": 16},
        ),
    ],
)
def test_learned_positions_soft_capping_and_uniform_windows(model_type, settings):
    config = AutoConfig.for_model(model_type, vocab_size=128, initializer_range=0.2, **settings)
    assert failed(AutoModelForCausalLM.from_config(config, attn_implementation="eager")) == set()


def test_a_model_with_attention_of_its_own_making_is_refused():
    config = AutoConfig.for_model("bloom", vocab_size=128, hidden_size=16, n_layer=2, n_head=2)
    with pytest.raises(UnsupportedModelError):
        BatchedModel(LoadedModel(AutoModelForCausalLM.from_config(config)))


@pytest.mark.parametrize("seed", range(20))
def test_ragged_rows_are_read_whole_in_few_calls(seed):
    lengths = [length - 3 for length in random_ids(40, seed)]
    steps = list(plan_calls(lengths, 1000))
    assert [sum(step for step, rows in steps if row in rows) for row in range(40)] == lengths
    assert len(steps) <= 8
