"""Measures a server's cache with prompts that hold no secret."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from vestige.core.conversation import QUESTION, SPAN_START, SPAN_STOP, Conversation
from vestige.core.rendered import Passage
from vestige.core.renderer import Renderer
from vestige.errors import VestigeError
from vestige.servers import scenarios
from vestige.servers.adapter import Adapter, Request, Response
from vestige.servers.client import RefusedError, retried
from vestige.servers.clock import Clock
from vestige.servers.drafts import drafted
from vestige.servers.llama import Llama
from vestige.servers.player import NEIGHBOUR_TOKENS, Player, Server, new_salt
from vestige.servers.prompts import Prompts, fresh_text
from vestige.servers.sizing import fresh_prompts
from vestige.store.records import ServerFit

_OPENINGS = (96, 600, 2200, 4400)
"""Tried in turn until one is reused. The blocks of vLLM's hybrids are up to 2,096 tokens long."""
_MOST_SENDINGS, _TRIALS = 5, 6
_ROOM = 160
"""Of the context, for all that follows a trial's opening."""
_TIMED_SHARE = 0.6
"""How much of a prompt must be seen to be reused, for a hit to be told by its time."""


def _blank(renderer: Renderer) -> Passage:
    span = " The porter counted the boxes, and the cleaner moved the chairs."
    text = f"Notes:{SPAN_START}{span}{SPAN_STOP} That is all.{QUESTION}\nWhich room is the meeting in?"
    conversation = Conversation(({"role": "user", "content": text},))
    (rendering,) = renderer.render([conversation])
    edges = rendering.regions[0].start, rendering.regions[0].stop, rendering.question
    start, stop, asked = (sum(end <= edge for _, end in rendering.offsets) for edge in edges)
    return Passage(rendering.ids[:asked], (range(start, stop),), rendering.ids[asked:], conversation=conversation)


@dataclass(frozen=True)
class _Hit:
    sendings: int
    """Before the one that hit."""
    reply: Response
    length: int
    """Of the first sending."""
    slack: int


class _Fitting:
    def __init__(self, adapter: Adapter, opening: int, *, pinned: bool) -> None:
        self.adapter, self.opening, self.blank, self.pinned = adapter, opening, _blank(adapter.renderer), pinned
        self.fit, self.is_reported = ServerFit(engine=adapter.engine), False

    @property
    def server(self) -> Server:
        return Server(self.adapter, self.fit).pinned(self.pinned)

    def learn(self, **found: Any) -> None:
        self.fit = self.fit.model_copy(update=found)

    def prompts(self, opening: int | None = None) -> Prompts:
        return fresh_prompts(self.server, self.blank, opening or self.opening)

    def _is_hit(self, reply: Response, first: Response, prompts: Prompts) -> bool:
        if self.adapter.clock:
            return reply.reach >= _TIMED_SHARE * len(prompts.history.tokens)
        return reply.reach > prompts.floor and (reply.reused or 0) > (first.reused or 0)

    def _trial(self, opening: int, between: int) -> _Hit | None:
        player, prompts = Player(self.server), self.prompts(opening)
        first, length = player.read_on(prompts), len(prompts.history.tokens)
        for sendings in range(1, _MOST_SENDINGS + 1):
            for _ in range(between):
                Player(self.server).read(self.prompts(1).history)
            reply = player.read_on(prompts)
            self.is_reported |= reply.reused is not None
            if self._is_hit(reply, first, prompts):
                return _Hit(sendings, reply, length, (first.prompt_tokens or length) - length)
        return None

    def trial(self, opening: int, between: int = 0) -> _Hit | None:
        """Send a fresh prompt until it is reused, with `between` other requests before each repeat."""
        return retried(partial(self._trial, opening, between))

    def first_hit(self) -> tuple[int, _Hit] | None:
        """The shortest opening that is reused. Some servers leave the count out until there is a hit."""
        most = (self.adapter.context or math.inf) - _ROOM
        for opening in dict.fromkeys(int(min(most, max(self.opening, length))) for length in _OPENINGS):
            try:
                self.adapter.clock = None
                if hit := self.trial(opening):
                    return opening, hit
                if not self.is_reported:
                    self.adapter.clock = Clock()
                    # One slow fresh prompt would make any other look like a hit.
                    if all(hits := [self.trial(opening) for _ in range(3)]) and hits[-1] and not self.is_reported:
                        return opening, hits[-1]
            except RefusedError:
                if opening <= max(self.opening, _OPENINGS[0]):
                    raise
                break  # A chat endpoint does not say how long its context is.
        self.adapter.clock = None
        return None

    def measure_cache(self) -> None:
        if not (found := self.first_hit()):
            return
        opening, first = found
        # Replicas that take turns look like one cache that needs more sendings, until other requests come between.
        again = [self.trial(opening + at, at % 3 * (first.sendings > 1)) for at in range(_TRIALS)]
        hits = [first, *filter(None, again)]
        usual = min(hit.sendings for hit in hits)
        unusual = 1 + _TRIALS - sum(hit.sendings == usual for hit in hits)
        self.learn(sendings=max(hit.sendings for hit in hits), is_erratic=unusual > (usual == 1))
        if self.adapter.clock:
            unread = sorted(hit.length - hit.reply.reach for hit in hits)[len(hits) // 2]
            self.learn(evidence="timed", opening=opening, tail=2 * max(0, unread) + 32)
            return
        # A prompt that ends just short of what was reused loses one block.
        shorter = opening - (first.length - first.reply.reach) - 16
        counts = [hit.reply.reused or 0 for hit in (*hits, self.trial(shorter)) if hit]
        self.learn(evidence="reported", block=math.gcd(*counts), slack=first.slack)

    def _misses_with(self, field: str, value: object) -> bool:
        player, prompts = Player(self.server), self.prompts()
        try:
            is_stored = player.store(prompts)[1]
            reply = player.send(Request(player.follow_up or prompts.history), None, **{field: value})
        except RefusedError:
            return False
        return is_stored and reply.reach <= prompts.floor

    def find_cold_field(self) -> None:
        """A chat endpoint may pass on vLLM's or llama-server's way to bypass the cache."""

        def works(field: str, value: object) -> bool:
            trial = partial(self._misses_with, field, value)
            return field not in self.adapter.fields and all(retried(trial) for _ in range(2))

        self.adapter.takes_salt = works("cache_salt", new_salt())
        self.adapter.skips_cache = not self.adapter.takes_salt and works("cache_prompt", False)

    def _edit_is_exercised(self, tail: int) -> bool:
        play, probe = scenarios.EDITS[self.fit.edit], scenarios.Probe(self.blank.question)
        # A server may shift its cache only where enough tokens follow the span.
        room = (self.adapter.context or math.inf) - len(self.prompts().history.tokens) - _ROOM // 4
        filler = fresh_text(self.adapter.renderer, int(min(tail, room)) if play is scenarios.edit_and_grow else 0)
        passage = replace(self.blank, tokens=self.blank.tokens + filler, filler=len(filler))
        return retried(lambda: play(Player(self.server), fresh_prompts(self.server, passage, self.opening), probe))[1]

    def choose_edit(self, tail: int) -> None:
        for way in scenarios.EDITS if self.fit.evidence != "none" else ():
            if way == "system turn" and not self._takes_system_turn():
                continue
            self.learn(edit=way)
            if any(self._edit_is_exercised(tail) for _ in range(1 + self.fit.is_erratic + bool(self.adapter.clock))):
                return

    def _takes_system_turn(self) -> bool:
        if self.adapter.takes_tokens:
            return False
        try:
            retried(lambda: Player(self.server).read(replace(self.prompts(), role="system").history))
        except VestigeError:
            return False
        return True

    def _overlap(self) -> tuple[bool, bool]:
        """Whether a request is answered beside another, and whether it then finds what an idle server cached."""
        player, prompts = Player(self.server.pinned(False)), self.prompts()
        player.store(prompts)
        streaming = prompts.reopened().visible(self.blank.question)
        reply, overlapped = player.beside(streaming, partial(player.read_on, prompts))
        return overlapped, reply.reach > prompts.floor

    def measure_overlap(self) -> None:
        """A balancer that picks the least busy replica looks like one cache, until that one is busy."""
        if len(self.prompts().history.tokens) + NEIGHBOUR_TOKENS + _ROOM // 4 >= (self.adapter.context or math.inf):
            return
        overlapped, met = zip(*(retried(self._overlap) for _ in range(3)), strict=True)
        # Only the first trial is sure to start on an idle server: a balancer may be slow to see that we hung up.
        is_one_cache = met[0] and any(met[1:]) and not self.fit.is_erratic
        self.learn(overlaps=any(overlapped), overlaps_on_one_cache=is_one_cache)

    def measure_drafts(self) -> None:
        known, new = (fresh_text(self.adapter.renderer, 12)[:-1] for _ in range(2))
        counts = retried(lambda: drafted(Player(self.server), known, [known, new], at_once=True))
        self.learn(drafts=counts[0] > counts[1])


def fit_server(adapter: Adapter, opening: int, wanted: Collection[str], tail: int, *, pinned: bool) -> ServerFit:
    """As much as the `wanted` scenarios need, with `tail` tokens after a span. It updates the adapter too."""
    fitting = _Fitting(adapter, opening, pinned=pinned)
    fitting.measure_cache()
    if not adapter.goes_cold and fitting.fit.evidence == "reported" and not fitting.fit.is_erratic:
        fitting.find_cold_field()
    fits = len(fitting.prompts().history.tokens) + _ROOM // 4 < (adapter.context or math.inf)
    if "edit" in wanted and fits:
        fitting.choose_edit(tail)
    if "neighbour" in wanted:
        fitting.measure_overlap()
    if "draft" in wanted and isinstance(adapter, Llama):
        fitting.measure_drafts()
    return fitting.fit
