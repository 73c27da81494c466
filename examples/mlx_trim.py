"""Two ways to take a span out of mlx-lm's prompt cache. Both then prefill the text that came after it.

vestige audit --backend mlx --model carrier --redaction examples/mlx_trim.py:trim
vestige audit --backend mlx --model carrier --redaction examples/mlx_trim.py:prefill_again --require erased
"""

from mlx_lm.models.cache import trim_prompt_cache


def kept_tokens(request):
    tokens = request.input_ids[0].tolist()
    for span in reversed(request.spans):
        del tokens[span.start : span.stop]
    return tokens


def trim(request):
    """A hybrid's cache cannot be trimmed: the call returns 0. Elsewhere it moves an offset, and the buffers stay."""
    start = request.spans[0].start
    trim_prompt_cache(request.cache, request.input_ids.shape[1] - start)
    request.read(kept_tokens(request)[start:])


def prefill_again(request):
    request.cache = request.make_cache()
    request.read(kept_tokens(request))
