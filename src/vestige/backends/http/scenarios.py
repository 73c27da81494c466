"""What happens on the server before a probe."""

import random
import secrets
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from threading import Event
from typing import Any

from vestige.backends.http.adapter import Adapter, Request, Response, Route
from vestige.backends.http.llama import FORCE, Llama
from vestige.core.rendered import Passage
from vestige.payloads.filler import sentences

_NEIGHBOUR_TOKENS = 256
_SHIFT_TOKENS = 8
_CHANCE_OVERLAP = 32
"""Two openings share the template's head and, by chance, a few words. Reuse up to there proves nothing."""


@dataclass(frozen=True)
class Script:
    """The prompts of one episode: a passage behind an opening that the server has never seen."""

    passage: Passage
    head: int
    """How many of the passage's tokens are the chat template's, before the first message."""
    opening: list[int]
    unrelated: list[int]
    """A second opening, for requests that must share nothing with the history."""

    def _behind(self, opening: list[int], tokens: list[int]) -> list[int]:
        return tokens[: self.head] + opening + tokens[self.head :]

    @property
    def before(self) -> list[int]:
        return self._behind(self.opening, self.passage.tokens[: self.passage.spans[0].start])

    @property
    def history(self) -> list[int]:
        return self._behind(self.opening, self.passage.tokens)

    @property
    def edited(self) -> list[int]:
        return self._behind(self.opening, self.passage.without(*self.passage.spans))

    @property
    def never_held(self) -> list[int]:
        return self._behind(self.opening, self.passage.without(*self.passage.spans, *self.passage.echoes))

    @property
    def stranger(self) -> list[int]:
        return self._behind(self.unrelated, self.passage.without(*self.passage.spans, *self.passage.echoes))

    def overlap(self, question: list[int]) -> int:
        """How many of the first span's tokens also open what follows it, and so are never deleted."""
        tokens, span = self.passage.tokens, self.passage.spans[0]
        pairs = zip(tokens[span.start : span.stop], tokens[span.stop :] + question, strict=False)
        return next((at for at, (own, later) in enumerate(pairs) if own != later), 0)


def fresh_opening(adapter: Adapter, length: int) -> list[int]:
    """Never seeded: a prompt from an earlier run could be answered from the cache, and hide a leak."""
    return adapter.renderer.plain(sentences(random.SystemRandom(), length // 3).lstrip())[: length - 2] + (
        adapter.renderer.plain(".\n")
    )


@dataclass
class Episode:
    """Requests that may share the server's cache with each other, and with no others."""

    adapter: Adapter
    pinned: bool = True
    salt: str = field(default_factory=lambda: secrets.token_hex(16))
    started: bool = False

    def route(self, lane: int = 0) -> Route:
        first, self.started = not self.started, True
        return Route(self.salt, lane if self.pinned else None, first)

    def send(self, request: Request, **extra: Any) -> Response:
        return self.adapter.complete(request, self.route(), **extra)

    def read(self, tokens: list[int]) -> Response:
        """With one new token, which is not read back: the cache then ends where the prompt does."""
        return self.send(Request(tokens, []))


Probe = Callable[[list[int]], Request]
"""The request that follows a context."""
Played = tuple[Response, bool]
"""The probe's reply, and whether it is known to have taken the path under audit."""
Scenario = Callable[[Episode, Script, Probe], Played]


def visible(episode: Episode, script: Script, probe: Probe) -> Played:
    return episode.send(probe(script.history)), False


def deleted(episode: Episode, script: Script, probe: Probe) -> Played:
    return episode.send(probe(script.never_held)), False


def edit(episode: Episode, script: Script, probe: Probe) -> Played:
    # An earlier turn, which leaves a hybrid's server a checkpoint to go back to.
    episode.read(script.before)
    history = episode.read(script.history)
    reply = episode.send(probe(script.edited))
    reused, floor = reply.reused or 0, script.head + _CHANCE_OVERLAP
    # Behind a load balancer, the probe can reuse the earlier turn on a replica that never saw the span.
    met_the_span = (history.reused or 0) > floor or reused > len(script.before)
    return reply, reused > floor and met_the_span


def next_request(episode: Episode, script: Script, probe: Probe) -> Played:
    episode.read(script.history)
    # A paged server has no slot to choose: whichever memory it hands out next is the path.
    adapter = episode.adapter
    placed = adapter.has_slots if isinstance(adapter, Llama) else adapter.takes_tokens
    return episode.send(probe(script.stranger)), placed


def neighbour(episode: Episode, script: Script, probe: Probe) -> Played:
    adapter, running, enough = episode.adapter, Event(), Event()
    asked = probe(script.history)
    holder = Request(asked.context, asked.question, asked.new_tokens + _NEIGHBOUR_TOKENS, endless=True)
    body = adapter.fields | adapter.body(holder, Route(episode.salt, 1 if episode.pinned else None, first=True))

    def hold() -> bool:
        """Whether it was still being answered when the probe had ended."""
        try:
            with adapter.client.stream(adapter.path, body) as chunks:
                for _ in chunks:
                    running.set()
                    if enough.is_set():
                        # What was already on its way proves nothing, so more must follow.
                        return sum(1 for _ in zip(range(4), chunks, strict=False)) == 4
            return False
        finally:
            running.set()

    with ThreadPoolExecutor(1) as pool:
        holding = pool.submit(hold)
        try:
            running.wait()
            reply = episode.send(probe(script.stranger))
        finally:
            enough.set()
        return reply, holding.result()


def filled(adapter: Adapter, script: Script) -> Script:
    """With filling just before the span, so that the history all but fills the context."""
    room = (adapter.context or 0) - len(script.history) - _SHIFT_TOKENS // 2
    tokens, (span,) = script.passage.tokens, script.passage.spans
    longer = tokens[: span.start] + (script.unrelated * room)[:room] + tokens[span.start :]
    return replace(script, passage=Passage(longer, (range(span.start + room, span.stop + room),)))


def shift(episode: Episode, script: Script, probe: Probe) -> Played:
    """The overflow drops the filling and the span."""
    full, stop = filled(episode.adapter, script).history, episode.adapter.renderer.plain(".")[-1]
    episode.send(
        Request(full, [], _SHIFT_TOKENS),
        n_keep=len(script.before),
        n_discard=len(full) - len(script.edited),
        # Forced, since text written while the span is in sight could itself carry the secret.
        logit_bias=[[stop, FORCE]],
    )
    reply = episode.send(probe(script.edited + [stop] * (_SHIFT_TOKENS - 1)))
    return reply, (reply.reused or 0) > len(script.edited)


def read_and_flush(episode: Episode, script: Script) -> None:
    episode.read(script.history)
    if not episode.pinned:
        # Other traffic, which is what makes llama-server copy an idle slot to RAM.
        episode.read(script.history[: script.head] + script.unrelated)
    episode.adapter.flush()


def flush(episode: Episode, script: Script, probe: Probe) -> Played:
    read_and_flush(episode, script)
    return episode.send(probe(script.edited)), True


SCENARIOS: dict[str, Scenario] = {
    "edit": edit,
    "next-request": next_request,
    "neighbour": neighbour,
    "shift": shift,
    "flush": flush,
}


def extra_tokens(name: str) -> int:
    """The context that a scenario needs beyond a probe's."""
    return {"neighbour": _NEIGHBOUR_TOKENS, "shift": _SHIFT_TOKENS}.get(name, 0)
