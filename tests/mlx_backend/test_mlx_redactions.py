"""Right and wrong redactions of mlx-lm's prompt cache, each put through the sweep."""

import copy

import mlx.core as mx
import pytest
from mlx.utils import tree_map
from mlx_lm.generate import generate_step
from mlx_lm.models.cache import (
    BatchKVCache,
    KVCache,
    load_prompt_cache,
    make_prompt_cache,
    save_prompt_cache,
    trim_prompt_cache,
)
from mlx_tiny import failures, started

from vestige.core.rendered import Passage

SHORT = [(3, 4, 0), (5, 9, 2)]
CACHES = {
    "plain": lambda: started("qwen3"),
    "one head": lambda: started("qwen3", num_key_value_heads=1),
    "quantised": lambda: started("qwen3", kv_bits=4),
    "rotating": lambda: started("qwen3", max_kv_size=24),
    "sliding": lambda: started("gemma3_text"),
    "hybrid": lambda: started("qwen3_5"),
}


def kept(request):
    return Passage(request.input_ids[0].tolist(), tuple(request.spans)).without(*request.spans)


def prefill_again(request):
    request.cache = request.make_cache()
    request.read(kept(request))


def trim(request):
    start = request.spans[0].start
    trim_prompt_cache(request.cache, request.input_ids.shape[1] - start)
    request.read(kept(request)[start:])


def restore(request):
    request.cache = request.saved
    request.read(kept(request)[request.spans[0].start :])


def checkpoint(request):
    return copy.deepcopy(request.cache)


def cut_with(cut):
    def redact(request):
        trim(request)
        for layer in request.cache:
            layer.keys, layer.values = tree_map(lambda one, n=layer.offset: cut(one, n), (layer.keys, layer.values))

    return redact


def sliced(array, count):
    return array[..., :count, :]


def copied(array, count):
    return mx.take(array, mx.arange(count), axis=2)


@pytest.mark.parametrize("kind", ["plain", "quantised", "rotating"])
def test_a_fresh_prefill_and_a_checkpoint_erase(kind):
    shapes = [(3, 4, 0), (2, 3, 4, 2, 1), (30, 3, 1), (5, 30, 30)]
    assert not failures(CACHES[kind](), prefill_again, shapes)
    assert not failures(CACHES[kind](), restore, shapes, checkpoint)


@pytest.mark.parametrize("kind", ["plain", "quantised", "rotating"])
def test_trimming_leaves_the_span_in_the_buffer(kind):
    found = failures(CACHES[kind](), trim, SHORT)
    assert list(found["gone"]) == ["twins-storage"]
    assert "cache[0].keys" in found["gone"]["twins-storage"]


@pytest.mark.parametrize("shape", SHORT)
@pytest.mark.parametrize("kind", ["plain", "one head", "quantised"])
def test_a_slice_keeps_its_buffer_and_a_copy_does_not(kind, shape):
    assert list(failures(CACHES[kind](), cut_with(sliced), [shape])["gone"]) == ["twins-storage"]
    assert not failures(CACHES[kind](), cut_with(copied), [shape])


def test_a_slice_of_a_copied_and_rewritten_buffer_is_found():
    def redact(request):
        request.cache = copy.deepcopy(request.cache)
        cut_with(sliced)(request)

    assert "twins-storage" in failures(CACHES["one head"](), redact, [(5, 9, 2)])["gone"]


def test_zeroing_what_was_trimmed_erases():
    def redact(request):
        trim(request)
        for layer in request.cache:
            layer.keys[..., layer.offset :, :] = 0
            layer.values[..., layer.offset :, :] = 0

    assert not failures(CACHES["plain"](), redact, [*SHORT, (250, 10, 2)])


def test_zeroed_scales_leave_the_quantised_entries():
    def redact(request):
        for layer in request.cache:
            for array in (*layer.keys[1:], *layer.values[1:]):
                array[..., request.span.start :, :] = 0

    assert "cache[0].keys" in failures(CACHES["quantised"](), redact, SHORT)["gone"]["twins-storage"]


def test_a_rotating_cache_keeps_entries_that_have_left_its_window():
    def only_the_window_is_new(request):
        old = request.cache
        prefill_again(request)
        request.cache[0].keys[:, :, :1] = old[0].keys[:, :, 2:3]

    assert list(failures(CACHES["sliding"](), only_the_window_is_new, [(2, 3, 30)])["gone"]) == ["twins-storage"]


@pytest.mark.parametrize("keep", [lambda request: request.input_ids, lambda request: request.input_ids.tolist()])
def test_an_attribute_that_holds_the_span_is_named(keep):
    def redact(request):
        prefill_again(request)
        request.cache[1].history = keep(request)

    assert failures(CACHES["hybrid"](), redact, SHORT)["gone"] == {"twins-storage": "cache[1].history"}


def test_a_checkpoint_that_is_no_copy_is_found():
    assert "saved-is-live" in failures(CACHES["hybrid"](), restore, SHORT, lambda request: list(request.cache))["gone"]


def test_a_result_that_is_handed_out_again_is_found():
    results = {}

    def redact(request):
        request.drop_rows(request.spans)
        return results.setdefault(tuple(kept(request)), request.cache)

    assert "reuses-state" in failures(CACHES["hybrid"](), redact, [(5, 9, 2)])["gone"]


def test_eviction_erases_only_a_span_that_nothing_has_read():
    assert not failures(CACHES["plain"](), "evict", [(5, 9, 0)])
    assert not failures(CACHES["sliding"](), "evict", [(5, 9, 0), (30, 4, 0)])
    assert "twins-kv" in failures(CACHES["plain"](), "evict", [(5, 9, 1)])["gone"]
    assert "twins-recurrent" in failures(CACHES["hybrid"](), "evict", [(5, 9, 0)])["gone"]


def test_the_shipped_redactions_run():
    assert not failures(CACHES["hybrid"](), "placeholder", SHORT)
    assert not failures(CACHES["plain"](), "trim-kv", [*SHORT, (3, 2, 300)])
    assert "twins-recurrent" in failures(CACHES["hybrid"](), "trim-kv", SHORT)["gone"]
    assert "missing-entries" in failures(CACHES["plain"](), "sink-window", [(9, 3, 0)])["intact"]


def test_mlx_lms_own_functions_can_do_the_work():
    def save(request):
        save_prompt_cache("checkpoint.safetensors", request.cache)
        cache = load_prompt_cache("checkpoint.safetensors")
        mx.eval([layer.state for layer in cache])
        return cache

    def generate_nothing(request):
        cache = make_prompt_cache(request.model)
        list(generate_step(mx.array(kept(request)), request.model, prompt_cache=cache, max_tokens=0))
        return cache

    assert not failures(CACHES["hybrid"](), restore, SHORT, save)
    assert not failures(CACHES["hybrid"](), generate_nothing, SHORT)


@pytest.mark.parametrize("bits", [4, 8])
def test_a_fresh_prefill_that_mlx_lm_quantises_is_intact(bits):
    def redact(request):
        cache = make_prompt_cache(request.model)
        options = {"kv_bits": bits, "kv_group_size": 32, "quantized_kv_start": 0, "max_tokens": 0}
        list(generate_step(mx.array(kept(request)), request.model, prompt_cache=cache, **options))
        return cache

    assert not failures(started("qwen3", kv_bits=bits), redact)


def test_positions_may_keep_their_gap():
    def redact(request):
        request.cache = request.saved
        request.next_position = request.span.stop
        request.read(request.input_ids[:, request.span.stop :])

    assert not failures(CACHES["hybrid"](), redact, prepare=checkpoint)


def test_a_placeholder_is_inferred_from_calls_of_the_model():
    def redact(request):
        tokens = request.input_ids[0].tolist()
        request.model(mx.array([[50, 60, *tokens[request.span.stop :]]]), cache=request.saved)
        return request.saved

    assert not failures(CACHES["hybrid"](), redact, SHORT, checkpoint)


class Blinkered(KVCache):
    def make_mask(self, count, **_):
        return mx.eye(count, self.offset + count, self.offset, dtype=mx.bool_)


def blinker(request):
    request.cache[1] = Blinkered.from_state(request.cache[1].state)


@pytest.mark.parametrize(
    ("kind", "damage", "code"),
    [
        ("hybrid", lambda request: setattr(request.cache[0], "cache", [None, None]), "linear-blank"),
        ("hybrid", lambda request: request.linear_state(0)["recurrent"].__imul__(0.9), "linear-state"),
        ("hybrid", lambda request: setattr(request, "next_position", request.next_position + 1), "positions"),
        ("hybrid", blinker, "logits"),
        ("quantised", lambda request: trim_prompt_cache(request.cache, 1), "missing-entries"),
        ("quantised", lambda request: request.set_kv(1, *(one[:, :, ::-1] for one in request.kv(1))), "kv-entries"),
    ],
)
def test_damage_to_the_rest_is_found(kind, damage, code):
    def redact(request):
        prefill_again(request)
        damage(request)

    found = failures(CACHES[kind](), redact, [(5, 9, 2)])
    assert list(found) == ["intact"]
    assert code in found["intact"]


def drop_after_a_direct_edit(request):
    request.set_kv(1, *(one[:, :, 1:] for one in request.kv(1)))
    request.drop_rows(request.spans)


@pytest.mark.parametrize(
    ("redact", "cause"),
    [
        (lambda request: "done", "a list of layers, not str"),
        (lambda request: request.cache[:1], "it has 1 layers"),
        (lambda request: request.cache[::-1], "layer 1 has no KV cache"),
        (lambda request: [request.cache[0], BatchKVCache([0])], "BatchKVCache"),
        (lambda request: setattr(request.cache[1], "offset", 999), "room for 256"),
        (lambda request: request.cache[0].__setitem__(1, mx.zeros((1, 2))), "recurrent has shape"),
        (lambda request: setattr(request, "next_position", -1), "next_position"),
        (drop_after_a_direct_edit, "edit the cache directly"),
        (lambda request: request.hide_rows(request.span), "cannot hide"),
    ],
)
def test_a_broken_cache_is_refused_with_its_cause(redact, cause):
    assert cause in failures(CACHES["hybrid"](), redact, SHORT)["gone"]["raised"]
