"""The first layers' state, which `match` compares before it pays for the whole model."""

import pytest
import torch
from tiny import FAMILIES, build, random_ids, started_backend, tiny

from vestige.probes.match import _depths


@pytest.mark.parametrize("family", FAMILIES)
def test_a_prefill_that_stops_at_any_layer_leaves_what_a_whole_one_does(family):
    # The one shared token is a call of its own, in which some layers write their state in place and say nothing.
    backend, texts = started_backend(tiny(family, 4096)), [random_ids(1, 0) + random_ids(12, seed) for seed in (1, 2)]
    whole = backend.states_after(texts, None)
    for layer in {*backend.attention_layers, *backend.recurrent_layers}:
        expected = [{slot: tensor for slot, tensor in state.items() if slot.layer <= layer} for state in whole]
        torch.testing.assert_close(backend.states_after(texts, layer + 1), expected)


@pytest.mark.parametrize(("layers", "by_default"), [(8, [1, None]), (24, [1, 3, None])])
def test_only_a_default_audit_of_a_deep_model_takes_a_step_between_the_first_layer_and_all(layers, by_default):
    kinds = (["linear_attention"] * 3 + ["full_attention"]) * (layers // 4)
    backend = started_backend(build("qwen3_5", 4096, num_hidden_layers=layers, layer_types=kinds))
    assert _depths(backend) == [1, None]
    backend.settings = backend.settings.model_copy(update={"few_state_items": True})
    assert _depths(backend) == by_default
