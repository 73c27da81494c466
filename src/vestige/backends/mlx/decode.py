"""Generating and scoring from a context that has just read its question."""

import math
from collections.abc import Collection, Sequence

import mlx.core as mx

from vestige.backends.mlx.arrays import Array
from vestige.backends.mlx.state import State
from vestige.core.backend import Tokens
from vestige.errors import VestigeError


def _logits_of(state: State) -> Array:
    if state.logits is None:
        raise VestigeError("fork the contexts with a prompt before generating or scoring")
    return state.logits


def decode(
    state: State, limit: int, stops: Collection[int], temperature: float = 0.0, seed: int = 0
) -> tuple[list[int], bool]:
    """The answer up to a stop token, and whether its logits were all finite."""
    logits, cache, answer = _logits_of(state)[-1], state.copy_of_cache(), list[int]()
    for step, key in enumerate(mx.random.split(mx.random.key(seed), limit)):
        if not math.isfinite(logits.max().item()):
            return answer, False
        chosen = (
            mx.random.categorical(logits.astype(mx.float32) / temperature, key=key) if temperature else logits.argmax()
        )
        if (token := int(chosen)) in stops:
            break
        answer.append(token)
        if len(answer) < limit:
            logits = state.loaded.feed(answer[-1:], cache, state.next_position + step if state.is_pinned else None)[-1]
    return answer, True


def _log_probability(logits: Array, tokens: Tokens) -> float:
    logits = logits.astype(mx.float32)
    chosen = mx.take_along_axis(logits, mx.array(list(tokens))[:, None], axis=1)[:, 0]
    return float((chosen - mx.logsumexp(logits, axis=1)).sum())


def score(state: State, candidates: Sequence[Tokens]) -> list[float]:
    """Each candidate's summed log-probability."""
    first, scores = _logits_of(state)[-1:], []
    for tokens in candidates:
        later = [_logits_of(state.after(tokens[:-1]))] if len(tokens) > 1 else []
        scores.append(_log_probability(mx.concatenate([first, *later]), tokens) if tokens else 0.0)
    return scores
