"""The kinds of cache that users' redactions return, and what they may do beside changing it."""

import copy
import time
from functools import cache
from unittest.mock import patch

import numpy as np
import pytest
import torch
from batched_arms import engine_for, reading_at, scores_of
from tiny import build, tiny
from transformers import DynamicCache, StaticCache, cache_utils
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from vestige.backends.transformers.batched.prefill import BatchedPrefill
from vestige.core.function import UserFunction
from vestige.core.rendered import Passage
from vestige.errors import RedactionError

needs_fp8 = pytest.mark.skipif(not hasattr(cache_utils, "Fp8QuantizedLayer"), reason="needs a later transformers")


@cache
def engine_of(family):
    return engine_for(tiny(family))


def scores_after(family, redact, prepare=None):
    engine = engine_of(family)
    return scores_of(engine, reading_at(engine, 8).redacted(UserFunction(redact.__name__, redact, prepare)))


def assert_as_in(arm, family, redact, prepare=None, tolerance=1e-3):
    expected = scores_of(engine_of(family), arm(reading_at(engine_of(family), 8)))
    torch.testing.assert_close(scores_after(family, redact, prepare), expected, atol=tolerance, rtol=0)


def twins_after(family, redact, prepare=None):
    """Their span ends the context, so on an attention-only model nothing else has read it."""
    passages = (Passage([5, 6, 7, 8, 9, secret, 4], (range(5, 7),)) for secret in (20, 21))
    function = UserFunction(redact.__name__, redact, prepare)
    runner = engine_of(family).runner
    return runner.differences(*(runner.prefill([one]).redacted(function) for one in passages))[0]


def refilling(make, *, with_span=False):
    def refill(request):
        ids = request.input_ids[0].tolist()
        request.cache, request.next_position = make(request.model.config), 0
        request.read(ids if with_span else ids[: request.span.start] + ids[request.span.stop :])

    return refill


def static(config):
    return StaticCache(config=config, max_cache_len=40)


def fp8(config):
    return cache_utils.QuantizedCache("fp8", config)


@pytest.mark.parametrize("family", ["llama", "gemma3", "qwen3_5", "falcon_h1"])
def test_a_static_cache_is_read_up_to_its_length(family):
    assert_as_in(BatchedPrefill.deleted, family, refilling(static))
    assert twins_after(family, refilling(static)).identical

    def evict(request):
        refilling(static, with_span=True)(request)
        request.drop_rows(request.span)

    assert_as_in(BatchedPrefill.evicted, family, evict)


def test_what_lies_past_a_static_caches_length_is_found():
    def rewind(request):
        refilling(static, with_span=True)(request)
        for layer in request.cache.layers:
            layer.cumulative_length -= len(request.span)

    difference = twins_after("llama", rewind)
    assert not difference.state and difference.storage and "layers[0].keys" in difference.attributes


@needs_fp8
def test_a_quantised_cache_is_read_as_the_model_would_read_it():
    assert_as_in(BatchedPrefill.deleted, "llama", refilling(fp8), tolerance=0.3)
    assert twins_after("llama", refilling(fp8)).identical
    assert twins_after("llama", refilling(fp8, with_span=True)).state


@needs_fp8
def test_a_helper_dequantises_only_the_layer_that_it_is_asked_for():
    def look_at_the_first(request):
        refilling(fp8)(request)
        with patch.object(request.cache.layers[-1], "_dequantize", side_effect=AssertionError):
            assert request.kv(0)[0].shape[2] == request.next_position

    assert twins_after("llama", look_at_the_first).identical


class Doubled(cache_utils.DynamicLayer):
    """Stores something other than what it hands to the model."""

    def update(self, keys, values, *args, **kwargs):
        return tuple(tensor / 2 for tensor in super().update(2 * keys, 2 * values, *args, **kwargs))


class Filtering(DynamicCache):
    hidden = range(0)

    def update(self, *args, **kwargs):
        keys, values = super().update(*args, **kwargs)
        kept = [at for at in range(keys.shape[2]) if at not in self.hidden]
        return keys[:, :, kept], values[:, :, kept]


def test_a_subclass_is_asked_what_the_model_would_get():
    assert_as_in(
        BatchedPrefill.deleted, "llama", refilling(lambda config: cache_utils.Cache(layer_class_to_replicate=Doubled))
    )

    def filter_out(request):
        refilling(lambda config: Filtering(config=config), with_span=True)(request)
        request.cache.hidden = request.span

    assert_as_in(BatchedPrefill.evicted, "llama", filter_out)
    assert twins_after("llama", filter_out).storage


@pytest.mark.skipif(not hasattr(DynamicCache, "get_recurrent_states_to_keep"), reason="needs a later transformers")
@pytest.mark.parametrize("family", ["qwen3_5", "lfm2", "gemma3"])
def test_recording_the_past_and_cropping_is_a_rollback(family):
    def record(request):
        request.cache.activate_past_recording(recurrent_states_to_keep=100)

    def roll_back(request):
        request.cache.crop(request.span.start - request.next_position)
        request.next_position = request.span.start
        request.read(request.input_ids[0, request.span.stop :])

    assert_as_in(BatchedPrefill.deleted, family, roll_back, record)
    assert_as_in(BatchedPrefill.visible, family, lambda request: None, record)
    # With nothing read afterwards, the cropped views still hold the span.
    difference = twins_after(family, roll_back, record)
    assert not difference.state and difference.storage


def test_lists_numpy_integers_and_the_tokenizer_serve_a_request():
    def replay(request):
        assert request.tokenizer is engine_of("qwen3_5").runner.renderer.tokenizer
        request.cache, request.next_position = request.saved, np.int64(request.span.start)
        rest = request.input_ids[0, request.span.stop :].numpy()
        request.read(list(rest[:2]))
        request.read(rest[2:].tolist())

    def evict(request):
        request.drop_rows(np.array(request.span), np.array(request.attention_layers))

    assert_as_in(BatchedPrefill.deleted, "qwen3_5", replay, lambda request: copy.deepcopy(request.cache))
    assert_as_in(BatchedPrefill.evicted, "qwen3_5", evict)


def test_an_attribute_in_which_twins_differ_is_named():
    def stamp(request):
        request.drop_rows(request.span)
        request.cache.redacted_at = time.perf_counter_ns()

    assert twins_after("llama", stamp).attributes == ["redacted_at"]


@pytest.fixture
def wrapped_attention(monkeypatch):
    """Every registered function takes `dropout` by position, and hides what its module says."""

    def wrap(function):
        def attend(module, query, key, value, mask, dropout, **options):
            kept = [at for at in range(key.shape[2]) if at not in getattr(module, "hidden", ())]
            mask = mask if mask is None else mask[..., kept]
            return function(module, query, key[:, :, kept], value[:, :, kept], mask, dropout, **options)

        return attend

    monkeypatch.setattr(
        ALL_ATTENTION_FUNCTIONS, "_local_mapping", {name: wrap(one) for name, one in ALL_ATTENTION_FUNCTIONS.items()}
    )


def test_wrapped_attention_functions_that_hide_nothing_are_harmless(wrapped_attention):
    def drop(request):
        request.drop_rows(request.span)

    assert_as_in(BatchedPrefill.evicted, "llama", drop)


def mark_modules(request):
    for layer in request.model.model.layers:
        layer.self_attn.hidden = request.span


def hook_modules(request):
    def hide(module, args, kwargs):
        mask = kwargs["attention_mask"].clone()
        mask[..., request.span] = False
        return args, kwargs | {"attention_mask": mask}

    for layer in request.model.model.layers:
        layer.self_attn.register_forward_pre_hook(hide, with_kwargs=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("patch", [mark_modules, hook_modules])
def test_a_redaction_that_hides_entries_outside_the_cache_is_refused(wrapped_attention, patch, dtype):
    reading = reading_at(engine_for(build("llama").to(dtype)), 8)
    with pytest.raises(RedactionError, match="changes how the model attends.*request.hide_rows"):
        reading.redacted(UserFunction("own", patch))
