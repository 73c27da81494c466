"""Runs a user's redaction on one context, and records what it does."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import mlx.core as mx

from vestige.backends.mlx import cache as caches
from vestige.backends.mlx.arrays import Array
from vestige.backends.mlx.cache import Cache
from vestige.backends.mlx.leftovers import Leftovers
from vestige.backends.mlx.model import LoadedModel, intercepted
from vestige.backends.mlx.request import Request
from vestige.backends.mlx.state import State
from vestige.checks.reachable import reachable
from vestige.core.function import UserFunction
from vestige.core.rendered import Passage
from vestige.core.request import token_list
from vestige.core.state import Trace
from vestige.errors import RedactionError, VestigeError


@contextmanager
def _observed(loaded: LoadedModel, calls: list[list[int]], leftovers: Leftovers) -> Iterator[None]:
    """Note the token ids that reach the embedding, and the buffers that each call of the model writes."""

    def embed(call: Callable[..., Array], ids: Array) -> Array:
        calls.append(token_list(mx.atleast_2d(ids)[0].flatten()))
        return call(ids)

    def forward(call: Callable[..., Array], *args: Any, **kwargs: Any) -> Array:
        logits = call(*args, **kwargs)
        for argument in (*args, *kwargs.values()):
            if isinstance(argument, list):
                leftovers.watch(argument)
        return logits

    with intercepted(loaded.embedding, embed), intercepted(loaded.model, forward):
        yield


def _is_live(saved: object, request: Request) -> bool:
    """mlx copies on write, so only the very same objects follow the cache."""
    live = {id(one) for one in (*caches.arrays_in(request.cache), *(part for _, part in caches.parts(request.cache)))}
    return any(id(value) in live for value in reachable(saved, _not_state(request)))


def _not_state(request: Request) -> list[object]:
    return [request.model, request._loaded, request.tokenizer]


def _left_by(redaction: UserFunction, request: Request) -> State:
    """A copy, since the redaction may write the next item into the same cache."""
    loaded = request._loaded
    try:
        loaded.layout.require_fit(request.cache)
        left = State(loaded, list(request.cache), request._checked_position(), request._is_pinned)
        left = replace(left, cache=left.copy_of_cache(), trace=Trace(replacement=request._declared()))
        # Never evaluated: building the graph is enough to find shapes that do not fit.
        loaded.call(mx.array([[0, 0]]), left.copy_of_cache(), left.next_position if left.is_pinned else None)
    except (VestigeError, ValueError, TypeError, AttributeError, IndexError) as error:
        raise RedactionError(f"the redaction {redaction.name} left a broken cache: {error}") from error
    return left


@dataclass
class _Live:
    """A cache that a redaction is called on, perhaps more than once."""

    redaction: UserFunction
    loaded: LoadedModel
    tokenizer: Any
    cache: Cache
    position: int | None = None
    """None while that is the cache's own offset."""

    def _read(self, tokens: list[int]) -> None:
        self.loaded.feed(tokens, self.cache, self.position, logits=False)
        self.position = None if self.position is None else self.position + len(tokens)

    def _request(self, tokens: list[int], passage: Passage, saved: Any = None) -> Request:
        request = Request(self.loaded, self.cache, tokens, passage.spans, saved, self.tokenizer)
        if self.position is not None:
            request.next_position = self.position
        return request

    def decode(self, tokens: list[int]) -> None:
        for token in tokens:
            self._read([token])

    def redact_again(self, passage: Passage, held: int) -> list[State]:
        redaction, loaded, saved, saved_is_live = self.redaction, self.loaded, None, False
        calls: list[list[int]] = []
        leftovers = Leftovers(loaded.layout)
        if redaction.prepare:
            self._read(passage.tokens[held : (held := passage.spans[0].start)])
            early = self._request(passage.tokens[:held], passage)
            with _observed(loaded, calls, leftovers):
                saved = redaction.call(redaction.prepare, early)
            _left_by(redaction, early)
            # Into the cache that `prepare` saw, or a checkpoint that is no copy would pass as erased.
            self.cache = early.cache
        self._read(passage.tokens[held:])

        request = self._request(passage.tokens, passage, saved)
        saved_is_live = _is_live(saved, request)
        leftovers.watch_as_it_is(self.cache)
        with _observed(loaded, calls, leftovers):
            returned = redaction.call(redaction.function, request)
        # `return trim_prompt_cache(...)` returns a count.
        if returned is not None and not isinstance(returned, int):
            request.cache = returned
        left = _left_by(redaction, request)
        self.cache, self.position = request.cache, left.next_position if left.is_pinned else None
        rest = leftovers.of(request.cache, _not_state(request))
        trace = Trace(
            rest, calls, left.trace.replacement, saved_is_live, None if passage.item else self, bool(redaction.prepare)
        )
        return [replace(left, trace=trace)]


def redact_one(redaction: UserFunction, start: State, passage: Passage, tokenizer: Any) -> State:
    """`start` has read the whole passage; or, for a redaction with a `prepare`, all before its first span."""
    return _Live(redaction, start.loaded, tokenizer, start.copy_of_cache()).redact_again(passage, start.next_position)[
        0
    ]
