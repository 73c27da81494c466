"""Runs a user's redaction on one context, and records what it does."""

from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from vestige.backends.transformers.cache import Cache, has_room, tensors_of
from vestige.backends.transformers.model import LoadedModel
from vestige.backends.transformers.patches import attends_otherwise
from vestige.backends.transformers.request import Request
from vestige.backends.transformers.sdpa import without_cudnn_attention
from vestige.backends.transformers.state import State
from vestige.checks.reachable import reachable
from vestige.checks.storage import has_memory
from vestige.core.function import UserFunction, is_out_of_memory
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
    if saved is None:
        return False
    live = {tensor.untyped_storage().data_ptr() for tensor in tensors_of(request.cache).values() if tensor.numel()}
    held = reachable(saved, [request.model, request._loaded, request.tokenizer])
    return any(tensor.untyped_storage().data_ptr() in live for tensor in held if has_memory(tensor))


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


class _CannotGoOnError(Exception):
    """The stock model cannot read more tokens into a cache that a redaction returned."""


@dataclass
class _Live:
    """A cache that a redaction is called on, perhaps more than once."""

    redaction: UserFunction
    loaded: LoadedModel
    tokenizer: Any
    cache: Cache
    position: int
    is_returned: bool = False
    has_hidden_entries: bool = False

    def _read(self, tokens: list[int]) -> None:
        if self.is_returned and (self.has_hidden_entries or not has_room(self.cache, len(tokens))):
            raise _CannotGoOnError
        try:
            if tokens:
                self.loaded.feed(tokens, self.position, self.cache)
        except Exception as error:  # Such as one mask for layers with different numbers of entries.
            if self.is_returned and not is_out_of_memory(error):
                raise _CannotGoOnError from error
            raise
        self.position += len(tokens)

    def _request(self, tokens: list[int], passage: Passage, saved: Any = None) -> Request:
        request = Request(self.loaded, self.cache, tokens, passage.spans, saved, self.tokenizer)
        request.next_position = self.position
        return request

    @torch.no_grad()
    @without_cudnn_attention()
    def redact(self, passage: Passage, held: int) -> State:
        redaction, model, saved = self.redaction, self.loaded.model, None
        early_calls: list[list[int]] = []
        if redaction.prepare:
            self._read(passage.tokens[held : (held := passage.spans[0].start)])
            early = self._request(passage.tokens[:held], passage)
            with _recorded_calls(model) as early_calls:
                saved = redaction.call(redaction.prepare, early)
            _checked(redaction, early, traced=False)
            # Into the cache that `prepare` saw, or a checkpoint that is no copy would pass as erased.
            self.cache = early.cache
        self._read(passage.tokens[held:])

        request = self._request(passage.tokens, passage, saved)
        saved_is_live = _shares_memory(saved, request)
        with _recorded_calls(model) as calls:
            returned = redaction.call(redaction.function, request)
        if returned is not None:
            request.cache = returned
        left = _left_by(redaction, request)
        _require_no_patch(redaction, request, left)
        self.cache, self.position, self.is_returned = request.cache, left.next_positions[0], True
        self.has_hidden_entries = any(mask.any() for mask in request._hidden.values())
        trace = replace(
            left.trace(0),
            calls=early_calls + calls,
            saved_is_live=saved_is_live,
            returned=None if passage.item else self,
            has_prepare=bool(redaction.prepare),
        )
        return replace(left, traces=(trace,))

    def _in_its_mode(self) -> AbstractContextManager[object]:
        """Tensors that a redaction made in inference mode can be written in that mode alone."""
        return torch.inference_mode(any(tensor.is_inference() for tensor in tensors_of(self.cache).values()))

    @without_cudnn_attention()
    def decode(self, tokens: list[int]) -> None:
        with suppress(_CannotGoOnError), self._in_its_mode():
            for token in tokens:
                self._read([token])

    def redact_again(self, passage: Passage, held: int) -> State | None:
        with suppress(_CannotGoOnError), self._in_its_mode():
            return self.redact(passage, held)
        return None


def redact_one(
    redaction: UserFunction, loaded: LoadedModel, tokenizer: Any, passage: Passage, tensors: dict[Slot, Tensor]
) -> State:
    """`tensors` have read the whole passage; or, for a redaction with a `prepare`, all before its first span."""
    held = passage.spans[0].start if redaction.prepare else len(passage.tokens)
    return _Live(redaction, loaded, tokenizer, loaded.layout.assemble(tensors, held), held).redact(passage, held)
