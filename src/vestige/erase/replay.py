"""Keeps a tape in step with a log, by the same calls whatever came before."""

import sys
from dataclasses import replace

import torch
from torch import Tensor

from vestige.erase.log import Piece, Sampling, as_tokens, starts
from vestige.erase.tape import Tape
from vestige.errors import VestigeError


def _choose(logits: Tensor, sampling: Sampling, generator: torch.Generator) -> int:
    if not logits.max().isfinite():
        raise VestigeError("the model's logits are not finite")
    if not sampling.temperature:
        return int(logits.argmax())
    scores = logits.cpu().double()
    shares = ((scores - scores.max()) / sampling.temperature).softmax(-1)
    shares, tokens = shares.sort(descending=True, stable=True)
    nucleus = shares.masked_fill(shares.cumsum(0) - shares >= sampling.top_p, 0)
    return int(tokens[torch.multinomial(nucleus, 1, generator=generator)])


class Replayer:
    """Each piece is read in calls of `interval` tokens from its own start, and checkpoints lie between calls.

    So the state's bits follow from the log alone, whichever checkpoint a replay begins from.
    """

    def __init__(self, tape: Tape, interval: int) -> None:
        self.tape, self.interval = tape, interval
        self.journal: tuple[list[Piece], int | None] = ([], None)
        """The log, and the position from which the tape is not to be trusted.

        One attribute, so that no interrupt can leave a new log beside a trusted old state.
        """

    @property
    def pieces(self) -> list[Piece]:
        return self.journal[0]

    def _stale_from(self) -> int | None:
        stale = self.journal[1]
        return 0 if stale is None and not self.tape.is_as_left() else stale

    def rewrite(self, pieces: list[Piece], changed_from: int) -> None:
        """Take a new log that differs from `changed_from` on, and overwrite what only the old one held."""
        old, stale = self.pieces, self._stale_from()
        try:
            self.journal = (pieces, changed_from if stale is None else min(changed_from, stale))
            self._scrub(old)
        except BaseException:
            self._scrub(old)  # An interrupt must not leave the overwriting half done.
            raise

    def _scrub(self, old: list[Piece]) -> None:
        pieces, stale = self.journal
        in_use = {id(piece.tokens) for piece in pieces}
        for piece in old:
            if id(piece.tokens) not in in_use:
                piece.tokens.fill(0)
        if stale is not None:
            self.tape.scrub(stale)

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
        stale = self._stale_from()
        if stale is None:
            return self.tape.position
        self.journal = (self.pieces, stale)
        self.tape.rewind(stale)
        began = self.tape.position
        self._read_on(list(self.pieces))
        return began

    def _read_on(self, pieces: list[Piece]) -> None:
        """Make `pieces` the log and read to its end. Mutates the list, to fill in pending replies."""
        tape = self.tape
        self.journal = (pieces, tape.position)
        start = 0
        for index, piece in enumerate(pieces):
            if piece.pending and piece.sampling:
                room = (tape.host.max_tokens or sys.maxsize) - starts(pieces)[-1]
                tokens = as_tokens(self._generate(piece.sampling, room, private=piece.private))
                piece = pieces[index] = replace(piece, tokens=tokens, pending=False, stepped=True)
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
            if token in sampling.stops:
                break
            self._read([token], private=private and not tokens)
            tokens.append(token)
        return tokens

    def _read(self, tokens: list[int], *, private: bool) -> None:
        tape = self.tape
        since = tape.position - (tape.checkpoints[-1].position if tape.checkpoints else 0)
        # A single step asks only once an interval, or a full budget would be searched at every token.
        due = since + len(tokens) > self.interval and (len(tokens) > 1 or since % self.interval == 0)
        if private or due:
            tape.checkpoint(private=private)
        tape.read(tokens)
