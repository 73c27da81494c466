"""Turns what a caller gives into checked segments."""

import math
import operator
import secrets
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any
from uuid import UUID

from torch import Tensor

from vestige.backends.transformers.model import LoadedModel
from vestige.context.segments import Sampling, Segment, as_tokens
from vestige.core.renderer import Renderer
from vestige.core.template import Template
from vestige.errors import VestigeError
from vestige.files import digest

Content = str | Sequence[int] | Tensor


class Composer:
    def __init__(self, loaded: LoadedModel, tokenizer: Any) -> None:
        self._loaded, self._tokenizer = loaded, tokenizer

    @cached_property
    def _renderer(self) -> Renderer:
        if self._tokenizer is None:
            raise VestigeError("this context has no tokenizer: give one, or use token ids")
        return Renderer(self._tokenizer)

    @property
    def _template(self) -> Template:
        if not self._renderer.has_template:
            raise VestigeError("the tokenizer has no chat template: append plain text instead")
        return self._renderer.template

    def _opening(self, role: str) -> list[int]:
        return self._renderer.control_text(self._template.opening(role))

    def vocabulary_digest(self) -> str | None:
        return None if self._tokenizer is None else digest(self._tokenizer.get_vocab())

    def decode(self, segments: Sequence[Segment]) -> str:
        ids = [token for segment in segments for token in segment.tokens.tolist()]
        return str(self._renderer.tokenizer.decode(ids))

    def encode(self, content: Content, role: str | None = None) -> list[int]:
        if isinstance(content, str):
            try:
                content.encode()
            except UnicodeEncodeError:
                raise VestigeError("the text is not valid Unicode: it holds a lone surrogate") from None
            content = self._renderer.turn(role, content) if role and self._template else self._renderer.plain(content)
        elif role:
            raise VestigeError("a chat turn takes text, not token ids")
        elif isinstance(content, bytes | bytearray):
            raise VestigeError("expected text, or one sequence of token ids, not bytes")
        elif isinstance(content, Tensor):
            content = (content[0] if content.ndim == 2 and len(content) == 1 else content).tolist()
        try:
            ids = [operator.index(token) for token in content]
        except TypeError as error:
            raise VestigeError("expected text, or one sequence of token ids") from error
        if not all(0 <= token < self._loaded.vocabulary for token in ids):
            raise VestigeError(f"a token id is outside the model's vocabulary of {self._loaded.vocabulary}")
        return ids

    def given(self, content: Content, key: UUID, *, private: bool, role: str | None) -> Segment:
        """The caller's own text or token ids."""
        ids, opening = self.encode(content, role), []
        if isinstance(content, str):
            opening = self.encode(self._opening(role) if role else self._renderer.start)
        return Segment(as_tokens(ids), key, "caller", tuple(opening), private, role)

    def sampling(self, max_new_tokens: int, temperature: float, top_p: float, seed: int | None) -> Sampling:
        if not isinstance(max_new_tokens, int) or max_new_tokens < 1:
            raise VestigeError("max_new_tokens must be a whole number, at least 1")
        if not 0 <= temperature < math.inf or not 0 < top_p <= 1:
            raise VestigeError("temperature must be at least 0, and top_p in (0, 1]")
        if seed is None:
            seed = secrets.randbits(63) if temperature else 0
        if not isinstance(seed, int) or not 0 <= seed < 2**63:
            raise VestigeError("seed must be a whole number from 0 to 2**63 - 1")
        stops = tuple(sorted(self._loaded.stop_tokens(self._tokenizer)))
        return Sampling(max_new_tokens, temperature, top_p, seed, stops)

    def reply(self, after: Segment, key: UUID, sampling: Sampling, *, private: bool) -> list[Segment]:
        """A reply that is still to be generated; after a chat turn, inside the assistant's framing."""
        if not after.role:
            return [Segment(as_tokens(), key, "model", after.opening, private, None, sampling, pending=True)]
        role, template = "assistant", self._template
        opening, framing = tuple(self._opening(role)), (template.frames.reply_start, template.frame(role)[1])
        start, end = (self.encode(self._renderer.control_text(text)) for text in framing)
        # A model's configuration does not always list the token that ends a turn.
        closers = [token for token in end if token in self._renderer.controls][:1]
        sampling = replace(sampling, stops=tuple(sorted({*sampling.stops, *closers})))
        return [
            Segment(as_tokens(start), key, "template", opening, private, role),
            Segment(as_tokens(), key, "model", opening, False, role, sampling, pending=True),
            Segment(as_tokens(end), key, "template", opening, False, role),
        ]
