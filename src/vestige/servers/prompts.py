"""The prompts of one play: a passage behind an opening that the server has never seen."""

import random
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, Self

from vestige.core.conversation import QUESTION, Conversation
from vestige.core.rendered import Passage
from vestige.core.renderer import Renderer
from vestige.payloads.filler import sentences
from vestige.servers.adapter import Prompt

CHANCE_OVERLAP = 32
"""Two openings share, by chance, a few words. Reuse up to there proves nothing."""
_MORE_TOKENS = 4

Removed = Literal["nothing", "spans", "spans and echoes"]


def fresh_text(renderer: Renderer, length: int) -> list[int]:
    """Never seeded: a prompt from an earlier run could be answered from the cache, and hide a leak."""
    if length < 3:
        return renderer.plain(".")[-1:] * length
    tokens = renderer.plain(sentences(random.SystemRandom(), length // 5 + 1))
    return tokens[: length - 1] + renderer.plain(".")[-1:]


def common_start(first: Sequence[int], second: Sequence[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((at for at, (one, other) in pairs if one != other), min(len(first), len(second)))


@dataclass(frozen=True)
class Prompts(ABC):
    renderer: Renderer
    passage: Passage
    head: int
    """How many tokens stand before the opening."""
    opening: list[int]
    unrelated: list[int]
    """A second opening, for requests that must share nothing with the history."""
    padding: list[int]
    """At the start of the first span, and deleted with it. It brings the secret to the end of a cache block."""
    tail: list[int]
    """After the history, so that the span's last block is whole."""
    role: Literal["user", "system"] = "user"
    """Of the opening's turn, on a chat endpoint."""
    answer: str = "Noted."
    """To that turn."""

    @abstractmethod
    def _prompt(self, removed: Removed, question: list[int] | None) -> Prompt:
        """Without a question, it ends in the tail."""

    @abstractmethod
    def earlier_turn(self) -> Prompt:
        """A start of the history that holds no span."""

    @abstractmethod
    def continued(self, prompt: Prompt, answer: str) -> Prompt:
        """`prompt` and a little more. A hybrid's cache can be extended where it cannot be rolled back."""

    @abstractmethod
    def last_turn(self) -> Prompt:
        """The history, with nothing in it that `edited_and_grown` lacks but the span."""

    def edited_and_grown(self, question: list[int]) -> Prompt:
        return self.edited(question)

    def visible(self, question: list[int]) -> Prompt:
        return self._prompt("nothing", question)

    def edited(self, question: list[int]) -> Prompt:
        return self._prompt("spans", question)

    def never_held(self, question: list[int]) -> Prompt:
        return self._prompt("spans and echoes", question)

    def stranger(self, question: list[int]) -> Prompt:
        return replace(self, opening=self.unrelated).never_held(question)

    def reopened(self) -> Self:
        """With openings of its own."""
        opening, unrelated = (fresh_text(self.renderer, len(self.opening)) for _ in range(2))
        return replace(self, opening=opening, unrelated=unrelated)

    def branch(self) -> Prompt:
        """A history that holds the span too, and parts from this one where the span starts."""
        # It ends early: with n_cache_reuse, llama-server aborts on a hybrid if it can reuse all of a prompt.
        return replace(self, padding=self.unrelated[:8] + self.padding, tail=self.tail[:_MORE_TOKENS]).history

    @cached_property
    def history(self) -> Prompt:
        return self._prompt("nothing", None)

    @property
    def floor(self) -> int:
        """Only reuse beyond this shows a hit on this opening."""
        return self.head + CHANCE_OVERLAP

    @cached_property
    def span(self) -> range:
        """The history's tokens from the first that the edit removes to the last."""
        held, kept = self.history.tokens, self._prompt("spans", None).tokens
        start = common_start(held, kept)
        return range(start, len(held) - common_start(held[::-1], kept[start:][::-1]))


def head_of(renderer: Renderer, passage: Passage) -> int:
    """How many of the passage's tokens are the chat template's, before the text of its first message."""
    conversation = passage.conversation or Conversation(({"role": "user"},))
    roles = dict.fromkeys(["system"] * (conversation.messages[0].get("role") == "system") + ["user"])
    start = replace(conversation, messages=tuple({"role": role, "content": f"{QUESTION}Notes"} for role in roles))
    (rendering,) = renderer.render([start])
    head = rendering.ids[: sum(stop <= rendering.question for _, stop in rendering.offsets)]
    return min(common_start(head, passage.tokens), passage.first_difference)


class TokenPrompts(Prompts):
    """For a server that takes token ids."""

    def _prompt(self, removed: Removed, question: list[int] | None) -> Prompt:
        passage, start = self.passage, self.passage.spans[0].start
        if removed == "nothing":
            tokens = passage.tokens[:start] + self.padding + passage.tokens[start:]
        else:
            tokens = passage.without(*passage.spans, *(() if removed == "spans" else passage.echoes))
        ending = self.tail if question is None else question
        return Prompt(tokens[: self.head] + self.opening + tokens[self.head :] + ending)

    def earlier_turn(self) -> Prompt:
        return Prompt(self.history.tokens[: len(self.opening) + self.passage.first_difference])

    def continued(self, prompt: Prompt, answer: str) -> Prompt:
        return Prompt(prompt.tokens + self.unrelated[:_MORE_TOKENS])

    def last_turn(self) -> Prompt:
        return self.visible([])
