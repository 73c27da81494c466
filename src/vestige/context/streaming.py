"""A reply's text, as it is written."""

from collections.abc import Iterator
from functools import partial

from vestige.context.replay import Replayer
from vestige.context.replies import Opened
from vestige.context.segments import Log
from vestige.errors import VestigeError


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
