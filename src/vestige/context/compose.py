"""Turns what a caller gives into checked segments."""

import operator
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any
from uuid import UUID

from torch import Tensor

from vestige.context.segments import Segment, as_tokens
from vestige.core.renderer import Renderer
from vestige.core.template import Template
from vestige.engine.protocol import Engine
from vestige.errors import VestigeError
from vestige.files import digest

Content = str | Sequence[int] | Tensor


def require_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise VestigeError("the text is not valid Unicode: it holds a lone surrogate") from None


class Composer:
    def __init__(self, engine: Engine, tokenizer: Any, *, thinking: bool) -> None:
        self._engine, self._tokenizer, self.thinking = engine, tokenizer, thinking
        self.has_tokenizer = tokenizer is not None

    @cached_property
    def renderer(self) -> Renderer:
        if self._tokenizer is None:
            raise VestigeError("this context has no tokenizer: give one, or use token ids")
        return Renderer(self._tokenizer, thinking=self.thinking)

    @property
    def template(self) -> Template:
        if not self.renderer.has_template:
            raise VestigeError("the tokenizer has no chat template: append plain text instead")
        return self.renderer.template

    def opening(self, role: str) -> list[int]:
        return self.renderer.control_text(self.template.opening(role))

    def vocabulary_digest(self) -> str | None:
        return None if self._tokenizer is None else digest(self._tokenizer.get_vocab())

    def decode(self, ids: list[int]) -> str:
        return str(self.renderer.tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    def encode(self, content: Content, role: str | None = None) -> list[int]:
        if isinstance(content, str):
            require_unicode(content)
            content = self.renderer.turn(role, content) if role and self.template else self.renderer.plain(content)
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
        return self.checked(ids)

    def checked(self, ids: list[int]) -> list[int]:
        if ids and not 0 <= min(ids) <= max(ids) < self._engine.info.vocabulary:
            raise VestigeError(f"a token id is outside the model's vocabulary of {self._engine.info.vocabulary}")
        return ids

    def given(self, content: Content, key: UUID, *, private: bool, role: str | None) -> Segment:
        """The caller's own text or token ids."""
        ids, opening = self.encode(content, role), []
        if isinstance(content, str):
            opening = self.encode(self.opening(role) if role else self.renderer.start)
        return Segment(as_tokens(ids), key, "caller", tuple(opening), private, role)

    def stop_tokens(self, *closings: Sequence[int]) -> tuple[int, ...]:
        """A model's configuration does not always list the token that ends a turn."""
        stops = self._engine.stop_tokens() | {getattr(self._tokenizer, "eos_token_id", -1)} - {None, -1}
        for closing in closings:
            stops.update([token for token in closing if token in self.renderer.controls][:1])
        return tuple(sorted(stops))

    def reply_start(self) -> list[int]:
        return self.encode(self.renderer.control_text(self.template.frames.reply_start))

    @cached_property
    def last_reply_end(self) -> list[int]:
        """Some templates close the last turn of a history in another way than the turns before it."""
        return self.encode(self.renderer.control_text(self.template.around("user", "assistant")[2]))

    @cached_property
    def reply_end(self) -> list[int]:
        try:
            return self.encode(self.renderer.control_text(self.template.frame("assistant")[1]))
        except VestigeError:
            return self.last_reply_end

    def framed(self, reply: Segment, start: list[int]) -> list[Segment]:
        """A reply between the generation prompt `start` and the end of its turn."""
        framing = Segment(reply.tokens, reply.key, "template", reply.opening, reply.private, reply.role)
        return [
            replace(framing, tokens=as_tokens(start)),
            replace(reply, private=False, source=None),
            replace(framing, tokens=as_tokens(self.reply_end), private=False),
        ]

    def body(self, text: str, role: str | None) -> range:
        """The characters of a turn's text that are not its framing, as far as that can be told."""
        if role is None:
            return range(len(text))
        try:
            start, end = self.template.frame("user" if role == "tool" else role)
        except VestigeError:
            return range(len(text))
        return range(len(start) if text.startswith(start) else 0, len(text.removesuffix(end)))
