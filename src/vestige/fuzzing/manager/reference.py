"""The engine's own prefill, and how far rounding moves its logits. No manager can add to that figure."""

import random
from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise

import torch
from torch import Tensor

from vestige.engine.embeddings import rounded_otherwise
from vestige.engine.protocol import Engine
from vestige.engine.self_checks import FLOAT32_TOLERANCE, MOST_FLOAT32_TOLERANCE, NOISE_MARGIN, gaps

_CALIBRATION_TOKENS = 48


def gap(found: Tensor, expected: Tensor) -> float:
    """A token that both rule out, with a logit of minus infinity, is no difference."""
    is_equal = found == expected
    return float(gaps(found.masked_fill(is_equal, 0), expected.masked_fill(is_equal, 0)))


class Reference:
    def __init__(self, engine: Engine, usable: Sequence[int]) -> None:
        self.engine, self._usable = engine, usable
        self.is_coarse = engine.info.epsilon > torch.finfo(torch.float32).eps

    def _in_calls(self, tokens: list[int], cuts: Sequence[int] = (), *, every: bool = False) -> Tensor:
        cache, edges = self.engine.empty(), sorted({0, *(cut for cut in cuts if cut > 0), len(tokens)})
        logits = [self.engine.extend(cache, tokens[start:stop], start, every=every) for start, stop in pairwise(edges)]
        return (torch.cat(logits) if every else logits[-1]).cpu().double()

    def prefill(self, tokens: list[int]) -> Tensor:
        return self._in_calls(tokens)

    @cached_property
    def tolerance(self) -> float:
        """A gap of this size is rounding on any text."""
        if not self.is_coarse:
            return FLOAT32_TOLERANCE
        tokens = random.Random(0).choices(
            self._usable, k=min(_CALIBRATION_TOKENS, self.engine.info.context_limit or 99)
        )
        whole = self._in_calls(tokens, every=True)
        with rounded_otherwise(self.engine):
            noise = gaps(self._in_calls(tokens, [len(tokens) // 2], every=True), whole)
        return NOISE_MARGIN * max(self.engine.info.epsilon * float(whole.abs().max()), float(noise.median()))

    def tolerance_on(self, tokens: list[int]) -> float:
        """On this very text, which may amplify rounding more than most. It costs several calls."""
        whole, count = self.prefill(tokens), len(tokens)
        with rounded_otherwise(self.engine):
            noise = max(gap(self._in_calls(tokens, cuts), whole) for cuts in ([count // 2], [count // 3, count - 1]))
        measured = max(self.tolerance, NOISE_MARGIN * noise)
        return measured if self.is_coarse else min(measured, MOST_FLOAT32_TOLERANCE)
