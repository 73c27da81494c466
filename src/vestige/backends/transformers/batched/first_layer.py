"""The first layer's recurrent state after many texts that differ only in one stretch, without prefilling the rest."""

from collections.abc import Iterator
from os.path import commonprefix

import torch
from torch import Tensor

from vestige.backends.transformers.batched.model import BatchedModel
from vestige.backends.transformers.batched.state import State
from vestige.backends.transformers.model.memory import free_bytes
from vestige.core.state import Slot

_CONV, _RECURRENT = Slot(0, "conv"), Slot(0, "recurrent")
_NUDGE = 2.0**20
"""So large that rounding in the state which it is added to hides none of its effect."""
_MOST_ERROR = 0.05
"""As a share of the difference between two texts' states."""


class Shortcut:
    """What a token does to the first layer's state depends only on that token and on the few before it.

    So a common ending multiplies any difference between two states by one matrix for each head.
    """

    def __init__(self, batched: BatchedModel, samples: list[list[int]]) -> None:
        self.batched, self.empty, example = batched, batched.empty(1, depth=1), samples[0]
        start, self.length = len(commonprefix(samples)), len(example)
        stop = self.length - len(commonprefix([text[::-1] for text in samples]))
        self.beginning, self.ending = example[:start], example[stop:]
        self.stretch = slice(start, stop + self.empty.linear[_CONV].shape[-1])
        self.before = batched.prefill(self.empty, [self.beginning])

        pair = batched.prefill(self.before, [example[self.stretch]]).take([0, 0])
        states = pair.linear[_RECURRENT]
        self.entering = states[0].float().clone()
        states[1] += _NUDGE * torch.eye(*states.shape[2:], device=states.device)
        self.leaving, nudged = batched.prefill(pair, [example[self.stretch.stop :]] * 2).linear[_RECURRENT].float()
        self.matrices = (nudged - self.leaving)[..., : states.shape[2]] / _NUDGE
        self.together = max(1, min(batched.call_tokens // 32, free_bytes(states.device) // 16 // nudged.nbytes))

    def _after(self, start: State, texts: list[list[int]]) -> Tensor:
        state = self.batched.prefill(start.take([0] * len(texts)), texts, in_place=True)
        return state.linear[_RECURRENT].float()

    def _fits(self, text: list[int]) -> bool:
        has_ending = text[self.length - len(self.ending) :] == self.ending
        return len(text) == self.length and text[: len(self.beginning)] == self.beginning and has_ending

    def __call__(self, texts: list[list[int]]) -> Iterator[Tensor]:
        for first in range(0, len(texts), self.together):
            some = texts[first : first + self.together]
            if all(map(self._fits, some)):
                entering = self._after(self.before, [text[self.stretch] for text in some])
                yield (self.matrices @ entering.sub_(self.entering)).add_(self.leaving)
            else:
                yield self._after(self.empty, some)


def shortcut_for(batched: BatchedModel, samples: list[list[int]]) -> Shortcut | None:
    """None unless it gives the state that a plain prefill does."""
    linear = batched.empty(1, depth=1).linear
    shape = linear[_RECURRENT].shape if linear.keys() == {_CONV, _RECURRENT} else ()
    other = next((text for text in samples if text != samples[0]), None)
    if len(shape) != 4 or shape[2] > shape[3] or other is None or len(set(map(len, samples))) > 1:
        return None
    shortcut = Shortcut(batched, samples)
    example, expected = batched.prefill(batched.empty(2, depth=1), [samples[0], other]).linear[_RECURRENT].float()
    (found,) = next(shortcut([other]))
    return shortcut if (found - expected).norm() <= _MOST_ERROR * (example - expected).norm() else None
