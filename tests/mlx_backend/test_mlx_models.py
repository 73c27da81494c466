"""Which models the mlx backend takes, and that its self-checks can fail."""

import json
from dataclasses import replace

import mlx.core as mx
import mlx.nn as nn
import pytest
import torch
from mlx_lm.generate import generate_step
from mlx_lm.models.cache import CacheList, ChunkedKVCache, KVCache
from mlx_tiny import FAMILIES, build, failures, start, started
from tiny import bundled, bundled_tokenizer

from vestige.backends.mlx import cache as caches
from vestige.backends.mlx import kv
from vestige.backends.mlx.engine import MlxEngine
from vestige.backends.mlx.export import config_changes
from vestige.backends.mlx.model import LoadedModel
from vestige.core.backend import Reply, Sampling
from vestige.engine.held import Held
from vestige.engine.runner import Runner
from vestige.errors import VestigeError
from vestige.store.settings import Settings

QUICK = ("qwen3_5", "gemma3_text")
EVERY_FAMILY = [pytest.param(name, marks=() if name in QUICK else pytest.mark.engines) for name in FAMILIES]


def failed_self_checks(backend):
    return [check.name for check in backend.setup.gates if not check.passed]


@pytest.mark.parametrize("family", EVERY_FAMILY)
def test_replay_is_exact_and_eviction_is_not(family):
    backend = started(family)
    assert not failed_self_checks(backend)
    assert not failures(backend, "replay")
    if backend.attention_layers:
        assert "gone" in failures(backend, "evict", [(5, 3, 4)])


@pytest.mark.engines
@pytest.mark.parametrize(("family", "weight_bits"), [("qwen3_5", None), ("qwen3_next", 4), ("gemma3_text", None)])
def test_in_bfloat16_a_right_replay_passes_and_a_lost_token_does_not(family, weight_bits):
    model = build(
        family, mx.bfloat16, moe_intermediate_size=32, shared_expert_intermediate_size=32, linear_value_head_dim=16
    )
    if weight_bits:
        nn.quantize(model, 32, weight_bits)
    backend = start(model)

    def lose_a_token(request):
        request.cache = request.make_cache()
        request.read(request.input_ids[:, : request.span.start - 1])

    assert (backend.setup.dtype, failed_self_checks(backend)) == ("bfloat16", [])
    assert not failures(backend, "replay")
    assert list(failures(backend, lose_a_token, [(9, 3, 0)])) == ["intact"]


@pytest.mark.parametrize(
    ("family", "kinds"),
    [("mamba", ["conv", "recurrent"]), ("lfm2", ["conv"]), ("kimi_linear", ["conv", "conv", "conv", "recurrent"])],
)
def test_linear_state_is_named_by_how_it_behaves(family, kinds):
    assert [slot.kind for slot in LoadedModel(build(family)).layout.places if slot.layer == 0] == kinds


def forgetting_copy(self, cache, fork=MlxEngine.fork):
    cache = fork(self, cache)
    for layer in caches.linear_layers(cache).values():
        layer.cache = [None] * len(layer.cache)
    return cache


def shifted_tokens(self, tokens, after=Held.after, **options):
    return after(self, [token + 1 for token in tokens], **options)


@pytest.mark.parametrize(
    ("owner", "name", "fault", "expected"),
    [
        (Held, "after", shifted_tokens, {"no-op"}),
        (MlxEngine, "fork", forgetting_copy, {"continuation", "carry"}),
        (
            Runner,
            "score",
            lambda *asked: [Reply(scores=[0.0] * len(own)) for own in asked[3]],
            {"continuation"},
        ),
        (kv, "keep_entries", lambda layer, wanted: None, {"oracle"}),
        (caches, "at_position", lambda cache, position: cache, {"oracle"}),
        (caches.Layout, "extract", lambda self, cache: dict(self.blank), {"snapshot"}),
    ],
    ids=["other tokens", "lost state", "scores", "nothing evicted", "gap closed", "unseen state"],
)
def test_a_planted_fault_fails_its_self_check(monkeypatch, owner, name, fault, expected):
    monkeypatch.setattr(owner, name, fault)
    assert expected <= set(failed_self_checks(start(build("qwen3_5"))))


@pytest.mark.parametrize(
    ("make", "settings", "cause"),
    [
        (lambda: [ChunkedKVCache(8), KVCache()], {}, "ChunkedKVCache"),
        (lambda: [CacheList(KVCache(), KVCache())] * 2, {}, "two caches of one kind"),
        (lambda: [KVCache(), KVCache()], {"max_kv_size": 16}, "ignores max_kv_size"),
        (lambda: [KVCache(), KVCache()], {"kv_bits": 4}, "head size"),
        (lambda: [KVCache(), KVCache()], {"device": "cuda"}, "its own device"),
    ],
)
def test_what_cannot_be_audited_is_refused_with_its_cause(make, settings, cause):
    model = build("llama")
    model.make_cache = make
    with pytest.raises(VestigeError, match=cause):
        start(model, **settings)


def test_a_tokenizer_with_more_tokens_than_the_model_is_refused():
    with pytest.raises(VestigeError, match="the tokenizer has"):
        start(build("llama", vocab_size=1000))


def test_unevenly_spaced_attention_is_not_loaded_as_evenly_spaced():
    kinds = ["linear_attention", "full_attention", "full_attention", "linear_attention"]
    with pytest.raises(VestigeError, match="evenly spaced"):
        config_changes({"model_type": "qwen3_5_text", "layer_types": kinds})


def test_a_folder_that_mlx_lm_cannot_load_is_refused(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "no_such_type"}))
    with pytest.raises(VestigeError, match="mlx-lm cannot load"):
        MlxEngine.load(Settings(model=str(tmp_path)))


@pytest.mark.engines
@pytest.mark.parametrize("name", ["reference", "carrier", "agent"])
def test_a_bundled_model_is_the_one_that_transformers_runs(name):

    settings, tokens = Settings(model=name), list(range(40, 70))
    expected = bundled(name)(torch.tensor([tokens])).logits[0]
    torch.testing.assert_close(MlxEngine.load(settings).forward(tokens), expected, atol=2e-3, rtol=0)


def test_answers_are_those_of_mlx_lm_and_samples_follow_their_seed():
    backend, prompt = started("qwen3_5"), list(range(40, 52))
    (asked,) = backend.read(backend.empty(1), [prompt])
    stock = [int(token) for token, _ in generate_step(mx.array(prompt), backend.engine.model, max_tokens=6)]
    texts = [reply.text for reply in backend.generate([asked, replace(asked, gives_position=False)], 6)]
    assert texts == [bundled_tokenizer().decode(stock)] * 2
    first, again, other = backend.generate([asked] * 3, 6, Sampling(1.0, [1, 1, 2]))
    assert first.text == again.text != other.text


def test_batched_guesses_leave_the_states_that_single_ones_do():
    backend = started("qwen3_5")
    texts = [[9, 8, 7, 6, 5], [9, 8, 4, 6, 5], [9, 8, 7, 3, 6, 5]]
    for text, found in zip(texts, backend.states_after(texts, None), strict=True):
        torch.testing.assert_close(found, backend.empty(1)[0].after(text).tensors, atol=1e-4, rtol=0)
    assert {slot.layer for slot in backend.states_after(texts, 1)[0]} == {0}
