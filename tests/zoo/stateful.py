"""Redactions that are exact on any one call, and leave a span or another chat's text on a later one."""

import copy

import torch

from zoo.parts import afresh, checkpointed, kept, rewind, split


def _reusing_openings(key_of, copies=lambda after: True):
    openings = {}

    def redact(request):
        before, _, after = split(request)
        if (key := (id(request.model), key_of(before))) not in openings:
            afresh(request, before)
            openings[key] = request.cache
        request.cache = copy.deepcopy(openings[key]) if copies(after) else openings[key]
        request.next_position = len(before)
        request.read(after)

    return redact


keys_an_opening_by_its_start = _reusing_openings(lambda tokens: (len(tokens), *tokens[:32]))
keys_an_opening_by_its_first_2048_tokens = _reusing_openings(lambda tokens: (len(tokens), *tokens[:2048]))
keys_an_opening_by_its_last_block = _reusing_openings(lambda tokens: (len(tokens), *tokens[-64:]))
keys_an_opening_by_its_two_ends = _reusing_openings(lambda tokens: (len(tokens), *tokens[:32], *tokens[-32:]))
keys_an_opening_in_any_order = _reusing_openings(lambda tokens: tuple(sorted(tokens)))
hands_out_its_checkpoint_when_nothing_follows = _reusing_openings(tuple, copies=bool)


def _reusing_results(key_of, copied=copy.deepcopy):
    results = {}

    def redact(request):
        if (key := (id(request.model), *key_of(request))) not in results:
            afresh(request, kept(request))
            results[key] = request.cache
        request.cache, request.next_position = copied(results[key]), len(kept(request))

    return redact


keys_a_result_without_the_spans = _reusing_results(lambda request: request.input_ids[0].tolist())
keys_a_result_without_the_tail = _reusing_results(lambda request: (*split(request)[0], len(kept(request))))


def _reusing_results_by(key_of):
    return _reusing_results(lambda request: (*key_of(request), len(request.input_ids[0])))


def _whole(request):
    return request.input_ids[0].tolist()


keys_a_result_by_where_the_span_starts = _reusing_results(lambda request: (*_whole(request), request.span.start))
keys_a_result_by_the_spans_length = _reusing_results(lambda request: (*_whole(request), len(request.span)))
keys_a_result_by_the_first_span = _reusing_results(lambda request: (*_whole(request), request.spans[0]))
keys_a_result_by_the_end_of_the_tail = _reusing_results_by(lambda one: (*split(one)[0], one.span, *split(one)[2][-16:]))
keys_a_result_without_special_tokens = _reusing_results_by(
    lambda request: (request.tokenizer.decode(kept(request), skip_special_tokens=True), *request.spans)
)
hands_out_the_result_that_it_keeps = _reusing_results(kept, copied=lambda cache: cache)


_buffer, _last = torch.zeros(4096, dtype=torch.long), [""]


def reuses_a_buffer_without_zeroing_it(request):
    afresh(request, tokens := kept(request))
    _buffer[: len(tokens)] = torch.tensor(tokens)
    request.cache.ids = _buffer


def notes_the_chat_before(request):
    afresh(request, kept(request))
    request.cache.previous, _last[0] = _last[0], str(kept(request)[-3:])


def redacts_a_cache_only_once(request):
    if not hasattr(request.cache, "is_redacted"):
        afresh(request, kept(request))
        request.cache.is_redacted = True


@checkpointed
def keeps_the_gap_and_evicts_the_second_time(request):
    if hasattr(request.cache, "has_gap"):
        request.drop_rows(request.spans)
        return
    after = rewind(request)
    request.next_position = request.span.stop
    request.read(after)
    request.cache.has_gap = True


def trusts_the_text_that_it_has_replayed(request):
    if request.span.stop > getattr(request.cache, "clean_up_to", 0):
        afresh(request, kept(request))
        request.cache.clean_up_to = request.next_position
