"""Exact erasure: keep the cache from before the span, and read the rest again.

vestige audit --redaction examples/checkpoint.py:redact --require erased
"""

import copy


def prepare(request):
    return copy.deepcopy(request.cache)  # The model goes on writing into the cache itself.


def redact(request):
    request.cache, request.next_position = request.saved, request.span.start
    request.read(request.input_ids[0, request.span.stop :])
