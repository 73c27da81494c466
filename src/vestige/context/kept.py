"""Searches all that a context has kept for what an edit erased."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple
from uuid import UUID

import numpy as np

from vestige.context.compose import Composer
from vestige.context.handle import Handle, Leftover
from vestige.context.history import History, follows_template, tools_of
from vestige.context.leftovers import ErasedText
from vestige.context.messages import call_ids, texts_of
from vestige.context.occurrences import Source, stretches
from vestige.context.segments import Log, as_tokens, ids_of

_DISTINCTIVE_TOKENS = 4


class _Place(NamedTuple):
    key: UUID | None
    message: int | None
    field: str


def _kept_texts(log: Log, composer: Composer, history: History) -> Iterator[tuple[_Place, Source]]:
    tools, is_rendered, count = tools_of(log), follows_template(log), 0
    for one in texts_of({"tools": tools}):
        yield _Place(None, None, "tools"), Source(one.text, "tools")
    if not tools:
        yield (
            _Place(None, None, "template"),
            Source(composer.decode(ids_of(one for one in log if not one.key)), "system"),
        )
    for key, place in log.places.items():
        own, role = log[place], log[place.start].role
        if role:
            message = history.message_of(own)
            for one in (*texts_of(message), *call_ids(message)):
                yield _Place(key, count, one.field), Source(one.text, role)
        # After an edit of its tokens, a stored message no longer vouches for all that its turn holds.
        if not role or (own[0].source is not None and not is_rendered):
            yield _Place(key, None, "text"), Source(history.text_of(own), role)
        count += bool(role)


def text_leftovers(
    log: Log, erased: Sequence[str], composer: Composer, history: History, handle: Callable[[UUID], Handle]
) -> Iterator[Leftover]:
    wanted, kept = ErasedText(erased), list(_kept_texts(log, composer, history))
    reported = set()
    for view in stretches([source for _, source in kept]):
        for found in wanted.find(view.text):
            index, start, stop = view.pieces(found.start, found.stop)[0]
            key, message, field = kept[index][0]
            if message is not None:
                reported.add(key)
            if message is not None or key not in reported:
                yield Leftover(handle(key) if key else None, message, field, range(start, stop), found.kind)


def token_leftovers(log: Log, erased: Sequence[list[int]], handle: Callable[[UUID], Handle]) -> Iterator[Leftover]:
    """With no tokenizer there is no text, so only a whole run of erased ids is looked for."""
    held, width = as_tokens(ids_of(log)).tobytes(), np.dtype(np.int64).itemsize
    for run in erased:
        wanted = as_tokens(run).tobytes()
        at = held.find(wanted) if len(run) >= _DISTINCTIVE_TOKENS else -1
        while at >= 0:
            if not at % width:
                key = log[int(np.searchsorted(log.starts, at // width, "right")) - 1].key
                place = range(at // width, at // width + len(run))
                yield Leftover(handle(key) if key else None, None, "tokens", place, "text")
            at = held.find(wanted, at + (1 if at % width else len(wanted)))
