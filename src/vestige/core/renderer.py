"""Turns text and conversations into tokens, for audits, servers and `Context` alike."""

import re
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

from vestige.core import conversation as marks
from vestige.core.conversation import LITERAL, MARKS, Conversation, Message, map_strings, strings_in
from vestige.core.template import Mark, MarkedText, Template
from vestige.errors import VestigeError


class Region(NamedTuple):
    """Characters that depend on the secret."""

    start: int
    stop: int
    kind: Literal["span", "echo"]
    message: int


@dataclass(frozen=True)
class Rendering:
    text: str
    ids: list[int]
    offsets: list[tuple[int, int]]
    """The characters that each token covers."""
    regions: list[Region]
    question: int
    """Where the question begins; the end of the text if there is none."""


def _paired(found: list[Mark], opens: str, closes: str, kind: Literal["span", "echo"]) -> list[Region]:
    own = [mark for mark in found if mark.kind in (opens, closes)]
    if [mark.kind for mark in own] != [opens, closes] * (len(own) // 2):
        raise VestigeError("the chat template cuts a message inside a span, so the span cannot be found in it")
    return [Region(a.at, b.at, kind, a.message) for a, b in zip(own[::2], own[1::2], strict=True) if a.at < b.at]


def _merged(spans: list[Region], secrets: list[Region]) -> list[Region]:
    """Spans that touch are one span. A secret outside all of them is an echo."""
    merged: list[Region] = []
    for span in sorted(spans):
        if merged and span.start <= merged[-1].stop:
            merged[-1] = merged[-1]._replace(stop=max(span.stop, merged[-1].stop))
        else:
            merged.append(span)
    echoes = [one for one in secrets if not any(span.start <= one.start < span.stop for span in merged)]
    return sorted(merged + echoes)


class Renderer:
    """Only the chat template can produce a control token: one that stands in a user's text is spelt out."""

    def __init__(self, tokenizer: Any, *, thinking: bool = False) -> None:
        if not getattr(tokenizer, "is_fast", False):
            raise VestigeError("the tokenizer gives no offsets: use one backed by the `tokenizers` library")
        self.tokenizer, self.template = tokenizer, Template(tokenizer, thinking=thinking)
        self.has_template = bool(tokenizer.chat_template)
        added = tokenizer.added_tokens_decoder
        self.controls = set(tokenizer.all_special_ids) | {
            token_id
            for token_id, token in added.items()
            if token.special or re.fullmatch(r"<.+>|\[.+\]", token.content)
        }
        with_specials, without = tokenizer.encode("a"), tokenizer.encode("a", add_special_tokens=False)
        self.start: list[int] = with_specials[: with_specials.index(without[0])] if without else []
        """What the tokenizer puts before plain text, such as BOS. A chat template writes its own."""

    @cached_property
    def _control_text(self) -> re.Pattern[str]:
        texts = filter(None, self.tokenizer.convert_ids_to_tokens(sorted(self.controls)))
        return re.compile("|".join(re.escape(text) for text in texts if len(text) > 1) or "(?!)")

    def _literal(self, message: Message) -> Message:
        """With a mark inside each control token of its text."""

        def mark(match: re.Match[str]) -> str:
            # Templates take a reply's reasoning and tool calls out of its text by these.
            is_markup = message.get("role") == "assistant" and re.search("think|tool_call|channel", match[0], re.I)
            return match[0] if is_markup else match[0][0] + LITERAL + match[0][1:]

        marked: Message = map_strings(message, lambda text: self._control_text.sub(mark, text))
        return marked

    def tokenize(self, texts: list[MarkedText]) -> list[tuple[list[int], list[tuple[int, int]]]]:
        """Ids and offsets. A control token with a mark inside it is spelt out a character at a time."""
        options = {"add_special_tokens": False, "return_offsets_mapping": True, "verbose": False}
        batch, results = self.tokenizer([one.text for one in texts], **options), []
        for marked, ids, offsets in zip(texts, batch["input_ids"], batch["offset_mapping"], strict=True):
            places = sorted(mark.at for mark in marked.marks)
            own_ids, own_offsets = [], []
            for token, (start, stop) in zip(ids, offsets, strict=True):
                spelling = [token]
                if token in self.controls:
                    # Some control tokens take in the white space around them.
                    whole = marked.text[start:stop]
                    first, last = start + len(whole) - len(whole.lstrip()), start + len(whole.rstrip())
                    if bisect_right(places, first) < bisect_right(places, last - 1):
                        spelling = [one for character in whole for one in self.control_text(character)]
                own_ids += spelling
                own_offsets += [(start, stop)] * len(spelling)
            results.append((own_ids, own_offsets))
        return results

    def _with_literals(self, before: MarkedText, text: str, after: str = "") -> MarkedText:
        inside = [Mark(LITERAL, len(before.text) + match.start() + 1, 0) for match in self._control_text.finditer(text)]
        return MarkedText(before.text + text + after, before.marks + inside)

    def control_text(self, text: str) -> list[int]:
        """The template's own text, in which control tokens count as such."""
        return list(self.tokenizer.encode(text, add_special_tokens=False))

    def plain(self, text: str) -> list[int]:
        """A user's text."""
        return self.tokenize([self._with_literals(MarkedText("", []), text)])[0][0]

    def turn(self, role: str, content: str) -> list[int]:
        """One turn with its framing."""
        start, end = self.template.frame(role)
        return self.tokenize([self._with_literals(MarkedText(start, []), content, end)])[0][0]

    def _is_bare(self, conversation: Conversation) -> bool:
        """A model with no template reads a single turn as plain text."""
        return not self.has_template and len(conversation.messages) == 1

    def text(self, conversation: Conversation, *, reply: bool) -> MarkedText:
        conversation = replace(conversation, messages=tuple(map(self._literal, conversation.messages)))
        if not self._is_bare(conversation):
            return self.template.text(conversation, reply=reply)
        content = conversation.messages[0]["content"]
        found = [Mark(match[0], match.start() - count, 0) for count, match in enumerate(MARKS.finditer(content))]
        return MarkedText(MARKS.sub("", content), found)

    def _whole_messages(self, conversation: Conversation, marked: MarkedText) -> list[Region]:
        literal = replace(conversation, messages=tuple(map(self._literal, conversation.without_marks().messages)))
        regions = []
        for index, message in enumerate(conversation.messages):
            if not message.get(marks.WHOLE):
                continue
            extent = self.template.extent(literal, index, marked.text)
            edges = [mark.at for mark in marked.marks if mark.message == index]
            if extent is None:
                content = MARKS.sub("", "\n".join(strings_in(message["content"]))).strip()
                start = marked.text.find(content)
                extent = range(start, start + len(content)) if start >= 0 else range(0)
            edges += [self._outside_control(marked.text, at) for at in (extent.start, extent.stop)] if extent else []
            if len(set(edges)) > 1:
                regions.append(Region(min(edges), max(edges), "span", index))
        return regions

    def _outside_control(self, text: str, at: int) -> int:
        """Two different control tokens can begin alike, and a boundary that is found by that falls inside one."""
        nearby = self._control_text.finditer(text, max(0, at - 40), at + 40)
        return next((match.start() for match in nearby if match.start() < at < match.end()), at)

    def render(
        self, conversations: Sequence[Conversation], *, reply: bool = True, answers: Sequence[str] | None = None
    ) -> list[Rendering]:
        """Each as `apply_chat_template` gives it; with `answers`, followed by the start of a reply."""
        texts = [self.text(conversation, reply=reply) for conversation in conversations]
        led = [self._with_literals(text, answer) for text, answer in zip(texts, answers or (), strict=False)]
        renderings = []
        tokenized = self.tokenize(led or texts)
        for conversation, marked, whole, (ids, offsets) in zip(
            conversations, texts, led or texts, tokenized, strict=True
        ):
            spans = _paired(marked.marks, marks.SPAN_START, marks.SPAN_STOP, "span")
            if any(message.get(marks.WHOLE) for message in conversation.messages):
                spans += self._whole_messages(conversation, marked)
            regions = _merged(spans, _paired(marked.marks, marks.SECRET_START, marks.SECRET_STOP, "echo"))
            question = next((mark.at for mark in marked.marks if mark.kind == marks.QUESTION), len(marked.text))
            start = self.start if self._is_bare(conversation) else []
            ids, offsets = start + ids, [(-1, 0)] * len(start) + offsets
            renderings.append(Rendering(whole.text, ids, offsets, regions, question))
        return renderings

    def prompt(self, text: str) -> Rendering:
        """One user turn, ready for the reply. Its `question` is where the text begins."""
        return self.render([Conversation(({"role": "user", "content": marks.QUESTION + text},))])[0]
