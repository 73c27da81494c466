"""The first layers' state, which `match` compares before it pays for the whole model."""

import pytest
import torch
from tiny import FAMILIES, build, bundled_tokenizer, random_ids, started_backend, tiny

import vestige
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


@pytest.mark.slow
def test_match_finds_what_only_the_last_recurrent_layer_of_a_deep_model_holds(tmp_path):
    def redact(request):
        kept, tokens = request.linear_state(22)["recurrent"], request.input_ids[0].tolist()
        del tokens[request.spans[0].start : request.spans[0].stop]
        request.cache = request.model(torch.tensor([tokens]), use_cache=True).past_key_values
        request.next_position = len(tokens)
        request.linear_state(22)["recurrent"].copy_(kept)

    tokenizer, kinds = bundled_tokenizer(), (["linear_attention"] * 3 + ["full_attention"]) * 6
    model = build("qwen3_5", len(tokenizer), num_hidden_layers=24, layer_types=kinds)
    settings = {"payloads": "code", "n": 5, "distances": 0, "invert_calls": 1, "max_new_tokens": 1, "progress": False}
    result = vestige.audit(model=model, tokenizer=tokenizer, redaction=redact, out=tmp_path / "run", **settings)
    assert (result.summary.findings.gone, result.summary.findings.readable) == ("no", "yes")
