"""Calls a user's redaction on one context, and records what it does."""

from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from typing import Any

import torch

from vestige.core.backend import Contexts
from vestige.core.function import Function, UserFunction, is_out_of_memory
from vestige.core.rendered import Passage
from vestige.core.state import Trace
from vestige.engine.embeddings import recorded_calls
from vestige.engine.held import Held
from vestige.engine.protocol import Cache
from vestige.engine.reachable import Walk
from vestige.engine.request import Request
from vestige.engine.runner import Runner
from vestige.engine.storage import has_memory
from vestige.errors import RedactionError, VestigeError


class _CannotGoOnError(Exception):
    """The engine cannot read more tokens into a cache that a redaction returned."""


def _arrays_in(root: object, skip: list[object]) -> set[int]:
    """A tensor counts by its storage. Other libraries' arrays are copied on write, and count as objects."""
    arrays = (value for value in Walk(skip).objects(root) if hasattr(value, "__dlpack__"))
    return {value.untyped_storage().data_ptr() if has_memory(value) else id(value) for value in arrays} - {0}


@dataclass
class LiveCache:
    """A cache that a redaction is called on, perhaps more than once."""

    runner: Runner
    redaction: UserFunction
    cache: Cache
    position: int
    gives_position: bool = False
    is_returned: bool = False
    has_hidden_entries: bool = False

    @property
    def _not_state(self) -> list[object]:
        return [self.runner.engine, self.runner.engine.model, self.runner.renderer.tokenizer]

    def _read(self, tokens: list[int]) -> None:
        engine = self.runner.engine
        is_counted = not self.gives_position and engine.position_of(self.cache) is not None
        try:
            if tokens:
                engine.extend(self.cache, tokens, None if is_counted else self.position)
        except Exception as error:  # Such as one mask for layers with different numbers of entries.
            if self.is_returned and not is_out_of_memory(error):
                raise _CannotGoOnError from error
            raise
        self.position += len(tokens)

    def _request(self, tokens: list[int], passage: Passage, saved: Any = None) -> Request:
        runner, tokenizer = self.runner, self.runner.renderer.tokenizer
        request = Request(runner.engine, self.cache, tokens, passage.spans, saved, tokenizer, can_hide=runner.can_hide)
        request._position, request._is_pinned = self.position, self.gives_position
        return request

    def _call(self, function: Function, request: Request) -> Any:
        return self.redaction.call(function, request)

    def _left_in(self, request: Request) -> Contexts:
        """Copied at once: the redaction may write the next item into the same buffers."""
        engine = self.runner.engine
        try:
            engine.tensors(request.cache)  # Refuses what is no cache, before it is asked for its position.
            held = Held(engine, request.cache, request._checked_position(), request._gives_position, request._hidden)
            return self.runner.adopt(replace(held, trace=Trace(replacement=request._declared())))
        except VestigeError as error:
            what = f"the {self.redaction.role} {self.redaction.name}"
            raise RedactionError(f"{what} left a broken cache: {error}") from error

    @torch.no_grad()
    def redact(self, passage: Passage, held: int) -> Contexts:
        """The cache holds the passage's first `held` tokens. With a `prepare`, those end before the first span."""
        runner, redaction, saved = self.runner, self.redaction, None
        early_calls: list[list[int]] = []
        if redaction.prepare:
            self._read(passage.tokens[held : (held := passage.spans[0].start)])
            early = self._request(passage.tokens[:held], passage)
            with recorded_calls(runner.engine) as early_calls:
                saved = self._call(redaction.prepare, early)
            self._left_in(early)
            # Into the cache that `prepare` saw, or a checkpoint that is no copy would pass as erased.
            self.cache = early.cache
        self._read(passage.tokens[held:])

        request = self._request(passage.tokens, passage, saved)
        kept = _arrays_in(saved, self._not_state)
        saved_is_live = bool(kept and kept & _arrays_in(self.cache, self._not_state))
        with runner.engine.watching(self.cache) as remainder_of, recorded_calls(runner.engine) as calls:
            returned = self._call(redaction.function, request)
        # mlx-lm's `trim_prompt_cache` returns a count.
        if returned is not None and not isinstance(returned, int):
            request.cache = returned
        left = self._left_in(request)
        trace = replace(
            runner.trace_of(left, 0),
            remainder=remainder_of(request.cache, self._not_state),
            calls=early_calls + calls,
            saved_is_live=saved_is_live,
            returned=None if passage.item else self,
            has_prepare=bool(redaction.prepare),
        )
        if runner.attention_is_patched(redaction.name, request.cache, left, passage.tokens):
            raise RedactionError(
                f"the {redaction.role} {redaction.name} changes how the model attends, by a patched attention function "
                "or a hook, and vestige audits only the cache. Hide entries with request.hide_rows, or remove them"
            )
        self.cache, self.position, self.is_returned = request.cache, request._checked_position(), True
        self.gives_position, self.has_hidden_entries = request._gives_position, request._has_hidden_entries
        return runner.with_trace(left, trace)

    def _in_its_mode(self) -> AbstractContextManager[object]:
        """Tensors that a redaction made in inference mode can be written in that mode alone."""
        live = self.runner.engine.live_tensors(self.cache).values()
        return torch.inference_mode(any(tensor.is_inference() for tensor in live))

    def _can_take(self, tokens: int) -> bool:
        return not self.has_hidden_entries and self.runner.engine.editor.has_room(self.cache, tokens)

    def decode(self, tokens: list[int]) -> None:
        with self._in_its_mode(), suppress(_CannotGoOnError):
            for token in tokens if self._can_take(len(tokens)) else ():
                self._read([token])

    def redact_again(self, passage: Passage, held: int) -> Contexts | None:
        with self._in_its_mode(), suppress(_CannotGoOnError):
            if self._can_take(len(passage.tokens) - held):
                return self.redact(passage, held)
        return None
