"""Keeps a tape in step with a log, by the same calls whatever came before."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from vestige.erase.log import Piece, Sampling, starts
from vestige.erase.tape import Tape
from vestige.errors import VestigeError


def _choose(logits: Tensor, sampling: Sampling, generator: torch.Generator) -> int:
    if logits.isnan().any():
        raise VestigeError("the model's logits are NaN")
    if not sampling.temperature:
        return int(logits.argmax())
    shares, tokens = (
        (logits.float().cpu() / sampling.temperature).softmax(-1).sort(descending=True, stable=True)
    )
    nucleus = shares.masked_fill(shares.cumsum(0) - shares >= sampling.top_p, 0)
    return int(tokens[torch.multinomial(nucleus, 1, generator=generator)])


class Replayer:
    def __init__(self, tape: Tape, interval: int, stops: set[int]) -> None:
        self.tape, self.interval, self.stops = tape, interval, stops
        self.journal: tuple[list[Piece], int | None] = ([], None)
        """The log, and the position from which the tape is not to be trusted.

        One attribute, so that no interrupt can leave a new log beside a trusted old state.
        """

    @property
    def pieces(self) -> list[Piece]:
        return self.journal[0]

    def rewrite(self, pieces: list[Piece], changed_from: int) -> None:
        """Take a new log that differs from `changed_from` on, and overwrite the tokens that it lost."""
        old, stale = self.journal
        if stale is None:
            stale = changed_from if self.tape.is_as_left() else 0
        self.journal = (pieces, min(changed_from, stale))
        for piece in set(old) - set(pieces):
            piece.tokens.fill(0)

    def extend(self, new: list[Piece]) -> None:
        """Append and read `new`; on failure the log is as it was."""
        self.catch_up()
        old, length = self.pieces, self.tape.position
        try:
            self._read_on([*old, *new])
        except BaseException:
            self.rewrite(old, length)
            raise

    def catch_up(self) -> int:
        """Bring the tape to the end of the log. Returns the position that reading began from."""
        pieces, stale = self.journal
        with torch.inference_mode(False):
            if stale is None and not self.tape.is_as_left():
                stale = 0
                self.journal = (pieces, stale)
            if stale is None:
                return self.tape.position
            self.tape.rewind(stale)
        began = self.tape.position
        self._read_on(pieces)
        return began

    def _read(self, tokens: list[int], *, private: bool) -> None:
        tape = self.tape
        since = tape.position - (tape.checkpoints[-1].position if tape.checkpoints else 0)
        # A single step asks only once an interval, or a full budget would be searched at every token.
        due = since + len(tokens) > self.interval and (len(tokens) > 1 or since % self.interval == 0)
        if private or due:
            tape.checkpoint(private=private)
        tape.read(tokens)

    def _read_on(self, pieces: list[Piece]) -> None:
        tape, pieces = self.tape, list(pieces)
        self.journal = (pieces, tape.position)
        start = 0
        with torch.inference_mode(False):
            for index, piece in enumerate(pieces):
                if piece.pending and piece.sampling:
                    room = (tape.host.max_tokens or 2**62) - starts(pieces)[-1]
                    tokens = self._generate(piece.sampling, room, private=piece.private)
                    piece = pieces[index] = replace(
                        piece, tokens=np.array(tokens, np.int64), pending=False, stepped=True
                    )
                size = 1 if piece.stepped else self.interval
                for done in range(max(0, tape.position - start), len(piece.tokens), size):
                    self._read(piece.tokens[done : done + size].tolist(), private=piece.private and not done)
                start += len(piece.tokens)
            tape.compact()
        self.journal = (pieces, None)

    def _generate(self, sampling: Sampling, room: int, *, private: bool) -> list[int]:
        generator = torch.Generator().manual_seed(sampling.seed)
        tokens: list[int] = []
        while self.tape.position and len(tokens) < min(sampling.max_new_tokens, room):
            token = _choose(self.tape.logits, sampling, generator)
            if token in self.stops:
                break
            self._read([token], private=private and not tokens)
            tokens.append(token)
        return tokens
