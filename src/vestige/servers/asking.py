"""Puts questions to a server. A request changes the cache, so each question has a play of its own."""

import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, count
from typing import Any

import numpy as np
from scipy.special import log_softmax

from vestige.core.arm import CONTROLS, VISIBLE
from vestige.core.backend import Reply, Tokens
from vestige.core.rendered import REPEAT, SCRAMBLED, Passage, Question
from vestige.core.renderer import Renderer
from vestige.errors import VestigeError
from vestige.payloads.label import ONE_OF_FEW
from vestige.probes.twin import CUT_BACK, SAME_SLOT
from vestige.servers import scenarios
from vestige.servers.adapter import Prompt, Request, Response
from vestige.servers.client import RefusedError, retried
from vestige.servers.cold import against_cold
from vestige.servers.drafts import drafted
from vestige.servers.player import Player, Server
from vestige.servers.prompts import Prompts, common_start
from vestige.servers.scenarios import Played, Probe, Scenario
from vestige.servers.sizing import fresh_prompts
from vestige.servers.top_scores import candidate_scores
from vestige.store.records import Difference

NO_SAVED_SLOTS = ("neighbour", "draft")
"""Beside another request, a repeat's bits differ too; and a draft table is no part of a slot."""


def _end_token(renderer: Renderer, options: Sequence[Tokens]) -> int:
    """What ends an answer: a full stop, unless that makes it the start of another, as with 3 and 3.5."""
    whole = set(map(tuple, options))
    taken = {token for option in options for at, token in enumerate(option) if tuple(option[:at]) in whole}
    marks = (renderer.plain(mark)[-1] for mark in ".\n,;")
    return next(token for token in chain(marks, count()) if token not in taken)


def _forks(renderer: Renderer, options: Sequence[Tokens]) -> Iterator[tuple[list[int], dict[int, list[int]]]]:
    """Each start after which options part ways, with the options that go on with each token."""
    end = _end_token(renderer, options)
    onward: dict[tuple[int, ...], dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for index, option in enumerate(options):
        for at, token in enumerate([*option, end]):
            onward[tuple(option[:at])][token].append(index)
    return ((list(start), ways) for start, ways in onward.items() if len(ways) > 1)


def _shares(reply: Response, tokens: tuple[int, ...]) -> list[float]:
    return [float(share) for share in log_softmax([reply.scores[token] for token in tokens])]


def canary(server: Server) -> list[float]:
    """How a few tokens share the probability after a fixed prompt that holds no secret."""
    renderer = server.adapter.renderer
    scored = tuple(dict.fromkeys(renderer.plain(text)[-1] for text in (" the", " a", " room", " two", *"3.,x")))
    with renderer.template.undated():
        prompt = Prompt(renderer.prompt("Notes: the meeting is in").ids)
    # Not as a play's first request: the server may have it cached, and it must not be timed as fresh.
    return _shares(Player(server, started=bool(server.adapter.clock)).send(Request(prompt, 1, scored)), scored)


@dataclass(frozen=True)
class _Twin:
    """What one of the twins gave in each of an arm's plays."""

    played: list[Played]
    scores: list[dict[object, float]]
    slots: list[str]

    def gap(self, other: "_Twin") -> float:
        pairs = zip(self.scores, other.scores, strict=True)
        return max((abs(own[key] - theirs[key]) for own, theirs in pairs for key in own.keys() & theirs), default=0.0)


@dataclass(frozen=True)
class Asker:
    """Sends an arm's requests on a passage, and then a question."""

    server: Server
    arm: str
    passage: Passage
    opening: int
    max_new_tokens: int
    prompt: tuple[int, ...] = ()

    @property
    def _renderer(self) -> Renderer:
        return self.server.adapter.renderer

    @property
    def _plays(self) -> dict[str, Scenario]:
        return scenarios.plays(self.arm, self.server)

    def _prompts(self) -> Prompts:
        return fresh_prompts(self.server, self.passage, self.opening)

    def _ask(self, probe: Probe, play: str = "") -> Played:
        # A retry starts again under a new opening, or the cache could answer for the failed attempt.
        return retried(lambda: self._plays[play](Player(self.server), self._prompts(), probe))

    def _usage(self, played: list[Played]) -> dict[str, Any]:
        first = played[0][0]
        taken = None if self.arm in CONTROLS else all(taken for _, taken in played)
        return {"prompt_tokens": first.prompt_tokens, "reused": first.reused, "exercised": taken}

    def generate(self, limit: int) -> Reply:
        probe, item = Probe(list(self.prompt), limit), self.passage.item
        played = self._ask(probe)
        text = played[0].text
        # A label counts only where it stands alone, so a second answer could spoil a hit.
        if probe.question == self.passage.question and item and item.kind != ONE_OF_FEW.name:
            text += "".join(f"\n[{play}] {self._ask(probe, play)[0].text}" for play in self._plays if play)
        return Reply(text, usage=self._usage([played]))

    def _from_steps(self, reply: Response, candidates: Sequence[Tokens]) -> list[float]:
        if reply.text and not reply.steps:
            raise VestigeError("the server gave no log-probabilities. --probes direct,indirect needs no scores")
        return candidate_scores(reply.steps, [self._renderer.tokenizer.decode(one) for one in candidates])

    def score(self, lead: Tokens, candidates: Sequence[Tokens]) -> Reply:
        """Each candidate's log-probability, were the answer bound to be one of them. One request a fork."""
        if not self.server.adapter.takes_tokens:
            answer = self._ask(Probe(list(self.prompt), self.max_new_tokens, lists_steps=True))
            return Reply(scores=self._from_steps(answer[0], candidates), usage=self._usage([answer]))
        totals, played = np.zeros(len(candidates)), []
        for start, ways in _forks(self._renderer, candidates):
            played.append(self._ask(Probe([*self.prompt, *lead, *start], scored=tuple(ways))))
            for options, share in zip(ways.values(), _shares(played[-1][0], tuple(ways)), strict=True):
                totals[options] += share
        if self.arm == "draft" and len(set(counts := self._drafted(candidates))) > 1:
            totals = log_softmax(np.array(counts, dtype=float))
        return Reply(scores=totals.tolist(), usage=self._usage(played))

    def _drafted(self, candidates: Sequence[Tokens]) -> list[int]:
        item = self.passage.item
        if not item or list(self.prompt) != self.passage.question:
            return []
        secret = list(candidates[item.planted])
        return retried(lambda: drafted(Player(self.server), secret, candidates, at_once=False))

    def _twin(self, prompts: Prompts, question: Question) -> _Twin:
        adapter, twin = self.server.adapter, _Twin([], [], [])
        if adapter.takes_tokens:
            start, ways = next(_forks(self._renderer, question.candidates))
            probe = Probe(question.tokens + question.lead + start, scored=tuple(ways))
        else:
            probe = Probe(question.tokens, self.max_new_tokens, lists_steps=True)
        for play in self._plays.values():
            player, own = Player(self.server), prompts if self.server.keeps_twins_apart else prompts.reopened()
            twin.played.append(play(player, own, probe))
            reply = twin.played[-1][0]
            scores = _shares(reply, probe.scored) if probe.scored else self._from_steps(reply, question.candidates)
            first_step = reply.steps[0].top if reply.steps else {}
            twin.scores.append(dict(chain(enumerate(scores), first_step.items())))
            if (slots := self.server.slots) and self.arm not in NO_SAVED_SLOTS:
                twin.slots.append(slots.digest())
                # A saved slot holds neither the checkpoints nor the prompt cache, so those are tried from outside.
                answers = scenarios.cut_back(player, own, probe)
                twin.scores.extend(dict(enumerate(_shares(one, probe.scored))) for one in answers)
        return twin

    def compare_twins(self, scrambled: Passage, question: Question) -> Reply | None:
        """None where the three took different paths through the cache: one may have answered for another."""
        prompts, planted, span = self._prompts(), self.passage.tokens, self.passage.spans[0]
        # Tokens that open both the span and what follows it are never deleted, so twins must share them.
        overlap = common_start(planted[span.start : span.stop], planted[span.stop :] + question.tokens) % len(span)
        tokens = planted[: span.start + overlap] + scrambled.tokens[span.start + overlap :]
        scripts = {SCRAMBLED: replace(prompts, passage=replace(scrambled, tokens=tokens))}

        own = self._twin(prompts, question)
        names = random.SystemRandom().sample((SCRAMBLED, REPEAT), 2)
        others = {name: self._twin(scripts.get(name, prompts), question) for name in names}
        firsts = [twin.played[0] for twin in (own, *others.values())]
        paths = {reply.reused if self.server.keeps_twins_apart else taken for reply, taken in firsts}
        if self.arm != VISIBLE and len(paths) > 1:
            return None
        gaps = {name: own.gap(twin) for name, twin in others.items()}
        usage = self._usage(firsts)
        if own.slots:
            usage["data"] = {
                SAME_SLOT: {name: twin.slots == own.slots for name, twin in others.items()},
                CUT_BACK: True,
            }
        return Reply(twins={name: Difference(identical=not gap, logits=gap) for name, gap in gaps.items()}, usage=usage)

    def compare_with_cold(self) -> Reply | None:
        player, prompts = Player(self.server, lists_steps=True), self._prompts()
        try:
            played = self._plays[""](player, prompts, Probe(self.passage.question, 2))
            gaps = against_cold(player, prompts.floor)
        except RefusedError:  # It may score given tokens, and still not list the likeliest.
            return None
        return Reply(usage=self._usage([played]) | {"data": gaps}) if gaps else None

    def still_cached(self) -> Reply:
        """llama-server looks in its cache in RAM only if no slot has a like prompt, so that is tried too."""
        reply = self._sent_again(after_another=False)
        if self.server.adapter.kind == "llama" and not reply.usage["exercised"]:
            return self._sent_again(after_another=True)
        return reply

    def _sent_again(self, *, after_another: bool) -> Reply:
        """To any slot: a pinned request would miss llama-server's cache in RAM."""
        prompts, player = self._prompts(), Player(self.server.pinned(self.arm == "restore"))
        if self.arm == VISIBLE:
            player.store(prompts)
        elif self.arm == "flush":
            # With no probe in between: llama-server would hand it the entry, and it would overwrite that.
            scenarios.store_and_flush(player, prompts)
        else:
            self._plays[""](player, prompts, Probe(self.passage.question, 2))
        if self.arm == "shift":
            prompts = scenarios.filled(self.server, prompts)
        if after_another:
            Player(player.server).read(prompts.reopened().earlier_turn())
        player.server = self.server.pinned(False)
        reply = player.send(Request(player.follow_up or prompts.history, 2))
        return Reply(usage=self._usage([(reply, False)]) | {"exercised": reply.reach > prompts.span.start})
