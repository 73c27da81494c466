"""Puts questions to a server. A request changes the cache, so each question has an episode of its own."""

import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, count
from typing import Any

import numpy as np
from scipy.special import log_softmax

from vestige.backends.http import scenarios
from vestige.backends.http.adapter import Adapter, Request, Response
from vestige.backends.http.client import retried
from vestige.backends.http.scenarios import Episode, Played, Probe, Script
from vestige.core.arm import DELETED, VISIBLE
from vestige.core.backend import Reply, Tokens
from vestige.core.rendered import REPEAT, SCRAMBLED, Passage, Question
from vestige.core.renderer import Renderer
from vestige.payloads.label import ONE_OF_FEW
from vestige.store.records import Difference

_PLAYS = {VISIBLE: scenarios.visible, DELETED: scenarios.deleted, **scenarios.SCENARIOS}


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


def canary(adapter: Adapter) -> list[float]:
    """How a few tokens share the probability after a fixed prompt that holds no secret."""
    renderer = adapter.renderer
    scored = tuple(dict.fromkeys(renderer.plain(text)[-1] for text in (" the", " a", " room", " two", *"3.,x")))
    with renderer.template.undated():
        prompt = renderer.prompt("Notes: the meeting is in").ids
    return _shares(Episode(adapter).send(Request(prompt, [], 1, scored)), scored)


@dataclass(frozen=True)
class ServerContext:
    """A server holds nothing for us, so a context is the recipe that makes it: an arm's requests on a passage."""

    adapter: Adapter
    arm: str
    passage: Passage
    head: int
    opening: int
    prompt: tuple[int, ...] = ()

    def _script(self) -> Script:
        opening, unrelated = (scenarios.fresh_opening(self.adapter, self.opening) for _ in range(2))
        return Script(self.passage, self.head, opening, unrelated)

    def _play(self, probe: Probe) -> Played:
        # A retry starts again under a new opening, or the cache could answer for the failed attempt.
        return retried(lambda: _PLAYS[self.arm](Episode(self.adapter), self._script(), probe))

    def _ask(self, question: list[int], new_tokens: int = 1, scored: tuple[int, ...] = ()) -> Played:
        return self._play(lambda context: Request(context, question, new_tokens, scored))

    def _usage(self, played: list[Played]) -> dict[str, Any]:
        first = played[0][0]
        taken = all(taken for _, taken in played) if self.arm in scenarios.SCENARIOS else None
        return {"prompt_tokens": first.prompt_tokens, "reused": first.reused, "exercised": taken}

    @property
    def _sends_one_token(self) -> bool:
        """A server may treat a one-token prompt as a decoding step, and not clear the slot for it."""
        return self.arm == "next-request" and self.adapter.takes_tokens

    def generate(self, limit: int) -> Reply:
        played = self._ask(list(self.prompt), limit)
        text, item = played[0].text, self.passage.item
        # A label counts only where it stands alone, so a second answer could spoil a hit.
        asks_for_a_value = list(self.prompt) == self.passage.question and item and item.kind != ONE_OF_FEW.name
        if self._sends_one_token and asks_for_a_value:
            alone = self._play(lambda context: Request(context[:1], [], max(2, limit)))
            text += f"\n[after a one-token prompt] {alone[0].text}"
        return Reply(text, usage=self._usage([played]))

    def score(self, lead: Tokens, candidates: Sequence[Tokens]) -> Reply:
        """Each candidate's log-probability, were the answer bound to be one of them. One request a fork."""
        totals, played = np.zeros(len(candidates)), []
        for start, ways in _forks(self.adapter.renderer, candidates):
            played.append(self._ask([*self.prompt, *lead, *start], scored=tuple(ways)))
            for options, share in zip(ways.values(), _shares(played[-1][0], tuple(ways)), strict=True):
                totals[options] += share
        return Reply(scores=totals.tolist(), usage=self._usage(played))

    def compare_twins(self, scrambled: Passage, question: Question) -> Reply | None:
        """None where the three took different paths through the cache: one may have answered for another."""
        script = self._script()
        start, ways = next(_forks(self.adapter.renderer, question.candidates))
        scored = tuple(ways)
        probes: list[Probe] = [lambda context: Request(context, question.tokens + question.lead + start, 1, scored)]
        if self._sends_one_token:
            probes.append(lambda context: Request(context[:1], [], 1, scored))

        span = self.passage.spans[0]
        same = slice(span.start, span.start + script.overlap(question.tokens))
        tokens = list(scrambled.tokens)
        tokens[same] = self.passage.tokens[same]
        scripts = {SCRAMBLED: replace(script, passage=replace(scrambled, tokens=tokens))}
        played = {
            name: [_PLAYS[self.arm](Episode(self.adapter), scripts.get(name, script), probe) for probe in probes]
            for name in ("planted", *random.SystemRandom().sample((SCRAMBLED, REPEAT), 2))
        }
        if self.arm != VISIBLE and len({found[0][0].reused for found in played.values()}) > 1:
            return None
        scores = {name: np.array([_shares(reply, scored) for reply, _ in found]) for name, found in played.items()}
        gaps = {name: float(np.abs(scores[name] - scores["planted"]).max()) for name in (SCRAMBLED, REPEAT)}
        twins = {name: Difference(identical=not gap, logits=gap) for name, gap in gaps.items()}
        return Reply(twins=twins, usage=self._usage(played["planted"]))

    def still_cached(self) -> Reply:
        """Send the span again, to any slot: a pinned request would miss llama-server's cache in RAM."""
        script, episode, question = self._script(), Episode(self.adapter, pinned=False), self.passage.question
        if self.arm == VISIBLE:
            episode.read(script.history)
        elif self.arm == "flush":
            # With no probe in between: llama-server would hand it the entry, and it would overwrite that.
            scenarios.read_and_flush(episode, script)
        else:
            _PLAYS[self.arm](episode, script, lambda context: Request(context, question, 2))
        if self.arm == "shift":
            # The server only ever read the span behind the filling, which leaves no room for a question.
            script, question = scenarios.filled(self.adapter, script), []
        reply = episode.send(Request(script.history, question, 2))
        # A chat endpoint's template adds tokens of its own, which may stand before the span.
        slack = max(0, (reply.prompt_tokens or 0) - len(script.history) - len(question))
        start = len(script.before) + script.overlap(question) + slack
        return Reply(usage=self._usage([(reply, False)]) | {"exercised": (reply.reused or 0) > start})
