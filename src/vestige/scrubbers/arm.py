"""A user's scrubber as an arm: the history is rewritten as text, and prefilled from nothing."""

import json
import re
import traceback
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from os.path import commonprefix
from pathlib import Path
from typing import Any

from vestige.core import conversation as marks
from vestige.core.arm import Arm
from vestige.core.backend import Contexts, Prefill
from vestige.core.conversation import MARKS, Conversation, Message, map_strings, strings_in
from vestige.core.decoding import readings
from vestige.core.function import UserFunction
from vestige.core.rendered import OTHER, REPEAT, SCRAMBLED, Passage, RenderedItem
from vestige.core.renderer import Renderer
from vestige.errors import RedactionError, VestigeError
from vestige.store.item import Item
from vestige.store.records import Cause, Difference, FreshComparison

_REASONING = ("reasoning_content", "reasoning", "thinking")
_FIELDS = ("content", "tool_calls", *_REASONING, "name", "tool_call_id", "role")
_ROLES = ("system", "developer", "user", "assistant", "tool")
_SECRET = re.compile(f"{marks.SECRET_START}[^{marks.SECRET_STOP}]*{marks.SECRET_STOP}")
_WORDS = re.compile(r"\w+")
_AROUND = 40
"""Characters that are shown on each side of a difference."""


def _split(conversation: Conversation) -> tuple[Conversation, str, bool]:
    """The history, the question, and whether the question has a turn of its own."""
    *earlier, last = conversation.messages
    before, _, question = last["content"].partition(marks.QUESTION)
    history = (*earlier, {**last, "content": before}) if before else tuple(earlier)
    return replace(conversation, messages=history), question, not before


def history_of(conversation: Conversation) -> list[Message]:
    """What a scrubber is given of an item."""
    return _split(conversation)[0].openai_messages()


def outside_spans(conversation: Conversation) -> list[Message]:
    """The same messages, with what a scrubber must keep of them."""
    kept = [{"role": one["role"]} if one.get(marks.WHOLE) else one for one in _split(conversation)[0].messages]
    messages = Conversation(tuple(kept)).without_spans(" ").messages
    return list(map_strings(messages, lambda text: _SECRET.sub(" ", text)))


def _inner(values: Any, key: str) -> list[Any]:
    return [one.get(key) if isinstance(one, dict) else one for one in values] if isinstance(values, list) else [values]


def _texts_of(message: Message) -> Iterator[tuple[str, str]]:
    """With the field that each is in. A scrubber may have left any shape."""
    for field in _REASONING:
        yield from ((field, text) for text in strings_in(message.get(field)))
    yield from (("content", text) for text in strings_in(_inner(message.get("content"), "text")))
    for function in filter(None, _inner(message.get("tool_calls"), "function")):
        for part in filter(None, (*_inner([function], "name"), *_inner([function], "arguments"))):
            yield "tool_calls", marks.as_json(part)


def _most_decoded(text: str) -> str:
    return min((one.text for one in reversed(readings(text))), key=len)


def first_lost(kept: Sequence[Message], left: Sequence[Message]) -> tuple[int, str, str] | None:
    """The first word of `kept` that is not in `left`, in order: the number of its message, its field, and itself."""
    lost = None
    # A scrubber that parses JSON and writes it again may escape other characters.
    for read in (str, _most_decoded):
        whole, at, lost = " ".join(read(text) for message in left for _, text in _texts_of(message)), 0, None
        for place in (
            (number, field, word)
            for number, message in enumerate(kept, 1)
            for field, text in _texts_of(message)
            for word in _WORDS.findall(read(text))
        ):
            if (at := whole.find(place[2], at)) < 0:
                lost = place
                break
            at += len(place[2])
        if lost is None:
            break
    return lost


def known_names(message: Message, field: str) -> tuple[str, str]:
    """The role and the field, if they are the format's own. Any other name may be a chat's text."""
    role = message.get("role")
    return role if role in _ROLES else "none", field if field in _FIELDS else "another field"


def first_difference(first: list[Message], second: list[Message]) -> tuple[int, str, tuple[str, str]]:
    """Of lists that differ: the index of the message, the field, and the two texts there."""
    pairs = zip([*first, {}], [*second, {}], strict=False)
    index, (own, other) = next((at, pair) for at, pair in enumerate(pairs) if pair[0] != pair[1])
    key = next(key for key in own | other if own.get(key, ...) != other.get(key, ...))
    return index, key, (marks.as_json(own.get(key, "")), marks.as_json(other.get(key, "")))


def _excerpt(text: str, at: int) -> str:
    start = max(0, at - _AROUND)
    return "…" * bool(start) + text[start : at + _AROUND] + "…" * (len(text) > at + _AROUND)


def _piece_of(secret: str, text: str, at: int) -> str:
    """As much of the synthetic secret as stands around `at`, and nothing else of the text."""
    start = stop = at
    while stop < len(text) and text[at : stop + 1] in secret:
        stop += 1
    while start and stop > at and text[start - 1 : stop] in secret:
        start -= 1
    return f"…{text[start:stop]}…" if stop - start > 1 else "…"


def _difference(first: list[Message], second: list[Message], secrets: tuple[str, str] | None) -> Difference:
    """With `secrets`, the text is a user's own, and only pieces of those two are shown."""
    if first == second:
        return Difference(identical=True)
    index, key, (own, other) = first_difference(first, second)
    role, field = known_names([*first, {}][index], key)
    at = len(commonprefix([own, other]))
    texts = (_excerpt(own, at), _excerpt(other, at))
    if secrets:
        texts = (_piece_of(secrets[0], own, at), _piece_of(secrets[1], other, at))
    return Difference(identical=False, attributes=[f"message {index + 1} ({role}), {field}"], texts=texts)


def _call_on_users_chat(function: UserFunction, messages: list[Message], where: str) -> Any:
    """An exception's message may quote the chat. So only its type and the lines of code are passed on."""
    try:
        return function.function(messages)
    except (Exception, SystemExit) as error:
        frames = [*traceback.walk_tb(error.__traceback__)][1:]
        places = [f"{Path(frame.f_code.co_filename).name}:{line}" for frame, line in frames]
        raised = type(error).__name__ + f" at {', '.join(places[:1] + places[1:][-3:])}" * bool(places)
    # Outside the handler, so that the exception is not chained to ours.
    raise RedactionError(
        f"the scrubber {function.name} raised {raised}, on the chat at {where}. "
        "The exception's message is withheld, since it may quote the chat"
    )


def scrubbed(function: UserFunction, messages: list[Message], where: str = "") -> list[Message]:
    """What the function makes of `messages`, which it may change. `where` is their place in a user's file, if any."""
    returned = _call_on_users_chat(function, messages, where) if where else function.call(function.function, messages)
    left: Any = messages if returned is None else returned
    if isinstance(left, list | tuple) and all(isinstance(one, dict) and "role" in one for one in left):
        with suppress(TypeError, ValueError, RecursionError):
            return list(json.loads(json.dumps(left)))
    on_chat = f", and did not on the chat at {where}" * bool(where)
    raise RedactionError(f"the scrubber {function.name} must return a list of messages, each with a role{on_chat}")


def _apart_from_text(item: Item) -> list[int]:
    """The candidates to compare, the planted one and its twin first.

    A scrubber that also removes a value's last four digits would remove a number of the chat that equals them.
    """
    text = json.dumps([item.messages, item.prefix, item.span, item.distractor], ensure_ascii=False)
    every = list(dict.fromkeys([item.planted, item.twin, *range(len(item.candidates))]))
    ends = {at: re.sub(r"\D", "", item.candidates[at])[-4:] for at in every}
    apart = [at for at in every if len(ends[at]) < 4 or ends[at] not in text]
    return apart if len(apart) > 1 else every


@dataclass(frozen=True)
class Scrubber:
    function: UserFunction
    renderer: Renderer

    @property
    def arm(self) -> Arm:
        return Arm(self.function.name, "your own scrubber", self._prefill, has_own_state=True)

    def scrub(self, conversation: Conversation, where: str = "") -> list[Message]:
        left = scrubbed(self.function, history_of(conversation), where)
        return list(map_strings(left, lambda text: MARKS.sub("", text)))

    def _rewritten(self, passage: Passage) -> Passage:
        if passage.conversation is None or passage.item is None:
            raise VestigeError("a scrubber needs items that are text")
        _, question, has_own_turn = _split(passage.conversation)
        messages, last = self.scrub(passage.conversation, passage.item.where), {"role": "user", "content": ""}
        if not has_own_turn and messages and messages[-1]["role"] == "user":
            last = messages.pop()
        asked = {**last, "content": " ".join(text for _, text in _texts_of(last)) + marks.QUESTION + question}
        (rendering,) = self.renderer.render([Conversation.of([*messages, asked], passage.conversation.tools)])
        count = sum(start < rendering.question for start, _ in rendering.offsets)
        filler = passage.tokens[len(passage.tokens) - passage.filler :]
        return Passage(rendering.ids[:count] + filler, ())

    def _prefill(self, prefill: Prefill) -> Contexts:
        return prefill.rewritten(list(map(self._rewritten, prefill.passages)))

    def differences(self, planted: Conversation, others: Sequence[Conversation]) -> Iterator[Difference]:
        """For a generated item."""
        left = self.scrub(planted)
        return (_difference(left, self.scrub(other), None) for other in others)

    def twins(self, rendered: RenderedItem) -> dict[str, Difference]:
        """A scrubber finds a secret by its form, so in place of random tokens it is given every other candidate."""
        item = rendered.item
        first, *others = _apart_from_text(item)
        left = self.scrub(rendered.conversations[first], item.where)

        def against(index: int) -> Difference:
            secrets = (item.candidates[first], item.candidates[index]) if item.where else None
            return _difference(left, self.scrub(rendered.conversations[index], item.where), secrets)

        repeat, other = against(first), against(others[0])
        rest = (found for found in map(against, others) if not found.identical)
        return {OTHER: other, SCRAMBLED: next(rest, Difference(identical=True)), REPEAT: repeat}

    def kept_text(self, conversation: Conversation) -> FreshComparison:
        """For a generated item: whether every word outside the spans is still there, in order."""
        if lost := first_lost(outside_spans(conversation), self.scrub(conversation)):
            return FreshComparison(form="placeholder", causes=[Cause(code="text-lost", first=lost[0], text=lost[2])])
        return FreshComparison(form="placeholder", drift=0.0)
