"""Scores candidates from the top log-probabilities of an answer, where a server cannot be asked for given tokens."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from vestige.servers.adapter import Step

_GUESS = math.log(32)
"""What a character costs to guess, in nats. Each one that the answer accounts for earns that back."""


def _walks(steps: Sequence[Step], text: str) -> Iterator[float]:
    """Each way to spell a start of `text` from the first step on. Only the chosen token leads to the next step."""
    score, rest = 0.0, text
    for step in steps:
        onward = None
        for token, logprob in step.top.items():
            piece = (token.lstrip() if rest == text else token).casefold()[: len(rest)]
            if piece and rest.startswith(piece):
                yield (reached := score + logprob + _GUESS * len(piece))
                if token == step.chosen:
                    onward = reached, rest[len(piece) :]
        if onward is None:
            return
        score, rest = onward


def candidate_scores(steps: Sequence[Step], candidates: Sequence[str]) -> list[float]:
    """In nats: how much likelier the answer makes each candidate than a guess would, wherever in it that starts."""
    unlisted = min((logprob for step in steps for logprob in step.top.values()), default=0.0)
    texts = [candidate.strip().casefold() for candidate in candidates]
    starts = [[max(_walks(steps[at:], text), default=-math.inf) for at in range(len(steps))] for text in texts]
    return [float(np.logaddexp.reduce([max(unlisted, -20.0), *scores])) for scores in starts]
