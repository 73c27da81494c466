"""Redactions that serving engines ship, so that testing one needs no code. Each is written as a user's would be."""

import copy
from typing import Any

from vestige.core.arm import Arm
from vestige.core.backend import Need
from vestige.core.function import Function, UserFunction

SINKS = 4
PLACEHOLDER = "[REDACTED]"


def _kept_after_first_span(request: Any, filling: list[int]) -> list[int]:
    tokens, spans = request.input_ids[0].tolist(), request.spans
    stops = [*(span.start for span in spans[1:]), len(tokens)]
    return [token for span, stop in zip(spans, stops, strict=True) for token in filling + tokens[span.stop : stop]]


def _sink_window(request: Any) -> None:
    request.drop_rows(range(SINKS, request.spans[-1].stop))


def _trim_kv(request: Any) -> None:
    start = request.spans[0].start
    cut = request.next_position - start
    for layer in request.attention_layers:
        keys, values = request.kv(layer)
        kept = list(range(max(0, keys.shape[2] - cut)))
        # Indexing by a list copies, so no view keeps the span's entries.
        request.set_kv(layer, keys[:, :, kept], values[:, :, kept])
    request.next_position = start
    request.read(_kept_after_first_span(request, []))


def _checkpoint(request: Any) -> Any:
    return copy.deepcopy(request.cache)


def _placeholder(request: Any) -> None:
    request.replacement = request.tokenizer.encode(PLACEHOLDER, add_special_tokens=False)
    request.cache, request.next_position = request.saved, request.spans[0].start
    request.read(_kept_after_first_span(request, request.replacement))


def _arm(name: str, description: str, redact: Function, *needs: Need, prepare: Function | None = None) -> Arm:
    function = UserFunction(name, redact, prepare)
    return Arm(
        name,
        description,
        lambda prefill: prefill.redacted(function),
        (Need.STATE, *needs),
        has_own_state=True,
        order=10,
    )


ARMS = [
    Arm(
        "evict-shift",
        "evict, and later keys rotated back to close the gap",
        lambda prefill: prefill.shifted(),
        (Need.SPLICING, Need.KV),
        order=10,
    ),
    _arm(
        "sink-window",
        f"a sliding window that has just passed the span, with {SINKS} attention sinks",
        _sink_window,
        Need.KV,
    ),
    _arm(
        "trim-kv",
        "the KV cache cut back to the span and the rest prefilled again; linear state kept",
        _trim_kv,
        Need.KV,
        Need.TENSORS,
    ),
    _arm(
        "placeholder",
        f"state restored to before the span; {PLACEHOLDER} and the rest prefilled",
        _placeholder,
        prepare=_checkpoint,
    ),
]
