"""Sizes an episode's opening, span and tail to the server's cache blocks."""

import math
from dataclasses import replace
from typing import Literal

from vestige.core.rendered import Passage
from vestige.servers.chat_prompts import ChatPrompts
from vestige.servers.player import Server
from vestige.servers.prompts import CHANCE_OVERLAP, Prompts, TokenPrompts, common_start, fresh_text, head_of

_MARGIN = 8
"""Tokens between a block's edge and what must lie on one side of it."""
_SMALL_BLOCK = 32


def fresh_prompts(server: Server, passage: Passage, opening: int) -> Prompts:
    """The opening ends just past a block's edge. With large blocks, the span ends just before a later one."""
    fit, renderer = server.fit, server.adapter.renderer
    head = _head(server, passage)
    least = max(opening, fit.opening, CHANCE_OVERLAP + 2 * _MARGIN)
    edge = fit.block * math.ceil((fit.slack + head + least - _MARGIN) / fit.block)
    length = edge + _MARGIN - head - fit.slack
    tail = max(fit.tail, _MARGIN + min(fit.block, _SMALL_BLOCK))

    kind = TokenPrompts if server.adapter.takes_tokens else ChatPrompts
    texts = [fresh_text(renderer, count) for count in (length, length, 0, tail)]
    prompts = kind(renderer, passage, head, texts[0], texts[1], texts[2], texts[3])
    if fit.edit == "system turn":
        prompts = replace(prompts, role="system")
    if fit.block <= _SMALL_BLOCK:
        return prompts
    return replace(prompts, padding=fresh_text(renderer, -(fit.slack + prompts.span.stop + _MARGIN) % fit.block))


def _head(server: Server, passage: Passage) -> int:
    renderer = server.adapter.renderer
    if server.adapter.takes_tokens:
        return head_of(renderer, passage)
    role: Literal["user", "system"] = "system" if server.fit.edit == "system turn" else "user"
    one, other = (ChatPrompts(renderer, passage, 0, renderer.plain(text), [], [], [], role) for text in "1a")
    return common_start(one.history.tokens, other.history.tokens)
