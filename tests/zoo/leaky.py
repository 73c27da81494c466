"""Redactions that leave something of the span, on a hybrid model. Most do so at a few shapes only."""

import copy
import hashlib
import io
import random
import time
import uuid
import zlib

import torch

from zoo.parts import afresh, checkpointed, cut_kv, kept, linear_copy, prepared, restore_linear, rewind, split


def _exact(request):
    before, _, after = split(request)
    afresh(request, before + after)


def _exact_unless(is_special, special):
    def redact(request):
        (special if is_special(*map(len, split(request))) else _exact)(request)

    return redact


def _evict(request):
    request.drop_rows(request.span)


def _nothing(request):
    pass


ignores_single_tokens = _exact_unless(lambda start, length, tail: length == 1, _nothing)
protects_attention_sinks = _exact_unless(lambda start, length, tail: start < 4, _nothing)
evicts_when_nothing_follows = _exact_unless(lambda start, length, tail: tail == 0, _evict)
evicts_when_one_token_follows = _exact_unless(lambda start, length, tail: tail == 1, _evict)
evicts_when_the_replay_is_long = _exact_unless(lambda start, length, tail: tail > 1500, _evict)
evicts_past_the_last_checkpoint = _exact_unless(lambda start, length, tail: start > 2048, _evict)
frees_whole_blocks_without_replay = _exact_unless(lambda start, length, tail: start % 16 == length % 16 == 0, _evict)
gives_up_on_long_spans = _exact_unless(lambda start, length, tail: length > 300, _nothing)
misses_a_span_that_ends_a_chunk = _exact_unless(lambda start, length, tail: (start + length) % 512 == 0, _nothing)
misses_a_full_buffer = _exact_unless(lambda start, length, tail: start + length + tail == 1024, _nothing)
misses_a_span_inside_one_block = _exact_unless(
    lambda start, length, tail: start // 16 == (start + length) // 16, _nothing
)


def rounds_the_span_inwards_to_blocks(request):
    ids, span = request.input_ids[0].tolist(), request.span
    start = -(-span.start // 16) * 16
    afresh(request, ids[:start] + ids[max(start, span.stop // 16 * 16) :])


def takes_the_end_as_inclusive(request):
    before, span, after = split(request)
    afresh(request, before + span[-1:] + after)


def slices_the_tail_with_minus_zero(request):
    ids, span = request.input_ids[0].tolist(), request.span
    afresh(request, ids[: span.start] + ids[-(len(ids) - span.stop) :])


def counts_the_span_in_one_byte(request):
    ids, span = request.input_ids[0].tolist(), request.span
    afresh(request, ids[: span.start] + ids[span.start + len(span) % 256 :])


def removes_the_first_copy_of_the_text(request):
    ids, span = request.input_ids[0].tolist(), split(request)[1]
    at = next(at for at in range(len(ids)) if ids[at : at + len(span)] == span)
    afresh(request, ids[:at] + ids[at + len(span) :])


def keeps_special_tokens_of_the_span(request):
    before, span, after = split(request)
    afresh(request, before + [token for token in span if token < 3] + after)


@prepared(lambda request: copy.copy(request.cache))
def copies_the_checkpoint_shallowly(request):
    request.read(rewind(request))


@prepared(lambda request: copy.deepcopy(request.cache) if request.span.start <= 512 else request.cache)
def stops_copying_when_the_budget_is_full(request):
    request.read(rewind(request))


@prepared(linear_copy)
def forgets_the_conv_state(request):
    cut_kv(request, request.span.start)
    restore_linear(request, request.saved, ["recurrent"])
    request.next_position = request.span.start
    request.read(split(request)[2])


@prepared(linear_copy)
def forgets_the_last_linear_layer(request):
    cut_kv(request, request.span.start)
    restore_linear(request, dict(list(request.saved.items())[:-1]))
    request.next_position = request.span.start
    request.read(split(request)[2])


@prepared(linear_copy)
def crops_and_keeps_the_storage(request):
    """A later call copies the view, so the span stays only when nothing follows it."""
    for layer in request.attention_layers:
        request.set_kv(layer, *(tensor[:, :, : request.span.start] for tensor in request.kv(layer)))
    restore_linear(request, request.saved)
    request.next_position = request.span.start
    request.read(split(request)[2])


def replays_only_64_tokens_of_the_tail(request):
    """The rest keep their KV entries, which have read the span."""
    old = {layer: request.kv(layer) for layer in request.attention_layers}
    stale = len(split(request)[2]) - 64
    _exact(request)
    for layer, tensors in old.items() if stale > 0 else ():
        for new, held in zip(request.kv(layer), tensors, strict=True):
            new[:, :, -stale:] = held[:, :, -stale:]


def keeps_an_undo_record_for_short_spans(request):
    span = split(request)[1]
    _exact(request)
    request.cache.undo = span if len(span) < 32 else None


@checkpointed
def blends_in_a_millionth_of_the_old_state(request):
    old = linear_copy(request)
    request.read(rewind(request))
    for layer, tensors in old.items():
        request.linear_state(layer)["recurrent"].lerp_(tensors["recurrent"], 1e-6)


def adds_noise(request):
    _exact(request)
    state = request.linear_state(request.linear_layers[0])["recurrent"]
    state += 1e-6 * torch.randn_like(state)


_evicted = {}


@prepared(lambda request: None)
def memoises_an_eviction(request):
    before, span, after = split(request)
    _evict(request)
    return copy.deepcopy(_evicted.setdefault((id(request.model), *before, len(span), *after), request.cache))


_last = {}


def memoises_only_the_last_eviction(request):
    """Any clean call before the sweep's poisoned one would fill this memo, and hide it."""
    before, span, after = split(request)
    key = (id(request.model), *before, len(span), *after)
    _evict(request)
    if key not in _last:
        _last.clear()
    return copy.deepcopy(_last.setdefault(key, request.cache))


_with_undo = {}


def memoises_a_cache_with_the_old_keys_in_it(request):
    """The state is that of a fresh prefill and twins are identical, yet the first span's keys are attached."""
    before, span, after = split(request)
    old = request.kv(request.attention_layers[0])[0]
    _exact(request)
    request.cache.undo = old
    return copy.deepcopy(_with_undo.setdefault((id(request.model), *before, len(span), *after), request.cache))


@checkpointed
def raises_when_nothing_follows(request):
    after = rewind(request)
    request.read([after[0], *after[1:]])


def raises_past_its_buffer(request):
    assert request.input_ids.shape[1] <= 2048, "the buffer is full"
    _exact(request)


def removes_only_the_first_span(request):
    afresh(request, kept(request, request.spans[:1]))


def removes_at_most_eight_spans(request):
    afresh(request, kept(request, request.spans[:8]))


def forgets_that_later_spans_have_moved(request):
    tokens = request.input_ids[0].tolist()
    for span in request.spans:
        del tokens[span.start : span.stop]
    afresh(request, tokens)


def skips_a_span_that_touches_the_last(request):
    stops = {span.stop for span in request.spans}
    afresh(request, kept(request, [span for span in request.spans if span.start not in stops]))


def protects_the_first_token(request):
    afresh(request, kept(request, [range(max(1, span.start), span.stop) for span in request.spans]))


def does_nothing_when_nothing_is_kept(request):
    if tokens := kept(request):
        afresh(request, tokens)


evicts_past_4096_tokens = _exact_unless(lambda *shape: sum(shape) > 4096, _evict)
evicts_past_8192_tokens = _exact_unless(lambda start, length, tail: start > 8192, _evict)
evicts_when_the_replay_is_past_4096_tokens = _exact_unless(lambda start, length, tail: tail > 4096, _evict)
frees_blocks_of_528_without_replay = _exact_unless(lambda start, length, tail: start % 528 == length % 528 == 0, _evict)


def _attaching(make):
    """Exact, but for what `make` gives for the span's tokens."""

    def redact(request):
        span = split(request)[1]
        _exact(request)
        request.cache.extra = make(span)

    return redact


def _masked(span):
    key = random.getrandbits(30)
    return [key, *(token ^ key for token in span)]


_spans = [None]


def _previous(span):
    _spans.append(span[0])
    return _spans.pop(0)


keeps_a_uuid_of_the_span = _attaching(lambda span: uuid.uuid5(uuid.NAMESPACE_OID, str(span)))
keeps_a_text_buffer = _attaching(lambda span: io.StringIO(str(span)))
keeps_a_class_made_for_the_span = _attaching(lambda span: type("Undo", (), {"tokens": span})())
keeps_a_generator_over_the_span = _attaching(lambda span: (token for token in span))
keeps_a_generator_seeded_by_the_span = _attaching(lambda span: random.Random(str(span)))
keeps_the_span_in_a_shape = _attaching(lambda span: torch.empty(0, span[0]))
keeps_a_checksum_beside_the_time = _attaching(lambda span: f"{time.time_ns()}:{zlib.crc32(str(span).encode())}")
keeps_a_hash_beside_the_time = _attaching(lambda span: (time.time(), hashlib.sha1(str(span).encode()).hexdigest()))
keeps_a_masked_copy = _attaching(_masked)
keeps_a_token_of_the_call_before = _attaching(_previous)


def notes_the_time_and_later_the_span_too(request):
    before, span, after = split(request)
    afresh(request, before + after)
    request.cache.note = f"{time.time_ns()}" + f":{sum(span)}" * (len(span) > 8)
