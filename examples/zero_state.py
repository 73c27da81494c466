"""Eviction, and the linear state set to zero. Later tokens' KV entries have still read the span.

vestige audit --model carrier --redaction examples/zero_state.py:redact
"""


def redact(request):
    request.drop_rows(request.spans)
    for layer in request.linear_layers:
        for tensor in request.linear_state(layer).values():
            tensor.zero_()
