"""Runs a chat template, and finds out where it puts each mark and each message."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property, partial
from os.path import commonprefix
from typing import Any, NamedTuple

from jinja2 import TemplateError

from vestige.core import conversation as marks
from vestige.core.conversation import CONTENT, LITERAL, MARKS, Conversation, Message, map_strings, with_arguments
from vestige.core.system_turns import turns_for, with_system_turns_fitted
from vestige.errors import VestigeError, unknown

# Letters and digits pass through `tojson`, `trim` and the like unchanged; marks might be escaped.
_SENTINEL = re.compile(r"zVeStIgE(\d)m(\d+)z")
_ALL_BUT_LITERAL = re.compile(f"(?!{LITERAL}){MARKS.pattern}")
_TRANSCRIPT = (
    "{{ bos_token or '' }}{% for message in messages %}{{ message.role }}: {{ message.content }}"
    "{% for call in message.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
"""For a model that has no template."""
_DATE = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_OPEN_REASONING = re.compile(r"(?:<([\w:]*(?:think|reasoning|thought)\w*)>|\[(THINK)\])(\s*)$")
EMPTY_REASONING = "<think>\n\n</think>\n\n"


class Mark(NamedTuple):
    kind: str
    at: int
    """An offset into the text."""
    message: int


@dataclass(frozen=True)
class MarkedText:
    text: str
    marks: list[Mark]


@dataclass(frozen=True)
class Frames:
    """The text that a template puts around each turn, where it frames them one by one."""

    preamble: str
    """Before a first user turn: BOS, or a default system turn."""
    reply_start: str
    by_role: dict[str, tuple[str, str]]


def _found(text: str) -> MarkedText:
    """Takes the sentinels out of a template's output."""
    found, removed = [], 0
    for match in _SENTINEL.finditer(text):
        found.append(Mark(chr(ord(marks.SPAN_START) + int(match[1])), match.start() - removed, int(match[2])))
        removed += len(match[0])
    return MarkedText(_SENTINEL.sub("", text), found)


def _moved(marked: MarkedText, text: str) -> MarkedText:
    """The marks, in a text that differs in white space alone: a mark keeps a message from being trimmed."""
    if marked.text == text:
        return marked
    old, new = ([at for at, character in enumerate(one) if not character.isspace()] for one in (marked.text, text))
    if [marked.text[at] for at in old] != [text[at] for at in new]:
        raise VestigeError("the chat template rewrites the message, so the span cannot be found in it")
    old, new = [-1, *old, len(marked.text)], [-1, *new, len(text)]
    moved = []
    for mark in marked.marks:
        before = sum(at < mark.at for at in old) - 1
        # What was trimmed lay inside the message: after a mark that opens, and before one that closes.
        if mark.kind in (marks.SPAN_STOP, marks.SECRET_STOP):
            at = max(new[before] + 1, new[before + 1] - (old[before + 1] - mark.at))
        else:
            at = min(new[before + 1], new[before] + mark.at - old[before])
        moved.append(mark._replace(at=at))
    return MarkedText(text, moved)


def _flattened(message: Message) -> Message:
    content = message.get("content")
    if isinstance(content, list) and all(isinstance(block, dict) and "text" in block for block in content):
        return {**message, "content": "\n".join(block["text"] for block in content)}
    return message


def _named(arguments: Any) -> Any:
    """A log has calls whose arguments the model wrote as broken JSON."""
    return arguments if isinstance(arguments, Mapping) else {"input": arguments}


class Template:
    def __init__(self, tokenizer: Any, *, thinking: bool = False) -> None:
        self.tokenizer, self.thinking = tokenizer, thinking
        self.today = datetime.now()
        """Some templates print the date. It is fixed, so that the same messages always give the same tokens."""
        self.answer_start = ""
        """Written after the template's generation prompt. See `skip_reasoning`."""
        self._taken: dict[tuple[str, ...], bool] = {}

    def skip_reasoning(self) -> None:
        """Where the template has no switch for it, start each reply past its reasoning, or in its final channel."""
        self.answer_start = ""
        try:
            prompting, answering = self.around("user", reply=True)[1], self.around("user", "assistant")[1]
        except VestigeError:
            return
        # The template itself shows how a reply without reasoning begins.
        if answering.startswith(prompting) and (rest := answering.removeprefix(prompting)).strip():
            self.answer_start = rest
        elif opened := _OPEN_REASONING.search(prompting):
            tag, bracketed, space = opened.groups()
            self.answer_start = f"[/{bracketed}]" if bracketed else f"{space}</{tag}>{2 * space}"

    @property
    def printed_date(self) -> str | None:
        return self.today.isoformat() if "strftime_now" in str(self.tokenizer.chat_template) else None

    @contextmanager
    def undated(self) -> Iterator[None]:
        """For text that must be the same on any day."""
        today, self.today = self.today, datetime(2000, 1, 1)
        try:
            yield
        finally:
            self.today = today

    def _apply(self, messages: list[Message], tools: Sequence[dict[str, Any]], *, reply: bool) -> str:
        source = (
            self.tokenizer.get_chat_template(tools=list(tools) or None) if self.tokenizer.chat_template else _TRANSCRIPT
        )
        # Into the source: transformers lets no function be passed to a template.
        dated = _DATE.sub(lambda call: json.dumps(self.today.strftime(call[2])), source)
        options = {"enable_thinking": self.thinking, "chat_template": dated}
        apply = partial(self.tokenizer.apply_chat_template, tokenize=False, add_generation_prompt=reply, **options)
        return str(apply(messages, tools=list(tools) or None)) + (self.answer_start if reply else "")

    @cached_property
    def _takes_blocks(self) -> bool:
        """Whether content may be a list of text blocks. Servers join them for a template that takes only text."""
        with suppress(TemplateError, TypeError, ValueError, AttributeError):
            contents: list[object] = ["Hello", [{"type": "text", "text": "Hello"}]]
            as_text, as_blocks = (self._apply([{"role": "user", "content": one}], (), reply=False) for one in contents)
            return as_text == as_blocks
        return False

    def takes(self, roles: tuple[str, ...]) -> bool:
        """Whether it writes out each of these turns, and neither refuses nor drops one."""
        if roles not in self._taken:
            self._taken[roles] = False
            with suppress(TemplateError, TypeError, ValueError, AttributeError, LookupError):
                messages = [{"role": role, "content": f"zTuRn{at}z"} for at, role in enumerate(roles)]
                text = self._apply(messages, (), reply=False)
                self._taken[roles] = all(message["content"] in text for message in messages)
        return self._taken[roles]

    def _run(self, conversation: Conversation, *, reply: bool) -> MarkedText:
        def sentinel(index: int, match: re.Match[str]) -> str:
            return f"zVeStIgE{ord(match[0]) - ord(marks.SPAN_START)}m{index}z"

        messages = []
        for index, message in enumerate(conversation.messages):
            own = {key: value for key, value in message.items() if key not in (marks.WHOLE, marks.GENERATE)}
            own = map_strings(own, partial(MARKS.sub, partial(sentinel, index)))
            own["content"] = "" if own.get("content") is None else own["content"]
            keeps_blocks = isinstance(own["content"], str) or (own.get("role") == "user" and self._takes_blocks)
            messages.append(own if keeps_blocks else _flattened(own))

        messages, failures = with_system_turns_fitted(messages, self.takes), []
        # Most templates want a tool call's arguments as a mapping, and a few as JSON text.
        for change in (None, marks.as_json, _named):
            form = [with_arguments(message, change) for message in messages] if change else messages
            try:
                return _found(self._apply(form, conversation.tools, reply=reply))
            except (TemplateError, TypeError, ValueError, AttributeError, LookupError) as error:
                failures.append(error)
        uses_tools = any(message.get("role") == "tool" or message.get("tool_calls") for message in messages)
        what = "cannot render this conversation's tool calls and results" if uses_tools else "failed"
        raise VestigeError(f"the chat template {what}: {failures[0]}") from failures[0]

    def text(self, conversation: Conversation, *, reply: bool) -> MarkedText:
        """What the template gives for the unmarked conversation, and where the marks fall in that."""
        unmarked = conversation.without_marks(_ALL_BUT_LITERAL)
        plain = self._run(unmarked, reply=reply)
        return plain if unmarked == conversation else _moved(self._run(conversation, reply=reply), plain.text)

    def around(self, *roles: str, reply: bool = False) -> list[str]:
        """The template's own text before, between and after turns of these roles."""
        found = self._run(Conversation(tuple({"role": role, "content": CONTENT} for role in roles)), reply=reply)
        if len(found.marks) != len(roles):
            raise VestigeError(f"this chat template drops or repeats a turn among: {', '.join(roles)}")
        edges = [0, *(mark.at for mark in found.marks), len(found.text)]
        return [found.text[start:stop] for start, stop in zip(edges, edges[1:], strict=False)]

    @cached_property
    def frames(self) -> Frames:
        opening, closing = self.around("user")
        prompting = self.around("user", reply=True)[1]
        _, to_assistant, to_user, _ = self.around("user", "assistant", "user")
        user_end = commonprefix([closing, prompting, to_assistant])
        assistant_end = user_end if to_user.startswith(user_end) else self.around("user", "assistant")[2]
        user_start = to_user.removeprefix(assistant_end)
        if not to_user.startswith(assistant_end) or not opening.endswith(user_start):
            raise VestigeError("this chat template does not frame turns one by one")
        by_role = {"user": (user_start, user_end), "assistant": (to_assistant.removeprefix(user_end), assistant_end)}
        return Frames(opening.removesuffix(user_start), prompting.removeprefix(user_end), by_role)

    def opening(self, role: str) -> str:
        """What comes before a first turn of `role`. A system turn takes the place of a default one."""
        bos, frames = self.tokenizer.bos_token or "", self.frames
        if role != "system":
            return frames.preamble
        is_framing = frames.by_role["user"][0].startswith(bos) or not frames.preamble.startswith(bos)
        return "" if is_framing else bos

    def frame(self, role: str) -> tuple[str, str]:
        """The text before and after one turn."""
        by_role = self.frames.by_role
        if role in by_role:
            return by_role[role]
        if role != "system":
            raise VestigeError(unknown("role", role, ["system", *by_role]))
        before, between, _ = self.around("system", "user")
        if not between.endswith(by_role["user"][0]):
            raise VestigeError("this chat template has no system turn: put the text in the first user turn")
        return before.removeprefix(self.opening(role)), between.removesuffix(by_role["user"][0])

    def _boundary(self, conversation: Conversation, index: int, text: str) -> int:
        """Where message `index` begins in `text`, with its framing."""
        earlier = conversation.first(index)
        # Behind another user turn, the earlier ones are written as they are in a history, and not as its end.
        with suppress(VestigeError):
            longer = self.text(earlier.then({"role": "user", "content": f"{CONTENT}?"}), reply=False)
            before = longer.text[: longer.marks[-1].at]
            if before.endswith(user_start := self.frames.by_role["user"][0]):
                return len(commonprefix([before.removesuffix(user_start), text]))
        return len(commonprefix([self.text(earlier, reply=False).text, text])) if index else 0

    def extent(self, conversation: Conversation, index: int, text: str) -> range | None:
        """The characters of a message and its framing. None if other text shares that framing."""
        if any(index in own and len(own) > 1 for _, own in turns_for(conversation.messages, self.takes)):
            return None
        if index or conversation.messages[0].get("role") != "system":
            return range(self._boundary(conversation, index, text), self._boundary(conversation, index + 1, text))
        without = self.text(Conversation(conversation.messages[1:], conversation.tools), reply=True).text
        start = len(self.opening("system"))
        stop = start + len(text) - len(without)
        return range(start, stop) if text[:start] + text[stop:] == without else None
