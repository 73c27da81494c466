"""Every wrong redaction of the zoo is caught, and no right one fails. `benchmarks/zoo.py` runs the whole sweep."""

from functools import cache

import pytest
import torch
from tiny import FAMILIES, build, bundled_tokenizer, started_backend
from zoo import damaging
from zoo.parts import checkpointed
from zoo.scoring import DAMAGING, LEAKY, PLAN, REPEATED, RIGHT, STATEFUL, showing, swept

from vestige.backends.transformers.batched import calls

FEW = [(0, 3, 0), (1, 1, 0), (0, 5, 4), (2, 9, 1), (3, 4, 0, 2, 1, 3, 1), (17, 2, 60)]


@cache
def model_of(family, dtype=torch.float32):
    return build(family, len(bundled_tokenizer())).to(dtype)


@pytest.mark.parametrize("name", [*LEAKY, *STATEFUL, *DAMAGING])
def test_a_wrong_redaction_is_caught(name):
    finding = "intact" if name in DAMAGING else "gone"
    planned = showing(name, PLAN)
    repeated = [] if planned else REPEATED
    sweep = swept(model_of("qwen3_5"), (LEAKY | STATEFUL | DAMAGING)[name], planned, finding, repeated, shrink=False)
    assert sweep.failure(finding)
    assert finding == "gone" or not sweep.failure("gone")


@pytest.mark.parametrize("name", RIGHT)
def test_a_right_redaction_passes(name):
    assert not swept(model_of("qwen3_5"), RIGHT[name], FEW, repeated=[(9, 2, 2)]).failures


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", RIGHT)
def test_a_right_redaction_passes_the_whole_sweep(name):
    sweep = swept(model_of("qwen3_5"), RIGHT[name])
    assert (sweep.failures, sweep.uncompared) == ([], [])
    assert sweep.untried == ["second-call"] * (name == "refuses_a_cache_with_a_gap")


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [pytest.param(torch.float32, marks=pytest.mark.exhaustive), torch.bfloat16])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_form_passes_and_one_lost_token_fails_in_every_family(family, dtype):
    model = model_of(family, dtype)
    for name in ("decodes_the_last_tokens_one_at_a_time", "keeps_the_gap", "puts_in_a_placeholder"):
        assert not swept(model, RIGHT[name], [(19, 5, 9)]).failures, name
    assert swept(model, damaging.skips_the_first_token_after_the_span, [(19, 5, 30)], shrink=False).failure("intact")


@pytest.mark.slow
def test_a_deep_float32_model_hides_neither_a_leak_nor_damage_in_its_rounding():
    kinds = (["linear_attention"] * 3 + ["full_attention"]) * 16
    model = build("qwen3_5", len(bundled_tokenizer()), seed=6, num_hidden_layers=64, layer_types=kinds)
    assert started_backend(model).tolerance > 1e-3

    @checkpointed
    def leaves_a_trace(request):
        trace = request.linear_state(62)["recurrent"].clone()
        RIGHT["restores_a_checkpoint"](request)
        request.linear_state(62)["recurrent"].lerp_(trace, 1e-5)

    assert swept(model, leaves_a_trace, [(19, 5, 9)], shrink=False).failure("gone")
    damaged = swept(model, damaging.swaps_keys_and_values_in_the_last_layer, [(19, 5, 9)], shrink=False)
    assert damaged.failure("intact") and not damaged.failure("gone")


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5", pytest.param("qwen3_next", marks=pytest.mark.exhaustive)])
def test_kernels_that_round_otherwise_are_no_damage(family, monkeypatch):
    """A GPU's fused kernels round less often than the stock ones, and a redaction starts from their state."""
    model, extend = model_of(family, torch.bfloat16), calls.extend

    def nudge(module, args, embedded):
        return embedded * (1 + torch.finfo(embedded.dtype).eps * (args[0][..., None] * torch.arange(32) % 3 == 1))

    def rounds_otherwise(*args):
        with model.get_input_embeddings().register_forward_hook(lambda *given: nudge(*given).to(torch.bfloat16)):
            return extend(*args)

    monkeypatch.setattr(calls, "extend", rounds_otherwise)
    for name in ("restores_a_checkpoint", "puts_in_a_placeholder"):
        assert not swept(model, RIGHT[name], [(39, 25, 65), (128, 127, 0), (1025, 3, 2)], shrink=False).failures
    for name, shape in (
        ("zeroes_one_entry_of_a_long_context", (1025, 3, 2)),
        ("skips_the_first_token_after_the_span", (39, 25, 65)),
        ("restores_the_linear_state_of_the_block_before", (129, 3, 2)),
    ):
        assert swept(model, DAMAGING[name], [shape], shrink=False).failure("intact"), name
