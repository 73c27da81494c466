"""Keeps a state in step with a log, by the same calls whatever came before."""

import sys
from dataclasses import replace

import torch
from torch import Tensor

from vestige.context.checkpoints import CheckpointedCache
from vestige.context.segments import Sampling, Segment, as_tokens, starts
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
    """Each segment is read in calls of `interval` tokens from its own start, and checkpoints lie between calls.

    So the state's bits follow from the log alone, whichever checkpoint a replay begins from.
    """

    def __init__(self, state: CheckpointedCache, interval: int) -> None:
        self.state, self.interval = state, interval
        self.journal: tuple[list[Segment], int | None] = ([], None)
        """The log, and the position from which the state is not to be trusted.

        One attribute, so that no interrupt can leave a new log beside a trusted old state.
        """

    @property
    def segments(self) -> list[Segment]:
        return self.journal[0]

    def _stale_from(self) -> int | None:
        stale = self.journal[1]
        return 0 if stale is None and not self.state.is_as_left() else stale

    def rewrite(self, segments: list[Segment], changed_from: int) -> None:
        """Take a new log that differs from `changed_from` on, and overwrite what only the old one held."""
        old, stale = self.segments, self._stale_from()
        try:
            self.journal = (segments, changed_from if stale is None else min(changed_from, stale))
            self._scrub(old)
        except BaseException:
            self._scrub(old)  # An interrupt must not leave the overwriting half done.
            raise

    def _scrub(self, old: list[Segment]) -> None:
        segments, stale = self.journal
        in_use = {id(segment.tokens) for segment in segments}
        for segment in old:
            if id(segment.tokens) not in in_use:
                segment.tokens.fill(0)
        if stale is not None:
            self.state.scrub(stale)

    def extend(self, new: list[Segment]) -> None:
        """Append and read `new`; on failure the log is as it was."""
        self.catch_up()
        old, length = self.segments, self.state.position
        try:
            self._read_on([*old, *new])
        except BaseException:
            self.rewrite(old, length)
            raise

    def catch_up(self) -> int:
        """Bring the state to the end of the log. Returns the position that reading began from."""
        stale = self._stale_from()
        if stale is None:
            return self.state.position
        self.journal = (self.segments, stale)
        self.state.rewind(stale)
        began = self.state.position
        self._read_on(list(self.segments))
        return began

    def _read_on(self, segments: list[Segment]) -> None:
        """Make `segments` the log and read to its end. Mutates the list, to fill in pending replies."""
        state = self.state
        self.journal = (segments, state.position)
        start = 0
        for index, segment in enumerate(segments):
            if segment.pending and segment.sampling:
                room = (state.loaded.max_tokens or sys.maxsize) - starts(segments)[-1]
                tokens = as_tokens(self._generate(segment.sampling, room, private=segment.private))
                segment = segments[index] = replace(segment, tokens=tokens, pending=False, stepped=True)
            size = 1 if segment.stepped else self.interval
            for done in range(max(0, state.position - start), len(segment.tokens), size):
                self._read(segment.tokens[done : done + size].tolist(), private=segment.private and not done)
            start += len(segment.tokens)
        state.compact()
        self.journal = (segments, None)

    def _generate(self, sampling: Sampling, room: int, *, private: bool) -> list[int]:
        generator = torch.Generator().manual_seed(sampling.seed)
        tokens: list[int] = []
        while self.state.position and len(tokens) < min(sampling.max_new_tokens, room):
            token = _choose(self.state.logits, sampling, generator)
            if token in sampling.stops:
                break
            self._read([token], private=private and not tokens)
            tokens.append(token)
        return tokens

    def _read(self, tokens: list[int], *, private: bool) -> None:
        state = self.state
        since = state.position - (state.checkpoints[-1].position if state.checkpoints else 0)
        # A single step asks only once an interval, or a full budget would be searched at every token.
        due = since + len(tokens) > self.interval and (len(tokens) > 1 or since % self.interval == 0)
        if private or due:
            state.checkpoint(private=private)
        state.read(tokens)
