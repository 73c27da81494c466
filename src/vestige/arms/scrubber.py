"""A user's scrubber as an arm: the history is rewritten as text, and prefilled from nothing."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from os.path import commonprefix
from typing import Any

from vestige.core import conversation as marks
from vestige.core.arm import Arm
from vestige.core.backend import Contexts, Prefill
from vestige.core.conversation import MARKS, Conversation, Message, map_strings, strings_in
from vestige.core.function import UserFunction
from vestige.core.rendered import OTHER, REPEAT, SCRAMBLED, Passage, RenderedItem
from vestige.core.renderer import Renderer
from vestige.errors import RedactionError, VestigeError
from vestige.store.records import Cause, Difference, FreshComparison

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


def _text_of(message: Message) -> str:
    calls = [call.get("function", {}).get("arguments") for call in message.get("tool_calls") or ()]
    reasoning = [message.get(key) for key in ("reasoning_content", "reasoning", "thinking")]
    content = message.get("content")
    blocks = [block.get("text") for block in content] if isinstance(content, list) else content
    return " ".join(strings_in([reasoning, blocks, calls]))


def _excerpts(first: str, second: str) -> tuple[str, str]:
    at = len(commonprefix([first, second]))
    start = max(0, at - _AROUND)
    own, other = (
        "…" * bool(start) + text[start : at + _AROUND] + "…" * (len(text) > at + _AROUND) for text in (first, second)
    )
    return own, other


def text_difference(first: list[Message], second: list[Message]) -> Difference:
    if first == second:
        return Difference(identical=True)
    pairs = zip([*first, {}], [*second, {}], strict=False)
    index, (own, other) = next((at, pair) for at, pair in enumerate(pairs) if pair[0] != pair[1])
    key = next(key for key in own | other if own.get(key) != other.get(key))
    own_text, other_text = (
        one if isinstance(one, str) else json.dumps(one, ensure_ascii=False)
        for one in (marks.with_arguments(message, marks.as_mapping).get(key, "") for message in (own, other))
    )
    place = f"message {index + 1} ({own.get('role', 'none')}), {key}"
    return Difference(identical=False, attributes=[place], texts=_excerpts(own_text, other_text))


@dataclass(frozen=True)
class Scrubber:
    function: UserFunction
    renderer: Renderer

    @property
    def arm(self) -> Arm:
        return Arm(self.function.name, "your own scrubber", self._prefill, has_own_state=True)

    def scrub(self, conversation: Conversation) -> list[Message]:
        """What the function makes of the history. It may change its argument, or return a new list."""
        given = _split(conversation)[0].openai_messages()
        returned = self.function.call(self.function.function, given)
        left: Any = given if returned is None else returned
        try:
            if not isinstance(left, list | tuple) or not all(isinstance(one, dict) and "role" in one for one in left):
                raise TypeError
            messages: list[Message] = json.loads(json.dumps(left))
        except (TypeError, ValueError):
            raise RedactionError(
                f"the scrubber {self.function.name} must return a list of messages, each with a role"
            ) from None
        return list(map_strings(messages, lambda text: MARKS.sub("", text)))

    def _rewritten(self, passage: Passage) -> Passage:
        if passage.conversation is None:
            raise VestigeError("a scrubber needs items that are text")
        _, question, has_own_turn = _split(passage.conversation)
        messages, last = self.scrub(passage.conversation), {"role": "user", "content": ""}
        if not has_own_turn and messages and messages[-1]["role"] == "user":
            last = messages.pop()
        asked = {**last, "content": _text_of(last) + marks.QUESTION + question}
        (rendering,) = self.renderer.render([Conversation.of([*messages, asked], passage.conversation.tools)])
        count = sum(start < rendering.question for start, _ in rendering.offsets)
        filler = passage.tokens[len(passage.tokens) - passage.filler :]
        return Passage(rendering.ids[:count] + filler, ())

    def _prefill(self, prefill: Prefill) -> Contexts:
        return prefill.rewritten(list(map(self._rewritten, prefill.passages)))

    def differences(self, planted: Conversation, others: Sequence[Conversation]) -> Iterator[Difference]:
        left = self.scrub(planted)
        return (text_difference(left, self.scrub(other)) for other in others)

    def twins(self, rendered: RenderedItem) -> dict[str, Difference]:
        """A scrubber finds a secret by its form, so in place of random tokens it is given every other candidate."""
        item, conversations = rendered.item, rendered.conversations
        planted = conversations[item.planted]
        repeat, other = self.differences(planted, [planted, conversations[item.twin]])
        rest = (found for found in self.differences(planted, conversations) if not found.identical)
        return {OTHER: other, SCRAMBLED: next(rest, Difference(identical=True)), REPEAT: repeat}

    def kept_text(self, conversation: Conversation) -> FreshComparison:
        """Whether every word outside the spans is still there, in order."""
        left = " ".join(map(_text_of, Conversation.of(self.scrub(conversation)).messages))
        history = _split(conversation)[0]
        at = 0
        for number, message in enumerate(history.messages, 1):
            kept = Conversation((message,)).without_spans(" ").messages
            for word in _WORDS.findall(_SECRET.sub(" ", " ".join(map(_text_of, kept)))):
                if (found := left.find(word, at)) < 0:
                    return FreshComparison(
                        form="placeholder", causes=[Cause(code="text-lost", first=number, text=word)]
                    )
                at = found + len(word)
        return FreshComparison(form="placeholder", drift=0.0)
