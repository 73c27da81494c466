"""KV eviction as serving stacks do it. On a hybrid model the linear state keeps the span.

vestige audit --model carrier --redaction examples/evict_rows.py:redact
"""


def redact(request):
    request.drop_rows(request.spans)
