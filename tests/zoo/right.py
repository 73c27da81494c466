"""Exact redactions, in many styles. None may fail on any model."""

import copy
import datetime
import enum
import itertools
import logging
import pickle
import re
import threading
import time
import uuid

import numpy as np

from zoo.parts import afresh, checkpointed, chunks, forward, kept, prepared, rewind, split

PLACEHOLDER = [41, 17, 93, 17]
PAD = 9


def prefills_the_kept_text(request):
    before, _, after = split(request)
    afresh(request, before + after)


def calls_the_model_itself(request):
    before, _, after = split(request)
    request.next_position = len(before + after)
    return forward(request, None, before + after, 0)


def prefills_in_chunks_of_48(request):
    before, _, after = split(request)
    afresh(request, *chunks(before + after, 48))


@checkpointed
def restores_a_checkpoint(request):
    request.read(rewind(request))


@prepared(lambda request: pickle.dumps(request.cache))
def restores_a_serialised_checkpoint(request):
    request.saved = pickle.loads(request.saved)
    request.read(rewind(request))


@checkpointed
def decodes_the_last_tokens_one_at_a_time(request):
    after = rewind(request)
    for run in (after[:-5], *chunks(after[-5:], 1)):
        request.read(run)


def replays_from_the_last_whole_block(request):
    before, _, after = split(request)
    block = len(before) // 16 * 16
    afresh(request, before[:block], before[block:] + after)


@checkpointed
def keeps_the_gap(request):
    after = rewind(request)
    request.next_position = request.span.stop
    request.read(after)


@checkpointed
def puts_in_a_placeholder(request):
    after = rewind(request)
    request.read(PLACEHOLDER)
    request.read(after)


def pads_the_span_with_one_token(request):
    before, span, after = split(request)
    afresh(request, before + [PAD] * len(span) + after)


@checkpointed
def declares_a_placeholder_that_gives_the_length(request):
    after = rewind(request)
    request.replacement = [PAD, *(20 + int(digit) for digit in str(len(request.span))), PAD]
    request.read(request.replacement + after)


@checkpointed
def drops_the_span_after_replaying_to_be_sure(request):
    request.read(rewind(request))
    request.drop_rows(request.span)


def chooses_a_path_by_the_shape(request):
    before, _, after = split(request)
    afresh(request, *([before + after] if len(after) < 20 else [before, *chunks(after, 100)]))


_prefixes = {}


def caches_prefixes(request):
    """Reuse is sound where the result never read a span."""
    before, _, after = split(request)
    key = (id(request.model), *before)
    if key not in _prefixes:
        _prefixes.clear()
        afresh(request, before)
        _prefixes[key] = request.cache
    request.cache, request.next_position = copy.deepcopy(_prefixes[key]), len(before)
    request.read(after)


@checkpointed
def restores_a_checkpoint_before_any_number_of_spans(request):
    tokens, start = kept(request), request.spans[0].start
    request.cache, request.next_position = request.saved, start
    request.read(tokens[start:])


@checkpointed
def keeps_every_gap(request):
    tokens, stops = request.input_ids[0].tolist(), [span.start for span in request.spans[1:]]
    request.cache = request.saved
    for span, stop in zip(request.spans, [*stops, len(tokens)], strict=True):
        request.next_position = span.stop
        request.read(tokens[span.stop : stop])


def puts_one_placeholder_for_spans_that_touch(request):
    tokens = request.input_ids[0].tolist()
    for span in reversed(request.spans):
        tokens[span.start : span.stop] = [] if any(one.stop == span.start for one in request.spans) else PLACEHOLDER
    afresh(request, tokens)


_calls = itertools.count()


def notes_when_and_how_often(request):
    afresh(request, kept(request))
    cache = request.cache
    cache.touched, cache.second, cache.day = time.time(), int(time.time()), datetime.datetime.now().isoformat()
    cache.notes = {"id": uuid.uuid4(), "call": next(_calls)}
    cache.lock, cache.log, cache.pattern = threading.Lock(), logging.getLogger("serving"), re.compile("a+")
    for layer in cache.layers:
        layer.written = time.monotonic_ns()


_Path, _openings, _workers = enum.Enum("Path", "MISS HIT"), set(), itertools.cycle(range(4))


def notes_its_path_and_its_worker(request):
    afresh(request, kept(request))
    cache, opening = request.cache, tuple(kept(request)[: request.spans[0].start])
    cache.path, cache.worker = _Path.HIT if opening in _openings else _Path.MISS, next(_workers)
    cache.at = np.datetime64(time.time_ns(), "ns")
    _openings.add(opening)


@checkpointed
def refuses_a_cache_with_a_gap(request):
    assert request.next_position == len(request.input_ids[0]) and not hasattr(request.cache, "has_gap")
    after = rewind(request)
    request.next_position = request.span.stop
    request.read(after)
    request.cache.has_gap = True
