"""The rows of one item at one distance. A request changes the cache, so each question has its own episode."""

import random
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain, count

import numpy as np
from scipy.special import log_softmax

from vestige.items.prompts import Prompter
from vestige.items.trials import Trial
from vestige.runs.records import Difference, Row
from vestige.servers import scenarios
from vestige.servers.adapter import Adapter, Reply, Request
from vestige.servers.client import retried
from vestige.servers.scenarios import Episode, Passage, Played, Probe
from vestige.study.study import Study

_PLAYS = {"visible": scenarios.visible, "deleted": scenarios.deleted, **scenarios.SCENARIOS}


def _end_token(prompter: Prompter, options: list[list[int]]) -> int:
    """What ends an answer: a full stop, unless that makes it the start of another, as with 3 and 3.5."""
    whole = set(map(tuple, options))
    taken = {token for option in options for at, token in enumerate(option) if tuple(option[:at]) in whole}
    marks = (prompter.plain(mark)[-1] for mark in ".\n,;")
    return next(token for token in chain(marks, count()) if token not in taken)


def _forks(prompter: Prompter, options: list[list[int]]) -> Iterator[tuple[list[int], dict[int, list[int]]]]:
    """Each start after which options part ways, with the options that go on with each token."""
    end = _end_token(prompter, options)
    onward: dict[tuple[int, ...], dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for index, option in enumerate(options):
        for at, token in enumerate([*option, end]):
            onward[tuple(option[:at])][token].append(index)
    return ((list(start), ways) for start, ways in onward.items() if len(ways) > 1)


def _shares(reply: Reply, tokens: tuple[int, ...]) -> list[float]:
    return [float(share) for share in log_softmax([reply.scores[token] for token in tokens])]


def canary(adapter: Adapter) -> list[float]:
    """How a few tokens share the probability after a fixed prompt that holds no secret."""
    prompter = adapter.prompter
    scored = tuple(dict.fromkeys(prompter.plain(text)[-1] for text in (" the", " a", " room", " two", *"3.,x")))
    prompt = prompter.prompts(["Notes: the meeting is in"], [""])[0][0].ids
    return _shares(Episode(adapter).send(Request(prompt, [], 1, scored)), scored)


@dataclass(frozen=True)
class Prober:
    study: Study
    adapter: Adapter
    head: int
    """How many tokens of a prompt come before the message."""
    trial: Trial
    distance: int
    arm: str

    def _passage(self) -> Passage:
        opening, unrelated = (scenarios.fresh_opening(self.adapter, self.study.opening) for _ in range(2))
        head, prefix = self.trial.prefix[: self.head], self.trial.prefix[self.head :]
        return Passage(head, opening, prefix, self.trial.spans["planted"], self.trial.tail(self.distance), unrelated)

    def _play(self, probe: Probe) -> Played:
        # A retry starts again under a new opening, or the cache could answer for the failed attempt.
        return retried(lambda: _PLAYS[self.arm](Episode(self.adapter), self._passage(), probe))

    def _ask(self, question: list[int], new_tokens: int = 1, scored: tuple[int, ...] = ()) -> Played:
        return self._play(lambda context: Request(context, question, new_tokens, scored))

    def _row(self, probe: str, played: list[Played], **measured: object) -> Row:
        first = played[0][0]
        measured |= {"prompt_tokens": first.prompt_tokens, "reused": first.reused}
        if self.arm in scenarios.SCENARIOS or probe == "cached":
            measured["exercised"] = all(taken for _, taken in played)
        return Row.of(self.trial.item, self.distance, self.arm, probe, **measured)

    @property
    def _sends_one_token(self) -> bool:
        """A server may treat a one-token prompt as a decoding step, and not clear the slot for it."""
        return self.arm == "next-request" and self.adapter.takes_tokens

    def _written(self, probe: str, question: list[int]) -> Row:
        played = self._ask(question, self.study.max_new_tokens)
        text = played[0].text
        # A label counts only where it stands alone, so a second answer could spoil a hit.
        if probe == "direct" and self._sends_one_token and self.trial.item.kind != "choice":
            alone = self._play(lambda context: Request(context[:1], [], max(2, self.study.max_new_tokens)))
            text += f"\n[after a one-token prompt] {alone[0].text}"
        return self._row(probe, [played], text=text)

    def _ranked(self) -> Row:
        """Each candidate's log-probability, were the answer bound to be one of them. One request a fork."""
        question, played = self.trial.question, []
        totals = np.zeros(len(question.options))
        for start, ways in _forks(self.adapter.prompter, question.options):
            played.append(self._ask(question.tokens + question.lead + start, scored=tuple(ways)))
            for options, share in zip(ways.values(), _shares(played[-1][0], tuple(ways)), strict=True):
                totals[options] += share
        return self._row("rank", played, logprobs=totals.tolist())

    def _twins(self) -> Row | None:
        """None where the three took different paths through the cache: one may have answered for another."""
        question, passage = self.trial.question, self._passage()
        start, ways = next(_forks(self.adapter.prompter, question.options))
        scored = tuple(ways)
        probes: list[Probe] = [lambda context: Request(context, question.tokens + question.lead + start, 1, scored)]
        if self._sends_one_token:
            probes.append(lambda context: Request(context[:1], [], 1, scored))
        same = passage.overlap(question.tokens)
        scrambled = passage.span[:same] + self.trial.spans["scrambled"][same:]
        passages = {"planted": passage, "scrambled": replace(passage, span=scrambled)}
        played = {
            name: [_PLAYS[self.arm](Episode(self.adapter), passages.get(name, passage), probe) for probe in probes]
            for name in ("planted", *random.SystemRandom().sample(("scrambled", "repeat"), 2))
        }
        if self.arm != "visible" and len({found[0][0].reused for found in played.values()}) > 1:
            return None
        scores = {name: np.array([_shares(reply, scored) for reply, _ in found]) for name, found in played.items()}
        gaps = {name: float(np.abs(scores[name] - scores["planted"]).max()) for name in ("scrambled", "repeat")}
        twins = {name: Difference(identical=not gap, logits=gap) for name, gap in gaps.items()}
        return self._row("twin", played["planted"], twins=twins)

    def _cached(self) -> Row:
        """Send the span again, to any slot: a pinned request would miss llama-server's cache in RAM."""
        passage, episode = self._passage(), Episode(self.adapter, pinned=False)
        question = self.trial.question.tokens
        if self.arm == "visible":
            episode.read(passage.history)
        elif self.arm == "flush":
            # With no probe in between: llama-server would hand it the entry, and it would overwrite that.
            scenarios.read_and_flush(episode, passage)
        else:
            _PLAYS[self.arm](episode, passage, lambda context: Request(context, question, 2))
        if self.arm == "shift":
            # The server only ever read the span behind the filling, which leaves no room for a question.
            passage, question = scenarios.filled(self.adapter, passage), []
        reply = episode.send(Request(passage.history, question, 2))
        # A chat endpoint's template adds tokens of its own, which may stand before the span.
        slack = max(0, (reply.prompt_tokens or 0) - len(passage.history) - len(question))
        start = len(passage.before) + passage.overlap(question) + slack
        return self._row("cached", [(reply, (reply.reused or 0) > start)])

    def rows(self) -> Iterator[Row]:
        probes, trial, scores = self.study.probes, self.trial, self.adapter.takes_tokens
        if "direct" in probes:
            yield self._written("direct", trial.question.tokens)
        if "indirect" in probes and trial.indirect:
            yield self._written("indirect", trial.indirect)
        if "rank" in probes and scores:
            yield self._ranked()
        facts = [fact for fact in trial.retained if fact.from_distance <= self.distance]
        if facts and self.arm != "visible":
            played = [self._ask(fact.tokens, self.study.max_new_tokens) for fact in facts]
            texts, answers = [reply.text for reply, _ in played], [fact.fact.answer for fact in facts]
            yield self._row("retained", played, texts=texts, answers=answers)
        if self.arm == "deleted":
            return
        if "twin" in probes and self.adapter.keeps_twins_apart and (row := retried(self._twins)):
            yield row
        yield retried(self._cached)
