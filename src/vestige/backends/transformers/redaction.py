"""Runs a user's redaction on one context, and records what it does."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from vestige.backends.transformers.cache import Cache, is_stock, tensors_of
from vestige.backends.transformers.model import LoadedModel
from vestige.backends.transformers.patches import attends_otherwise
from vestige.backends.transformers.request import Request
from vestige.backends.transformers.sdpa import without_cudnn_attention
from vestige.backends.transformers.state import State
from vestige.backends.transformers.twins import compare_states
from vestige.checks.storage import reachable_tensors
from vestige.core.function import UserFunction
from vestige.core.rendered import Passage
from vestige.core.state import Slot
from vestige.errors import RedactionError, VestigeError

_TRIALS_FOR_PATCHES = 3
_tried: WeakKeyDictionary[LoadedModel, Counter[str]] = WeakKeyDictionary()


@contextmanager
def _recorded_calls(model: Any) -> Iterator[list[list[int]]]:
    """The token ids that reach the model's embedding, whichever way the model is called."""
    calls: list[list[int]] = []

    def record(module: Any, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> None:
        ids = torch.atleast_2d(next(iter((*args, *kwargs.values()))))
        calls.append(ids[0].flatten().tolist())

    with model.get_input_embeddings().register_forward_pre_hook(record, with_kwargs=True):
        yield calls


def _shares_memory(saved: object, request: Request) -> bool:
    live = {tensor.untyped_storage().data_ptr() for tensor in tensors_of(request.cache).values() if tensor.numel()}
    held = reachable_tensors(saved, [request.model, request._loaded, request.tokenizer])
    return any(tensor.untyped_storage().data_ptr() in live for tensor in held if tensor.layout == torch.strided)


def _checked(redaction: UserFunction, request: Request, *, traced: bool = True) -> State:
    try:
        return request._as_state(traced=traced)
    except VestigeError as error:
        raise RedactionError(f"the redaction {redaction.name} left a broken cache: {error}") from error


def _left_by(redaction: UserFunction, request: Request) -> State:
    """Copied at once: the redaction may write the next item into the same buffers."""
    return State.stack([_checked(redaction, request)])


def _require_no_patch(redaction: UserFunction, request: Request, left: State) -> None:
    """Batches attend through vestige's own function, so the span would be read as if it had not been hidden."""
    tried = _tried.setdefault(request._loaded, Counter())
    if tried[redaction.name] < _TRIALS_FOR_PATCHES:
        if attends_otherwise(request._loaded, request.cache, left, request._tokens):
            raise RedactionError(
                f"the redaction {redaction.name} changes how the model attends, by a patched attention function or a "
                "hook, and vestige audits only the cache. Hide entries with request.hide_rows, or remove them"
            )
        tried[redaction.name] += 1


def _write_into(loaded: LoadedModel, cache: Cache, tensors: dict[Slot, Tensor], length: int) -> None:
    """As a forward call would: linear state in place, and KV entries in new storage."""
    linear = {slot: held.copy_(tensors[slot]) for slot, held in tensors_of(cache).items() if slot.is_linear}
    for own, layer in zip(cache.layers, loaded.layout.assemble(tensors | linear, length).layers, strict=True):
        vars(own).update(vars(layer))


@torch.no_grad()
@without_cudnn_attention()
def redact_one(
    redaction: UserFunction,
    loaded: LoadedModel,
    tokenizer: Any,
    passage: Passage,
    tensors: dict[Slot, Tensor],
    whole: Callable[[], dict[Slot, Tensor]] | None = None,
) -> State:
    """`tensors` have read the whole passage; or, for a redaction with a `prepare`, all before its first span.

    `whole` gives the state after the passage. It spares the stock model a call, if `prepare` has only made copies.
    """
    start = passage.spans[0].start if redaction.prepare else len(passage.tokens)
    cache, saved, saved_is_live = loaded.layout.assemble(tensors, start), None, False
    early_calls: list[list[int]] = []
    if redaction.prepare:
        early = Request(loaded, cache, passage.tokens[:start], passage.spans, tokenizer=tokenizer)
        given = _left_by(redaction, early) if whole else None
        with _recorded_calls(loaded.model) as early_calls:
            saved = redaction.call(redaction.prepare, early)
        prepared = _checked(redaction, early, traced=given is not None)
        is_untouched = given and early.cache is cache and compare_states(given, prepared)[0].identical
        # Into the cache that `prepare` saw, or a checkpoint that is no copy would pass as erased.
        cache = early.cache
        if whole and is_untouched and is_stock(cache) and loaded.is_stock():
            _write_into(loaded, cache, whole(), len(passage.tokens))
        else:
            loaded.feed(passage.tokens[start:], start, cache)
        saved_is_live = _shares_memory(saved, early)

    request = Request(loaded, cache, passage.tokens, passage.spans, saved, tokenizer)
    with _recorded_calls(loaded.model) as calls:
        returned = redaction.call(redaction.function, request)
    if returned is not None:
        request.cache = returned
    left = _left_by(redaction, request)
    _require_no_patch(redaction, request, left)
    return replace(left, traces=(replace(left.trace(0), calls=early_calls + calls, saved_is_live=saved_is_live),))
