"""Edits of a chat as messages. The history is rendered again, so the log is what `from_messages` would make."""

import json
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from uuid import UUID

from vestige.context.changes import Change, cut_messages, differing, sources_of
from vestige.context.compose import Composer
from vestige.context.edit import Replies
from vestige.context.history import History, Turn, tools_of
from vestige.context.messages import Tools, texts_of, values_of, with_texts
from vestige.context.occurrences import TextToErase, View
from vestige.context.pairing import flat_text, identity, pair, removed_text
from vestige.context.segments import Log, Segment, ids_of
from vestige.core.conversation import Message, as_json
from vestige.errors import VestigeError


def _lost(old: Turn, new: Message) -> list[str]:
    """What an edit took out of a message. A fresh reply loses nothing by coming back parsed, or without reasoning."""
    if not old.is_fresh:
        return removed_text(flat_text(old.message), flat_text(new))
    return [] if new.get("tool_calls") else removed_text(old.message["content"], flat_text(new))


def _spans(old: Log, segments: list[Segment], keys: Collection[UUID]) -> tuple[range, ...]:
    """For each of these turns, the tokens that it has lost."""
    new = Log(segments)
    return tuple(
        differing(ids_of(old[place]), ids_of(new[new.places.get(key, slice(0))]), old.starts[place.start])
        for key, place in old.places.items()
        if key in keys
    )


class ChatEditor:
    def __init__(self, composer: Composer, history: History) -> None:
        self._composer, self._history = composer, history

    def sync(self, log: Log, messages: list[Message], tools: Tools) -> Change:
        old = self._history.turns(log)
        pairs = pair(old, messages)
        turns: list[Turn] = []
        lost = {key: [self._history.text_of(log[at])] for key, at in log.places.items() if not log[at][0].role}
        lost |= {old[index].key: values_of(old[index].message) for index in set(range(len(old))) - set(pairs.values())}
        for index, message in enumerate(messages):
            turn = old[pairs[index]] if index in pairs else Turn(message)
            if message != turn.message and identity(message) != identity(turn.message):
                texts = _lost(turn, message)
                if texts or not turn.is_fresh:
                    # What was taken out of a reply by hand must not be written again.
                    turn, lost[turn.key] = replace(turn, sampling=None), texts
            turns.append(replace(turn, message=message))

        segments = self._history.render(turns, tools)
        spans = _spans(log, segments, lost)
        erased = [text for texts in lost.values() for text in texts]
        erased += removed_text(flat_text({"tools": tools_of(log)}), flat_text({"tools": tools}))
        later = (
            turn for turn in turns if turn.author == "model" and spans and log.span(turn.key).stop > spans[0].start
        )
        return Change(segments, spans, erased, [turn.key for turn in later])

    def _edit(
        self, log: Log, old: list[Turn], new: Mapping[UUID, Turn | None], tools: Tools, replies: Replies
    ) -> tuple[list[Segment], list[UUID]]:
        """`new` has what takes each edited turn's place. Returns the log, and the replies that `replies` applied to."""
        turns: list[Turn | None] = []
        touched, has_read_it = [], tools != tools_of(log)
        for before in old:
            turn, is_edited = new.get(before.key, before), before.key in new
            if turn and turn.author == "model" and (has_read_it or is_edited):
                touched.append(turn.key)
                # The model could write the same text again, unless what it was drawn from has gone too.
                if replies == "regenerate" and has_read_it and turn.sampling:
                    turn = replace(turn, message={"role": "assistant", "content": ""}, pending=True)
                else:
                    turn = replace(turn, sampling=None if is_edited else turn.sampling) if replies == "keep" else None
            turns.append(turn)
            has_read_it |= is_edited
        return self._closed_up(old, turns, tools), touched

    def _closed_up(self, old: list[Turn], turns: list[Turn | None], tools: Tools) -> list[Segment]:
        """Some templates insist that roles alternate, or on a user turn. A blank turn then fills each gap."""

        def filled(content: str) -> list[Turn]:
            pairs = zip(old, turns, strict=True)
            return [turn or Turn({"role": before.message["role"], "content": content}) for before, turn in pairs]

        for attempt in ([turn for turn in turns if turn], filled("")):
            with suppress(VestigeError):
                return self._history.render(attempt, tools)
        try:
            return self._history.render(filled("..."), tools)  # A few refuse an empty turn too.
        except VestigeError as error:
            raise VestigeError(f"nothing was erased: {error}. Give `sync` a history that it accepts") from error

    def erase(self, log: Log, keys: Sequence[UUID], replies: Replies) -> Change:
        old, gone = self._history.turns(log), dict.fromkeys(keys)
        segments, touched = self._edit(log, old, gone, tools_of(log), replies)
        erased = [text for turn in old if turn.key in gone for text in values_of(turn.message)]
        return Change(segments, tuple(map(log.span, keys)), erased, touched)

    def replace(self, log: Log, key: UUID, content: str, replies: Replies) -> Change:
        old = self._history.turns(log)
        turn = next(turn for turn in old if turn.key == key)
        kept = {name: value for name, value in turn.message.items() if name in ("role", "name", "tool_call_id")}
        new = Turn(kept | {"content": content}, key, private=turn.private)
        segments, touched = self._edit(log, old, {key: new}, tools_of(log), replies)
        return Change(segments, (log.span(key),), removed_text(flat_text(turn.message), content), touched)

    def erase_text(self, log: Log, target: TextToErase, replies: Replies) -> Change:
        old, held = self._history.turns(log), self._history.held(log)
        (sources, places), as_rendered, as_arguments = sources_of(held), View(), View()
        for turn in old:
            own = places[turn.key]
            as_rendered.add(self._composer.decode(ids_of(log[log.places[turn.key]])), sources, own)
            if calls := turn.message.get("tool_calls"):
                functions = [call.get("function", call) for call in calls]
                text = "".join(f"{json.dumps(one.get('name'))}\n{as_json(one.get('arguments'))}\n" for one in functions)
                in_calls = (
                    at for at, one in zip(own, texts_of(turn.message), strict=True) if one.field == "tool_calls"
                )
                as_arguments.add(text, sources, in_calls)
        left, erased = target.erase(sources, [as_arguments, as_rendered])
        if not erased:
            return Change(None, erased_text=target.sought)

        edited = cut_messages(left, places)
        now = held | {key: with_texts(held[key], [one.text for one in own]) for key, own in edited.items()}
        new = {turn.key: replace(turn, message=now[turn.key]) for turn in old if now[turn.key] != turn.message}
        segments, touched = self._edit(log, old, new, now[None]["tools"], replies)
        spans = (
            _spans(log, segments, new) if now[None] == held[None] else (differing(ids_of(log), ids_of(segments), 0),)
        )
        return Change(segments, spans, erased, touched, edited=edited)
