"""Keeps a state in step with a log, by the same calls whatever came before."""

import sys
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from functools import partial

from vestige.context.calls import Call, CallSizes
from vestige.context.compose import Composer
from vestige.context.replies import Opened
from vestige.context.segments import Log, Segment, ids_of
from vestige.context.state import CheckpointedCache
from vestige.context.writing import ReplyWriter
from vestige.errors import VestigeError


class Replayer:
    """Checkpoints lie between calls, so the state's bits are the same whichever one a replay begins from.

    The state may lag behind the log. The end of a reply's turn is read only once it is needed, so that going on
    with the reply takes nothing back.
    """

    def __init__(self, state: CheckpointedCache, sizes: CallSizes, composer: Composer) -> None:
        self.state, self.sizes, self._composer = state, sizes, composer
        self.journal: tuple[Log, int | None] = (Log(), None)
        """The log, and the position from which the state is not to be trusted.

        One attribute, so that no interrupt can leave a new log beside a trusted old state.
        """
        self._fallback = Log()
        """A log that may have to be put back, and so must not be overwritten yet."""

    @property
    def log(self) -> Log:
        return self.journal[0]

    def _stale_from(self) -> int | None:
        stale = self.journal[1]
        return 0 if stale is None and not self.state.is_as_left() else stale

    def copy(self) -> "Replayer":
        if self._stale_from() is not None:
            self.catch_up()
        other = Replayer(self.state.copy(), self.sizes, self._composer)
        other.journal = (Log(segment.copy() for segment in self.log), None)
        return other

    def _shared_with(self, new: Log) -> int:
        """Up to where `new` makes the calls of the present log."""
        old = self.log
        same = next((at for at, pair in enumerate(zip(old, new, strict=False)) if pair[0] is not pair[1]), len(old))
        # Whether a segment shares a call depends on the one after it too.
        settled = old.starts[max(0, min(same, len(new)) - 1)]
        count = bisect_left(self.state.checkpoints, settled, key=lambda kept: kept.position)
        return self.sizes.shared(old, new, self.state.checkpoints[count - 1].position if count else 0)

    def rewrite(self, segments: Iterable[Segment], changed_from: int | None = None) -> None:
        """Take a new log, and overwrite what only the old one held. Nothing after `changed_from` is trusted."""
        old, new = self.log, Log(segments)
        shared = self._shared_with(new)
        limits = [at for at in (changed_from, self._stale_from()) if at is not None]
        stale = min([shared, *limits]) if limits or shared < self.state.position else None
        try:
            self.journal = (new, stale)
            self._scrub(old)
        except BaseException:
            self._scrub(old)  # An interrupt must not leave the overwriting half done.
            raise

    def _scrub(self, old: Iterable[Segment]) -> None:
        log, stale = self.journal
        in_use = {id(array) for segment in (*log, *self._fallback) for array in segment.arrays}
        for segment in old:
            for array in segment.arrays:
                if id(array) not in in_use:
                    array.fill(0)
        if stale is not None:
            self.state.scrub(stale)

    def attempt(self, segments: Iterable[Segment], read: Callable[[], object]) -> None:
        """Take a new log and call `read`. If that fails, the log is put back as it was."""
        old = self.log
        try:
            self._fallback = old
            self.rewrite(segments)
            read()
        except BaseException:
            self.rewrite(old)
            raise
        finally:
            self._fallback = Log()
            self._scrub(old)

    def catch_up(self, stop: int = sys.maxsize) -> int:
        """Bring the state to the end of the log, or to `stop`. Returns the position that reading began from."""
        began = self._read_up_to(stop)
        while (index := self.log.first_pending) is not None:
            writer = self.writer(index)
            while not writer.is_done and self.state.position:
                self._step(writer, index)
            self._record(writer, index)
            began = min(began, self._read_up_to(stop))
        return began

    def _read_up_to(self, stop: int) -> int:
        state, log, stale = self.state, self.log, self._stale_from()
        if stale is None and min(stop, log.length) == state.position:
            return state.position
        self.journal = (log, min(stop, state.position if stale is None else stale))
        if stale is not None or stop < state.position:
            state.rewind(min(stop, stop if stale is None else stale))
        began = state.position
        for call in self.sizes.calls(log, began):
            if call.start >= stop:
                break
            self._read(call)
        state.compact()
        self.journal = (log, None)
        return began

    def _read(self, call: Call) -> None:
        state = self.state
        since = state.position - (state.checkpoints[-1].position if state.checkpoints else 0)
        # A single step asks only once an interval, or a reply would be checkpointed at every token.
        if call.private or call.begins_turn or len(call.tokens) > 1 or (since and not since % self.sizes.interval):
            state.checkpoint(private=call.private)
        state.read(call.tokens)

    def writer(self, index: int) -> ReplyWriter:
        """For the reply that is segment `index`."""
        log = self.log
        sampling = log[index].sampling
        assert sampling
        room = (self.state.engine.info.context_limit or sys.maxsize) - log.length
        return ReplyWriter(log[index], sampling, ids_of(log[:index]), room, self._composer)

    def write_token(self, writer: ReplyWriter, index: int) -> None:
        """Add one token to a reply, or end it. The context is whole afterwards, if no more are asked for."""
        self.catch_up(self.log.starts[index + 1])
        self._step(writer, index)
        self._record(writer, index)

    def _step(self, writer: ReplyWriter, index: int) -> None:
        """Until `_record`, the log lacks what the state reads here, so that is not trusted."""
        log, position = self.log, self.state.position
        self.journal = (log, log.starts[index + 1])
        if (token := writer.next_token(self.state.logits)) is not None:
            self._read(Call(position, [token], log[index].private and position == log.starts[index], False))

    def _record(self, writer: ReplyWriter, index: int) -> None:
        old = self.log
        new = old.with_segment(index, writer.segment())
        if writer.was_trimmed:
            self.rewrite(new)
        else:
            self.journal = (new, None)
            self._scrub([old[index]])


def stream_reply(replayer: Replayer, before: Log, reply: Opened) -> Iterator[str]:
    """The context is whole between any two pieces of text, so the stream may be dropped at any time."""

    def require_unchanged(log: Log) -> None:
        if replayer.log is not log:
            raise VestigeError("the context has changed since this stream began: start another")

    require_unchanged(before)
    replayer.attempt(reply.log, partial(replayer.catch_up, reply.log.starts[reply.at + 1]))
    writer = replayer.writer(reply.at)
    shown = writer.characters_written()
    while not writer.is_done:
        replayer.write_token(writer, reply.at)
        log, text = replayer.log, writer.settled_text()
        if len(text) > shown:
            yield text[shown:]
            shown = len(text)
            if not writer.is_done:
                require_unchanged(log)
