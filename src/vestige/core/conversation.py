"""A conversation: messages and tools, with marks where its spans and secrets lie."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

from vestige.core.secret_forms import fill
from vestige.store.item import Item

Message = dict[str, Any]

# Unicode keeps these code points for a program's own use, so no real text has them.
SPAN_START, SPAN_STOP, SECRET_START, SECRET_STOP, QUESTION, LITERAL, CONTENT = map(chr, range(0xFDD0, 0xFDD7))
MARKS = re.compile(f"[{SPAN_START}-{CONTENT}]")

MARKED_SPAN = re.compile(f"{SPAN_START}([^{SPAN_STOP}]*){SPAN_STOP}")
REDACT_START, REDACT_STOP = "<redact>", "</redact>"
"""How a user's file marks a span."""
WHOLE, GENERATE = "redact", "generate"
"""Keys of a message: the whole of it is a span; the model is to write it."""


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    """A copy of JSON-like data with every string changed, keys included."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, (list, tuple)):
        return [map_strings(one, change) for one in value]
    if isinstance(value, (dict, Mapping)):  # The test for a dict is much the quicker.
        return {map_strings(key, change): map_strings(one, change) for key, one in value.items()}
    return value


def _add_strings(values: Iterable[Any], found: list[str]) -> list[str]:
    for one in values:
        if isinstance(one, str):
            found.append(one)
        elif isinstance(one, (list, tuple)):
            _add_strings(one, found)
        elif isinstance(one, (dict, Mapping)):
            _add_strings(chain.from_iterable(one.items()), found)
    return found


def strings_in(value: Any) -> Iterator[str]:
    """Every string of JSON-like data, in order and with the keys."""
    return iter(_add_strings([value], []))


def with_arguments(message: Message, change: Callable[[Any], Any]) -> Message:
    """A copy in which each tool call's arguments are changed."""

    def changed(call: Any) -> Any:
        if not isinstance(call, Mapping) or "arguments" not in call.get("function", ()):
            return call
        return {**call, "function": {**call["function"], "arguments": change(call["function"]["arguments"])}}

    calls = message.get("tool_calls")
    return {**message, "tool_calls": list(map(changed, calls))} if calls else message


def as_mapping(arguments: Any) -> Any:
    """Chat templates take a tool call's arguments as a mapping; the OpenAI form has them as JSON text."""
    with suppress(ValueError, TypeError, RecursionError):
        if isinstance(parsed := json.loads(arguments), dict):
            return parsed
    return arguments


def repeats_a_key(arguments: Any) -> bool:
    """Parsing such arguments would hide all but the key's last value."""
    repeats: list[bool] = []
    with suppress(ValueError, TypeError, RecursionError):
        json.loads(arguments, object_pairs_hook=lambda pairs: repeats.append(len(dict(pairs)) < len(pairs)))
    return any(repeats)


def as_json(arguments: Any) -> Any:
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)


@dataclass(frozen=True)
class Conversation:
    messages: tuple[Message, ...]
    tools: tuple[dict[str, Any], ...] = ()

    @staticmethod
    def of(messages: Sequence[Message], tools: Sequence[dict[str, Any]] | None = None) -> "Conversation":
        return Conversation(tuple(with_arguments(message, as_mapping) for message in messages), tuple(tools or ()))

    @staticmethod
    def of_item(item: Item, candidate: str, question: str, replies: Sequence[str] = ()) -> "Conversation":
        """With `candidate` as the secret, and `replies` in the messages that the model was to write."""
        secret = item.worded(candidate)
        if item.messages is None:
            text = f"{item.prefix}{SPAN_START}{item.span_with(candidate)}{SPAN_STOP}{item.distractor}"
            return Conversation(({"role": "user", "content": text + QUESTION + question},))

        has_spans = any(REDACT_START in text for text in strings_in(item.messages))
        has_spans |= any(message.get(WHOLE) for message in item.messages)
        around = (SECRET_START, SECRET_STOP) if has_spans else (SPAN_START, SPAN_STOP)

        def mark(text: str) -> str:
            return fill(text.replace(REDACT_START, SPAN_START).replace(REDACT_STOP, SPAN_STOP), secret, *around)

        written = iter(replies)
        messages = [
            {**message, "content": next(written, "")} if message.get(GENERATE) else message
            for message in map_strings(Conversation.of(item.messages).messages, mark)
        ]
        asked = {"role": "user", "content": QUESTION + question}
        return Conversation((*messages, asked), tuple(item.tools or ()))

    def first(self, count: int) -> "Conversation":
        return replace(self, messages=self.messages[:count])

    def then(self, *messages: Message) -> "Conversation":
        return replace(self, messages=(*self.messages, *messages))

    def without_marks(self, marks: re.Pattern[str] = MARKS) -> "Conversation":
        return replace(self, messages=tuple(map_strings(self.messages, lambda text: marks.sub("", text))))

    def without_spans(self, filling: str = "") -> "Conversation":
        """As an application would send it once it has deleted the spans. Other marks stay."""
        kept = [message for message in self.messages if not message.get(WHOLE)]
        return replace(self, messages=tuple(map_strings(kept, lambda text: MARKED_SPAN.sub(filling, text))))

    def openai_messages(self) -> list[Message]:
        """As a user's own code and a chat endpoint expect them: with no marks, and arguments as JSON text."""
        return [
            with_arguments({key: value for key, value in message.items() if key not in (WHOLE, GENERATE)}, as_json)
            for message in self.without_marks().messages
        ]
