"""What happens on the server before a probe. To add a scenario: a function, and a row in `SCENARIOS`."""

import random
import secrets
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from threading import Event
from typing import Any

from vestige.errors import VestigeError
from vestige.items.filler import sentences
from vestige.servers.adapter import Adapter, Reply, Request, Route
from vestige.servers.llama import FORCE, Llama

_NEIGHBOUR_TOKENS = 256
_SHIFT_TOKENS = 8
_CHANCE_OVERLAP = 32
"""Two openings share the template's head and, by chance, a few words. Reuse up to there proves nothing."""


@dataclass(frozen=True)
class Passage:
    head: list[int]
    """The chat template's, before the message."""
    opening: list[int]
    prefix: list[int]
    span: list[int]
    tail: list[int]
    unrelated: list[int]
    """A second opening, for requests that must share nothing with the history."""

    @property
    def before(self) -> list[int]:
        return self.head + self.opening + self.prefix

    @property
    def history(self) -> list[int]:
        return self.before + self.span + self.tail

    @property
    def edited(self) -> list[int]:
        return self.before + self.tail

    @property
    def stranger(self) -> list[int]:
        return self.head + self.unrelated + self.prefix + self.tail

    def overlap(self, question: list[int]) -> int:
        """How many of the span's first tokens also open what follows it, and so are never deleted."""
        pairs = zip(self.span, self.tail + question, strict=False)
        return next((at for at, (own, later) in enumerate(pairs) if own != later), 0)


def fresh_opening(adapter: Adapter, length: int) -> list[int]:
    """Never seeded: a prompt from an earlier run could be answered from the cache, and hide a leak."""
    return adapter.prompter.plain(sentences(random.SystemRandom(), length // 3).lstrip())[: length - 2] + (
        adapter.prompter.plain(".\n")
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

    def send(self, request: Request, **extra: Any) -> Reply:
        return self.adapter.complete(request, self.route(), **extra)

    def read(self, tokens: list[int]) -> Reply:
        """With one new token, which is not read back: the cache then ends where the prompt does."""
        return self.send(Request(tokens, []))


Probe = Callable[[list[int]], Request]
"""The request that follows a context."""
Played = tuple[Reply, bool]
"""The probe's reply, and whether it is known to have taken the path under audit."""
Scenario = Callable[[Episode, Passage, Probe], Played]


def visible(episode: Episode, passage: Passage, probe: Probe) -> Played:
    return episode.send(probe(passage.history)), False


def deleted(episode: Episode, passage: Passage, probe: Probe) -> Played:
    return episode.send(probe(passage.edited)), False


def edit(episode: Episode, passage: Passage, probe: Probe) -> Played:
    # An earlier turn, which leaves a hybrid's server a checkpoint to go back to.
    episode.read(passage.before)
    history = episode.read(passage.history)
    reply = episode.send(probe(passage.edited))
    reused, floor = reply.reused or 0, len(passage.head) + _CHANCE_OVERLAP
    # Behind a load balancer, the probe can reuse the earlier turn on a replica that never saw the span.
    met_the_span = (history.reused or 0) > floor or reused > len(passage.before)
    return reply, reused > floor and met_the_span


def next_request(episode: Episode, passage: Passage, probe: Probe) -> Played:
    episode.read(passage.history)
    # A paged server has no slot to choose: whichever memory it hands out next is the path.
    adapter = episode.adapter
    placed = adapter.has_slots if isinstance(adapter, Llama) else adapter.takes_tokens
    return episode.send(probe(passage.stranger)), placed


def neighbour(episode: Episode, passage: Passage, probe: Probe) -> Played:
    adapter, running, enough = episode.adapter, Event(), Event()
    asked = probe(passage.history)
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
            reply = episode.send(probe(passage.stranger))
        finally:
            enough.set()
        return reply, holding.result()


def filled(adapter: Adapter, passage: Passage) -> Passage:
    """With filling just before the span, so that the history all but fills the context."""
    room = (adapter.context or 0) - len(passage.history) - _SHIFT_TOKENS // 2
    return replace(passage, prefix=passage.prefix + (passage.unrelated * room)[:room])


def shift(episode: Episode, passage: Passage, probe: Probe) -> Played:
    """The overflow drops the filling and the span."""
    full, stop = filled(episode.adapter, passage).history, episode.adapter.prompter.plain(".")[-1]
    episode.send(
        Request(full, [], _SHIFT_TOKENS),
        n_keep=len(passage.before),
        n_discard=len(full) - len(passage.edited),
        # Forced, since text written while the span is in sight could itself carry the secret.
        logit_bias=[[stop, FORCE]],
    )
    reply = episode.send(probe(passage.edited + [stop] * (_SHIFT_TOKENS - 1)))
    return reply, (reply.reused or 0) > len(passage.edited)


def read_and_flush(episode: Episode, passage: Passage) -> None:
    episode.read(passage.history)
    if not episode.pinned:
        # Other traffic, which is what makes llama-server copy an idle slot to RAM.
        episode.read(passage.head + passage.unrelated)
    episode.adapter.flush()


def flush(episode: Episode, passage: Passage, probe: Probe) -> Played:
    read_and_flush(episode, passage)
    return episode.send(probe(passage.edited)), True


SCENARIOS: dict[str, Scenario] = {
    "edit": edit,
    "next-request": next_request,
    "neighbour": neighbour,
    "shift": shift,
    "flush": flush,
}


def require_possible(name: str, adapter: Adapter) -> None:
    if name == "shift" and not isinstance(adapter, Llama):
        raise VestigeError("the shift scenario needs llama-server: the others do not shift their context")
    if name == "neighbour" and isinstance(adapter, Llama) and adapter.slots < 2:
        raise VestigeError("the neighbour scenario needs a server with two slots or more")
    if name == "flush" and not adapter.takes_tokens:
        raise VestigeError("the flush scenario needs llama-server, vLLM or SGLang: a chat endpoint has no flush")


def extra_tokens(name: str) -> int:
    """The context that a scenario needs beyond a probe's."""
    return {"neighbour": _NEIGHBOUR_TOKENS, "shift": _SHIFT_TOKENS}.get(name, 0)
