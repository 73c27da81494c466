"""Each gate can fail."""

from dataclasses import replace
from functools import cache

import pytest
import torch
from tiny import FAMILIES, build, random_ids, tiny
from transformers import AutoConfig, AutoModelForCausalLM

from vestige.backends.transformers import calls, scoring
from vestige.backends.transformers.engine import Engine, plan_calls
from vestige.backends.transformers.gates import Gates
from vestige.backends.transformers.indexer import Indexer
from vestige.backends.transformers.model import LoadedModel
from vestige.backends.transformers.state import State
from vestige.errors import UnsupportedModelError


def failed(model, **host_changes):
    loaded = LoadedModel(model)
    vars(loaded).update(host_changes)
    return {gate.name for gate in Gates(Engine(loaded), random_ids(200, 0)).run() if not gate.passed}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", ["recurrent", "conv"])
def test_an_engine_that_drops_linear_state_fails(monkeypatch, kind, dtype):
    model, real = build("qwen3_5").to(dtype), calls.extend
    assert failed(model) == set()

    def forgetful(loaded, state, *rest):
        for slot, tensor in state.linear.items():
            tensor *= slot.kind != kind
        return real(loaded, state, *rest)

    monkeypatch.setattr(calls, "extend", forgetful)
    assert failed(model) >= {"continuation", "oracle"}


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


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 20))])
def test_right_expert_models_pass_in_bfloat16(seed):
    assert failed(coarse_experts(seed)) == set()


def test_a_mask_that_misses_one_token_fails_in_bfloat16(monkeypatch):
    real = State.hide
    monkeypatch.setattr(
        State, "hide", lambda state, ranges, layers: real(state, [[span[1:] for span in own] for own in ranges], layers)
    )
    assert "swap" in failed(coarse_experts())


def test_a_mask_that_hides_nothing_fails_oracle_and_swap(monkeypatch):
    real = calls.visibility
    monkeypatch.setattr(calls, "visibility", lambda positions, hidden, *rest: real(positions, 0 * hidden, *rest))
    assert failed(tiny("qwen3_5")) == {"oracle", "swap"}


def test_an_eviction_that_misses_a_row_fails_oracle(monkeypatch):
    real = State.drop
    monkeypatch.setattr(
        State, "drop", lambda state, ranges: real(state, [[span[:-1] for span in own] for own in ranges])
    )
    assert failed(tiny("qwen3_5")) == failed(coarse_experts()) == {"oracle"}


def test_candidates_scored_from_a_lost_state_fail_continuation(monkeypatch):
    real = calls.branch

    def forgetful(loaded, state, *rest, **options):
        return real(loaded, replace(state, linear={slot: 0 * t for slot, t in state.linear.items()}), *rest, **options)

    monkeypatch.setattr(scoring.calls, "branch", forgetful)
    assert failed(tiny("qwen3_5")) == failed(coarse_experts()) == {"continuation"}


def test_attention_that_sees_ahead_fails_no_op(monkeypatch):
    real = calls.visibility
    monkeypatch.setattr(calls, "visibility", lambda p, hidden, queries, *rest: real(p, hidden, queries + 1, *rest))
    assert "no-op" in failed(tiny("llama"))


def test_a_chunk_taken_for_a_sliding_window_fails_no_op(monkeypatch):
    real = calls.visibility
    monkeypatch.setattr(calls, "visibility", lambda *arguments: real(*arguments[:4]))
    assert "no-op" in failed(tiny("llama4"))


@pytest.mark.skipif("qwen4" not in FAMILIES, reason="needs a later transformers")
def test_an_engine_that_loses_the_indexers_keys_fails_continuation(monkeypatch):
    real = Indexer.pack
    monkeypatch.setattr(Indexer, "pack", lambda *arguments: 0 * real(*arguments))
    assert "continuation" in failed(tiny("qwen4"))


def test_nan_fails_every_gate():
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
        Engine(LoadedModel(AutoModelForCausalLM.from_config(config)))


@pytest.mark.parametrize("seed", range(20))
def test_ragged_rows_are_read_whole_in_few_calls(seed):
    lengths = [length - 3 for length in random_ids(40, seed)]
    steps = list(plan_calls(lengths, 1000))
    assert [sum(step for step, rows in steps if row in rows) for row in range(40)] == lengths
    assert len(steps) <= 8
