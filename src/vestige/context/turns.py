"""Renders a whole history with the chat template, and finds the token at which each message begins."""

import hashlib
import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any, NamedTuple

from vestige.core.conversation import CONTENT, GENERATE, WHOLE, Conversation, Message
from vestige.core.renderer import Renderer
from vestige.core.template import MarkedText, Template
from vestige.errors import VestigeError

_MARKUP = re.compile(r"<[^<>\s]+>|\[[A-Z_/]+\]")


class SplitTokens(NamedTuple):
    opening: list[int]
    """What the template writes before the first message."""
    turns: list[list[int]]
    """One for each message, with its framing."""
    reply_start: list[int]
    digests: list[str | None]
    """Of each turn's text, if its tokens do not depend on the text around it."""


class _Marked(NamedTuple):
    message: Message
    marks: int
    length: int
    """Of its content, without white space around it."""


def _marked(message: Message) -> _Marked:
    """With a mark after its content and after each called function's name. Templates test content for being empty."""

    def ended(text: str) -> str:
        return text.rstrip() + CONTENT + text[len(text.rstrip()) :]

    content, marked, marks, length = message.get("content"), dict(message), 0, 0
    if isinstance(content, str) and content.strip():
        marked["content"], marks, length = ended(content), 1, len(content.strip())
    elif isinstance(content, list) and content and content[-1]["text"].strip():
        marked["content"], marks = [*content[:-1], content[-1] | {"text": ended(content[-1]["text"])}], 1
        length = len("".join(block["text"] for block in content).strip())
    if (calls := message.get("tool_calls")) and all("name" in call.get("function", ()) for call in calls):
        renamed = [call["function"] | {"name": f"{call['function']['name']}{CONTENT}"} for call in calls]
        marked["tool_calls"] = [call | {"function": new} for call, new in zip(calls, renamed, strict=True)]
        marks += len(calls)
    return _Marked(marked, marks, length)


def _opener(template: Template) -> re.Pattern[str]:
    """Matches the markup that opens a turn, such as `<|im_start|>`."""
    found = set()
    with suppress(VestigeError):
        closing = template.around("user")[1] + template.around("user", "assistant")[2]
        for between in template.around("user", "assistant", "user")[1:3]:
            found |= set([markup for markup in _MARKUP.findall(between) if markup not in closing][:1])
    return re.compile("|".join(map(re.escape, sorted(found))) or "(?!)")


def _fences(tokenizer: Any) -> tuple[str, ...]:
    """Tokens at which the tokenizer always splits its input, whatever stands before them."""
    added = tokenizer.added_tokens_decoder.values()
    return tuple(token.content for token in added if not (token.lstrip or token.normalized or token.single_word))


class TurnSplitter:
    """One run of the template serves for all messages, so the time is linear in the history."""

    def __init__(self, renderer: Renderer) -> None:
        self._renderer, self._opener = renderer, _opener(renderer.template)
        self._fences = _fences(renderer.tokenizer)

    def _starts(self, rendering: MarkedText, messages: list[_Marked]) -> list[int]:
        """The character at which each message begins, and then the generation prompt."""
        openers = [match.start() for match in self._opener.finditer(rendering.text)]
        found = defaultdict(list)
        for mark in rendering.marks:
            if mark.kind == CONTENT and mark.message < len(messages):
                found[mark.message].append(mark.at)
        # Where each message's text begins, at the latest. One with no mark lies before the next one's text.
        limits = [len(rendering.text)] * (len(messages) + 1)
        for index in reversed(range(len(messages))):
            is_reply = messages[index].message["role"] == "assistant"
            own = found[index][0] - (0 if is_reply else messages[index].length) if found[index] else limits[index + 1]
            limits[index] = min(own, limits[index + 1])

        starts, done = [], 0
        for index, (message, marks, _) in enumerate(messages):
            free = openers[bisect_left(openers, done) : bisect_left(openers, limits[index])]
            if not found[index]:
                has_turn = bool(free) and not marks
                starts.append(free[0] if has_turn else -1)
                done = free[0] + 1 if has_turn else done
                continue
            # A reply may take several turns. Before any other message, the template may put turns of its own.
            if message["role"] == "assistant" and index:
                starts.append(free[0] if free else done)
            else:
                starts.append(free[-1] if free else max(done, limits[index]))
            done = max(done, found[index][:marks][-1] if marks else done)
        starts.append(openers[-1] if openers and openers[-1] >= done else len(rendering.text))
        return starts

    def _rendered(self, conversation: Conversation, *, reply: bool) -> tuple[MarkedText, list[int]]:
        marked = list(map(_marked, conversation.messages))
        with suppress(VestigeError):
            with_marks = Conversation(tuple(one.message for one in marked), conversation.tools)
            rendering = self._renderer.text(with_marks, reply=reply)
            return rendering, self._starts(rendering, marked)
        # A mark changes what this template writes, so it is run on each prefix of the history instead.
        rendering = self._renderer.text(conversation, reply=reply)
        extents = [self._renderer.template.extent(conversation, index, rendering.text) for index in range(len(marked))]
        return rendering, [*(one.start if one else 0 for one in extents), extents[-1].stop if extents[-1] else 0]

    def _tokenize(
        self, rendering: MarkedText, edges: list[int], known: Mapping[str, list[int]]
    ) -> list[tuple[list[int], str | None]]:
        """The tokens from each edge to the next, and that text's digest. Text between two fences is tokenised alone."""
        text, marks = rendering.text, sorted(rendering.marks, key=lambda mark: mark.at)
        places = [mark.at for mark in marks]
        fenced = [at for at, edge in enumerate(edges) if edge in (0, len(text)) or text.startswith(self._fences, edge)]
        parts: list[tuple[list[int], str | None]] = []
        for first, last in pairwise(fenced):
            start, stop = edges[first], edges[last]
            inside = marks[bisect_right(places, start) : bisect_left(places, stop)]
            piece = MarkedText(text[start:stop], [mark._replace(at=mark.at - start) for mark in inside])
            digest = hashlib.sha256(f"{[mark.at for mark in piece.marks]}{piece.text}".encode()).hexdigest()
            if last == first + 1:
                parts.append((known[digest] if digest in known else self._renderer.tokenize([piece])[0][0], digest))
                continue
            ((ids, offsets),) = self._renderer.tokenize([piece])
            ends = [start + end for _, end in offsets]
            cuts = [0, *(bisect_right(ends, edge) for edge in edges[first + 1 : last]), len(ids)]
            parts += [(ids[begin:end], None) for begin, end in pairwise(cuts)]
        return parts

    def split(
        self,
        messages: Sequence[Message],
        tools: Sequence[dict[str, Any]],
        known: Mapping[str, list[int]],
        *,
        reply: bool,
    ) -> SplitTokens:
        """Joined, the tokens are those of `apply_chat_template`, with the generation prompt if `reply`.

        `known` has the tokens of earlier turns by their digests, which spares tokenising a long history again.
        """
        if not messages:
            return SplitTokens([], [], [], [])
        plain = [{key: value for key, value in one.items() if key not in (WHOLE, GENERATE)} for one in messages]
        try:
            rendering, starts = self._rendered(Conversation.of(plain, tools).without_marks(), reply=reply)
        except VestigeError:
            if reply or any(message["role"] != "system" for message in messages):
                raise
            # Some templates insist on a user turn, which a chat that has only just begun lacks.
            longer = self.split([*messages, {"role": "user", "content": "?"}], tools, known, reply=False)
            return SplitTokens(longer.opening, longer.turns[:-1], [], longer.digests[:-1])

        starts[-1] = starts[-1] if reply else len(rendering.text)
        # A message that the template leaves out (-1) is empty, and lies where the next one begins.
        for index in reversed(range(len(messages))):
            if not 0 <= starts[index] <= starts[index + 1]:
                starts[index] = starts[index + 1]
        (opening, _), *turns, (reply_start, _) = self._tokenize(rendering, [0, *starts, len(rendering.text)], known)
        return SplitTokens(opening, [ids for ids, _ in turns], reply_start, [digest for _, digest in turns])
