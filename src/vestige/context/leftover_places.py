"""Searches all that a context has kept for what an edit erased."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import NamedTuple
from uuid import UUID

import numpy as np

from vestige.context.compose import Composer
from vestige.context.handle import Handle, Leftover
from vestige.context.history import History, follows_template, tools_of
from vestige.context.leftovers import ErasedText, Found
from vestige.context.messages import fixed_texts, texts_of, tools_message
from vestige.context.occurrences import EditableText, stretches
from vestige.context.segments import Log, as_tokens, ids_of
from vestige.core.conversation import Message
from vestige.core.decoding import find

_DISTINCTIVE_TOKENS = 4


class _Place(NamedTuple):
    key: UUID | None
    message: int | None
    field: str
    is_fixed: bool = False
    """Whether `erase_text` cannot cut it."""


def _texts(message: Message, key: UUID | None, index: int | None) -> Iterator[tuple[_Place, EditableText]]:
    for texts, is_fixed in ((texts_of(message), False), (fixed_texts(message), True)):
        yield from ((_Place(key, index, one.field, is_fixed), EditableText(one.text, message["role"])) for one in texts)


def _kept_texts(log: Log, composer: Composer, history: History) -> Iterator[tuple[_Place, EditableText]]:
    tools, is_rendered, count = tools_of(log), follows_template(log), 0
    yield from _texts(tools_message(tools), None, None)
    if not tools:
        opening = composer.decode(ids_of(one for one in log if not one.key))
        yield _Place(None, None, "template"), EditableText(opening, "system")
    for key, place in log.places.items():
        own, role = log[place], log[place.start].role
        if role:
            yield from _texts(history.message_of(own), key, count)
            # After an edit of its tokens, a stored message no longer vouches for all that its turn holds.
            if own[0].source is not None and not is_rendered:
                yield _Place(key, None, "text"), EditableText(history.text_of(own), role)
            count += 1
        else:
            yield _Place(key, None, "text"), EditableText(history.text_of(own), None)


def text_leftovers(
    log: Log,
    erased: Sequence[str],
    pattern: re.Pattern[str] | None,
    composer: Composer,
    history: History,
    handle: Callable[[UUID], Handle],
) -> Iterator[Leftover]:
    """`pattern` is that of `erase_text`. It is looked for in what the model reads and no edit reaches."""
    wanted, kept = ErasedText(erased), list(_kept_texts(log, composer, history))
    shown = cache(lambda: composer.decode(ids_of(log)))
    reported = set()
    for view in stretches([source for _, source in kept]):
        finds, first = wanted.find(view.text), kept[view.places[0][2]][0]
        if pattern and first.is_fixed and not finds and (spans := find(pattern, view.text)):
            finds = [Found(*span, "text") for span in spans] if view.text in shown() else []
        for found in finds:
            index, start, stop = view.pieces(found.start, found.stop)[0]
            key, message, field, _ = kept[index][0]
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
