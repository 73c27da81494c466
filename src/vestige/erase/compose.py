"""Turns what a caller gives into checked pieces."""

import math
import operator
import secrets
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any
from uuid import UUID

from torch import Tensor

from vestige.engine.host import Host
from vestige.erase.log import Piece, Sampling, as_tokens
from vestige.erase.turns import Turns
from vestige.errors import VestigeError
from vestige.files import digest
from vestige.items.prompts import Prompter

Content = str | Sequence[int] | Tensor


class Composer:
    def __init__(self, host: Host, tokenizer: Any) -> None:
        self._host, self._tokenizer = host, tokenizer

    @cached_property
    def _prompter(self) -> Prompter:
        if self._tokenizer is None:
            raise VestigeError("this context has no tokenizer: give one, or use token ids")
        return Prompter(self._tokenizer)

    @cached_property
    def _turns(self) -> Turns:
        return Turns(self._prompter)

    def vocabulary_digest(self) -> str | None:
        return None if self._tokenizer is None else digest(self._tokenizer.get_vocab())

    def decode(self, pieces: Sequence[Piece]) -> str:
        ids = [token for piece in pieces for token in piece.tokens.tolist()]
        return str(self._prompter.tokenizer.decode(ids))

    def encode(self, content: Content, role: str | None = None) -> list[int]:
        if isinstance(content, str):
            try:
                content.encode()
            except UnicodeEncodeError:
                raise VestigeError("the text is not valid Unicode: it holds a lone surrogate") from None
            content = self._turns.turn(role, content) if role else self._prompter.plain(content)
        elif role:
            raise VestigeError("a chat turn takes text, not token ids")
        elif isinstance(content, bytes | bytearray):
            raise VestigeError("expected text, or one row of token ids, not bytes")
        elif isinstance(content, Tensor):
            content = (content[0] if content.ndim == 2 and len(content) == 1 else content).tolist()
        try:
            ids = [operator.index(token) for token in content]
        except TypeError as error:
            raise VestigeError("expected text, or one row of token ids") from error
        if not all(0 <= token < self._host.vocabulary for token in ids):
            raise VestigeError(f"a token id is outside the model's vocabulary of {self._host.vocabulary}")
        return ids

    def given(self, content: Content, key: UUID, *, private: bool, role: str | None) -> Piece:
        """The caller's own text or token ids."""
        ids, opening = self.encode(content, role), []
        if isinstance(content, str):
            opening = self.encode(self._turns.opening(role) if role else self._prompter.start)
        return Piece(as_tokens(ids), key, "caller", tuple(opening), private, role)

    def sampling(self, max_new_tokens: int, temperature: float, top_p: float, seed: int | None) -> Sampling:
        if not isinstance(max_new_tokens, int) or max_new_tokens < 1:
            raise VestigeError("max_new_tokens must be a whole number, at least 1")
        if not 0 <= temperature < math.inf or not 0 < top_p <= 1:
            raise VestigeError("temperature must be at least 0, and top_p in (0, 1]")
        if seed is None:
            seed = secrets.randbits(63) if temperature else 0
        if not isinstance(seed, int) or not 0 <= seed < 2**63:
            raise VestigeError("seed must be a whole number from 0 to 2**63 - 1")
        stops = tuple(sorted(self._host.stop_tokens(self._tokenizer)))
        return Sampling(max_new_tokens, temperature, top_p, seed, stops)

    def reply(self, after: Piece, key: UUID, sampling: Sampling, *, private: bool) -> list[Piece]:
        """A reply that is still to be generated; after a chat turn, inside the assistant's framing."""
        if not after.role:
            return [Piece(as_tokens(), key, "model", after.opening, private, None, sampling, pending=True)]
        role, turns = "assistant", self._turns
        opening = tuple(turns.opening(role))
        start, end = (self.encode(turns.framing(text)) for text in (turns.reply_start, turns.frames[role][1]))
        # A model's configuration does not always list the token that ends a turn.
        closers = [token for token in end if token in self._prompter.controls][:1]
        sampling = replace(sampling, stops=tuple(sorted({*sampling.stops, *closers})))
        return [
            Piece(as_tokens(start), key, "template", opening, private, role),
            Piece(as_tokens(), key, "model", opening, False, role, sampling, pending=True),
            Piece(as_tokens(end), key, "template", opening, False, role),
        ]
