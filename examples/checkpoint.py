"""Exact erasure: keep the cache from before the first span, and prefill the kept text again.

vestige audit --redaction examples/checkpoint.py:redact --require erased
"""

import copy


def prepare(request):
    return copy.deepcopy(request.cache)  # The model goes on writing into the cache itself.


def redact(request):
    start, tokens = request.spans[0].start, request.input_ids[0].tolist()
    for span in reversed(request.spans):
        del tokens[span.start : span.stop]
    request.cache, request.next_position = request.saved, start
    request.read(tokens[start:])
