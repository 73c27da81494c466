"""A log as a chat history, and a history as a log."""

from collections.abc import Iterable, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property
from itertools import takewhile
from uuid import UUID, uuid4

from vestige.context.compose import Composer
from vestige.context.messages import Tools, reply_message, texts_of, tools_message, with_texts
from vestige.context.sampling import Sampling
from vestige.context.segments import Author, FinishReason, Log, Segment, as_source, as_tokens, from_source, ids_of
from vestige.context.turns import TurnSplitter
from vestige.core.conversation import Conversation, Message
from vestige.errors import VestigeError


@dataclass(frozen=True, eq=False)
class Turn:
    """A message, and what the context knows about it."""

    message: Message
    key: UUID = field(default_factory=uuid4)
    author: Author = "caller"
    private: bool = False
    sampling: Sampling | None = None
    finish_reason: FinishReason | None = None
    pending: bool = False
    is_fresh: bool = False
    """Whether it is a reply that still stands as it was generated, and has not been through the template."""
    known: dict[str, list[int]] = field(default_factory=dict)
    """The tokens that the template last gave it, by the digest of that text."""


def tools_of(log: Sequence[Segment]) -> Tools:
    source = log[0].source if log and not log[0].key else None
    return [] if source is None else list(from_source(source)["tools"])


def is_chat(log: Log) -> bool:
    return all(segment.role or not segment.key for segment in log)


def came_from_messages(log: Log) -> bool:
    return bool(log) and not log[0].key and log[0].source is not None and is_chat(log)


def follows_template(log: Log) -> bool:
    """Whether an edit renders the history again. Not after an edit of its tokens, which that would undo."""
    return came_from_messages(log) and log[0].source is not None and from_source(log[0].source)["rendered"]


class History:
    def __init__(self, composer: Composer) -> None:
        self._composer = composer

    @cached_property
    def _splitter(self) -> TurnSplitter:
        _ = self._composer.template  # Refuses a tokenizer that has none.
        return TurnSplitter(self._composer.renderer)

    def text_of(self, own: Sequence[Segment]) -> str:
        """The text of one handle's segments, without a turn's framing."""
        text = self._composer.decode(ids_of(segment for segment in own if segment.author != "template"))
        body = self._composer.body(text, None if own[0].author == "template" else own[0].role)
        return text[body.start : body.stop]

    def message_of(self, own: Sequence[Segment]) -> Message:
        if own[0].source is not None:
            source = from_source(own[0].source)
            message: Message = source["message"]
            if source.get("continued"):
                message["content"] += self._composer.decode(ids_of(one for one in own[1:] if one.author != "template"))
            return message
        text = self.text_of(own)
        if own[0].role != "assistant":
            return {"role": own[0].role, "content": text}
        prompt = self._composer.decode(ids_of(own[:1])) if own[0].author == "template" else ""
        return reply_message("<think>" * prompt.rstrip().endswith("<think>") + text)

    def continued(self, turn: Segment, length: int) -> Segment:
        """The first `length` tokens of an assistant's turn, whose content is to go on in the segments after it."""
        head = replace(turn, tokens=turn.tokens[:length].copy(), source=None)
        source = {} if turn.source is None else from_source(turn.source)
        # Without a digest its tokens were edited, and only they tell what it holds.
        if "digest" not in source:
            return head
        content = source["message"].get("content") or ""
        content = content if isinstance(content, str) else "\n".join(block["text"] for block in content)
        if not self._composer.decode(ids_of([head])).endswith(content):
            content = content.rstrip()  # The template has trimmed it.
        message = source["message"] | {"content": content}
        return replace(head, source=as_source({"message": message, "continued": True}))

    def turns(self, log: Log) -> list[Turn]:
        """Text that is no chat turn is left out."""
        turns = []
        for key, place in log.places.items():
            own = log[place]
            if not own[0].role:
                continue
            source = {} if own[0].source is None else from_source(own[0].source)
            known = {source["digest"]: ids_of(own)} if source.get("digest") else {}
            turn = Turn(source["message"] if known else self.message_of(own), key, private=own[0].private, known=known)
            if written := [segment for segment in own if segment.author == "model"]:
                # One that is partly the caller's text cannot be generated again as a whole.
                is_whole = len(written) == sum(segment.author != "template" for segment in own) == 1
                sampling, reason = written[0].sampling if is_whole else None, written[-1].finish_reason
                is_fresh = own[0].source is None
                turn = replace(turn, author="model", sampling=sampling, finish_reason=reason, is_fresh=is_fresh)
            turns.append(turn)
        return turns

    def held(self, log: Log) -> dict[UUID | None, Message]:
        """The messages by handle, after one that stands for the tools."""
        return {None: tools_message(tools_of(log))} | {turn.key: turn.message for turn in self.turns(log)}

    def dropped_tools(self, messages: Iterable[Message], tools: Tools) -> str | None:
        """What the template leaves out. Some show tools only beside a system turn, or only those of one form."""
        opening = takewhile(lambda message: message["role"] in ("system", "developer"), messages)
        probe, template = [*opening, {"role": "user", "content": "?"}], self._composer.template
        # Under names that no other text has.
        marked, names = deepcopy(tools), {}
        for index, tool in enumerate(marked):
            if isinstance(function := tool.get("function", tool), dict) and "name" in function:
                names[f"vestige{index}tool"], function["name"] = function["name"], f"vestige{index}tool"
        try:
            shown, plain = (template.text(Conversation.of(probe, one), reply=True).text for one in (marked, None))
        except VestigeError:
            return None  # Rendering the history itself says why.
        lost = [name for mark, name in names.items() if mark not in shown]
        return "`tools`" if shown == plain else f"the tool {lost[0]!r}" if lost else None

    def render(self, turns: Sequence[Turn], tools: Tools) -> list[Segment]:
        return self._render(turns, tools, reply=False)[0]

    def render_for_reply(self, turns: Sequence[Turn], tools: Tools) -> tuple[list[Segment], list[int]]:
        """The history, and the generation prompt that follows it."""
        return self._render(turns, tools, reply=True)

    def _render(self, turns: Sequence[Turn], tools: Tools, *, reply: bool) -> tuple[list[Segment], list[int]]:
        composer = self._composer
        if composer.template.today.date() != (now := datetime.now()).date():
            composer.template.today = now  # Some templates print the date.
        messages = [turn.message for turn in turns]
        known = {digest: ids for turn in turns for digest, ids in turn.known.items()}
        split = self._splitter.split(messages, tools, known, reply=reply)

        source = as_source({"tools": tools, "rendered": True})
        segments = [Segment(as_tokens(composer.checked(split.opening)), None, "template", source=source)]
        for index, (turn, ids, digest) in enumerate(zip(turns, split.turns, split.digests, strict=True)):
            role, tokens = turn.message["role"], as_tokens(() if turn.pending else composer.checked(ids))
            segment = Segment(tokens, turn.key, turn.author, (), turn.private, role, turn.sampling)
            if turn.pending:
                start = self._splitter.split(messages[:index], tools, known, reply=True).reply_start
                segments += composer.framed(replace(segment, pending=True), start)
            else:
                source = as_source({"message": turn.message, "digest": digest})
                segments.append(replace(segment, finish_reason=turn.finish_reason, source=source))
        return segments, composer.checked(split.reply_start)

    def after_token_edit(self, old: Log, new: list[Segment]) -> list[Segment]:
        """`new`, with stored messages and tools that hold nothing which was cut from their tokens."""
        if all(segment.source is None for segment in old):
            return new
        edited, tools = Log(new), tools_of(old)
        mended: dict[UUID, Message | None] = {}
        if ids_of(one for one in old if not one.key) != ids_of(one for one in new if not one.key):
            tools = []
        for key, place in old.places.items():
            before, after = old[place], edited[edited.places.get(key, slice(0))]
            if before[0].source is None:
                continue
            if from_source(before[0].source).get("continued"):
                if not after or after[0].source is not before[0].source or ids_of(after[:1]) != ids_of(before[:1]):
                    mended[key] = None
                continue
            if ids_of(before) == ids_of(after):
                continue
            message, texts = self.message_of(before), [self._composer.decode(ids_of(one)) for one in (before, after)]
            mended[key] = _with_edit(message, *texts)
            # Most templates write the tools into a system or user turn.
            names = (tool.get("function", tool).get("name", "") for tool in tools)
            if not mended[key] and message["role"] not in ("assistant", "tool") and any(n in texts[0] for n in names):
                tools = []

        result = []
        for index, segment in enumerate(new):
            if segment.pending and segment.source is not None:
                result += self._composer.framed(segment, self._composer.reply_start())
                continue
            source = segment.source
            if not segment.key:
                source = None if index else as_source({"tools": tools, "rendered": False})
            elif segment.key in mended:
                source = as_source({"message": mended[segment.key]}) if mended[segment.key] else None
            result.append(segment if source is segment.source else replace(segment, source=source))
        return result


def _with_edit(message: Message, before: str, after: str) -> Message | None:
    """The message whose turn reads `after`, where it read `before`. None unless the edit lies within one text."""
    texts = [one.text for one in texts_of(message)]
    for index, text in enumerate(map(str.strip, texts)):
        start = before.find(text) if text else -1
        while start >= 0:
            head, tail = before[:start], before[start + len(text) :]
            if after.startswith(head) and after[len(head) :].endswith(tail):
                texts[index] = after[len(head) : len(after) - len(tail)]
                return with_texts(message, texts)
            start = before.find(text, start + 1)
    return None
