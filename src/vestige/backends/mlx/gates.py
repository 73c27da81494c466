"""The self-checks, against mlx-lm's plain forward pass. The expected values share no code with the backend."""

import math
import random
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import accumulate
from typing import Any

import mlx.core as mx
import numpy as np
import torch
from mlx_lm.models.base import create_causal_mask
from mlx_lm.models.cache import make_prompt_cache
from torch import Tensor

from vestige.backends.mlx import cache as caches
from vestige.backends.mlx.arrays import Array, dtype_name
from vestige.backends.mlx.decode import score
from vestige.backends.mlx.model import LoadedModel
from vestige.backends.mlx.prefill import MlxPrefill
from vestige.backends.mlx.reference import rebuilt
from vestige.backends.mlx.state import State
from vestige.core.rendered import Passage
from vestige.core.state import Snapshot
from vestige.store.records import Gate

FLOAT32_TOLERANCE = 1e-3
_PREFIX, _SPAN, _TAIL, _QUESTION, _STEPS = 21, 30, 17, 9, 4


def _forward(model: Any, tokens: list[int], cache: Any = None) -> Tensor:
    return torch.from_numpy(np.array(model(mx.array([tokens]), cache=cache)[0].astype(mx.float32)))


def _masked_forward(model: Any, tokens: list[int], span: range, hidden_from: int) -> Tensor:
    """One call in which the tokens from `hidden_from` on cannot attend to the span."""
    at = mx.arange(len(tokens))
    hidden = (at[:, None] >= hidden_from) & (at >= span.start) & (at < span.stop)

    def mask(own_window: int | None, count: int, window_size: int | None = None, **_: object) -> Array:
        return create_causal_mask(count, window_size=window_size or own_window) & ~hidden

    cache = make_prompt_cache(model)
    for layer in caches.kv_layers(cache).values():
        layer.make_mask = partial(mask, getattr(layer, "max_size", None))
    return _forward(model, tokens, cache)


class Gates:
    """The plain forward pass has no quantised or rotating cache, so only `snapshot` runs with the audit's own."""

    def __init__(self, loaded: LoadedModel, text: Sequence[int]) -> None:
        self.audited = loaded
        self.loaded = LoadedModel(loaded.model) if loaded.kv_bits or loaded.max_kv_size else loaded
        self.model, self.dtype = loaded.model, dtype_name(loaded.dtype)
        rng = random.Random(0)

        def some(count: int) -> list[int]:
            start = rng.randrange(len(text) - count)
            return list(text[start : start + count])

        self.span = range(_PREFIX, _PREFIX + _SPAN)
        self.passage = Passage(some(_PREFIX) + some(_SPAN) + some(_TAIL), (self.span,))
        self.question, self.answer = some(_QUESTION), some(_STEPS)
        self.prefill = MlxPrefill(self.loaded, [self.passage])
        self.expected = _forward(self.model, self.passage.tokens + self.question + self.answer)[-_QUESTION - _STEPS :]
        """After each token of the question and of the answer."""

    def _gap(self, found: Tensor, expected: Tensor) -> float:
        """In 16 bits, rounding can send one token to another expert. A fault moves most tokens."""
        gaps = (found - expected).abs().nan_to_num(math.inf, math.inf).amax(-1)
        return float(gaps.median() if self.loaded.has_experts and self.loaded.dtype != mx.float32 else gaps.max())

    @cached_property
    def tolerance(self) -> float:
        """In float32 a constant. In fewer bits, three times what splitting its calls costs the stock model."""
        if self.loaded.dtype == mx.float32:
            return FLOAT32_TOLERANCE
        tokens, cache = self.passage.tokens, make_prompt_cache(self.model)
        calls = [tokens[:_PREFIX], tokens[_PREFIX:], self.question, *([token] for token in self.answer)]
        split = torch.cat([_forward(self.model, call, cache) for call in calls])[len(tokens) :]
        rounding = float(mx.finfo(self.loaded.dtype).eps * self.expected.abs().max())
        return 3 * max(rounding, self._gap(split, self.expected))

    @cached_property
    def audited_tolerance(self) -> float:
        """With a quantised cache, at least three times what quantising costs."""
        if not self.audited.kv_bits:
            return self.tolerance
        found = State.empty(self.audited).after(self.passage.tokens, logits=False).logits_along(self.question)
        return max(self.tolerance, 3 * self._gap(found, self.expected[:_QUESTION]))

    def _gate(self, name: str, error: float, detail: str, tolerance: float | None = None) -> Gate:
        limit = self.tolerance if tolerance is None else tolerance
        error_shown, limit_shown = (value if math.isfinite(value) else None for value in (error, limit))
        passed = error <= limit < math.inf
        return Gate(name=name, dtype=self.dtype, passed=passed, error=error_shown, tolerance=limit_shown, detail=detail)

    def no_op(self) -> Gate:
        found = State.empty(self.loaded).logits_along(self.passage.tokens + self.question)[-_QUESTION:]
        error = self._gap(found, self.expected[:_QUESTION])
        return self._gate("no-op", error, "one call with a cache, against mlx-lm's forward pass without one")

    def continuation(self) -> Gate:
        (visible,) = self.prefill.visible()
        asked = visible.after(self.question)
        states = accumulate(self.answer[:-1], lambda state, token: state.after([token]), initial=asked)
        steps = [state.logits_along([token]) for state, token in zip(states, self.answer, strict=True)]
        # Growing prefixes of the answer as candidates: their differences are single tokens' scores.
        scores = score(asked, [self.answer[:count] for count in range(_STEPS + 1)])
        wanted = self.expected[_QUESTION - 1 : -1].log_softmax(-1).gather(1, torch.tensor(self.answer)[:, None])
        error = max(
            self._gap(torch.cat([visible.logits_along(self.question), *steps]), self.expected),
            self._gap(torch.tensor(scores).diff()[:, None], wanted),
        )
        return self._gate("continuation", error, "segments, single steps and candidates, against one full forward")

    def oracle(self) -> Gate:
        fresh = _forward(self.model, self.passage.without(self.span) + self.question)[-_QUESTION:]
        states = self.prefill.deleted() + self.prefill.replayed()
        error = max(self._gap(state.logits_along(self.question), fresh) for state in states)
        if not (windows := self.loaded.layout.windows.values()):
            return self._gate("oracle", error, "deleted and replay against a fresh prefill; there is no attention")

        # After an eviction a full window slides by entries, and a mask's by positions. One token sees the same.
        tokens = self.passage.tokens
        is_full = any(window and window < len(tokens) + _QUESTION for window in windows)
        question = self.question[:1] if is_full else self.question
        masked = _masked_forward(self.model, tokens + question, self.span, len(tokens))[len(tokens) :]
        error = max(error, self._gap(self.prefill.evicted()[0].logits_along(question), masked))
        return self._gate(
            "oracle", error, "evict against an attention mask; deleted and replay against a fresh prefill"
        )

    def snapshot(self) -> Gate:
        (state,) = (self.prefill if self.audited is self.loaded else MlxPrefill(self.audited, [self.passage])).visible()
        again = rebuilt(self.audited, Snapshot(state.tensors, state.next_position))
        error = self._gap(again.logits_along(self.question), state.logits_along(self.question))
        detail = "a cache rebuilt from the tensors that twins compare, against the cache itself"
        return self._gate("snapshot", error, detail, self.audited_tolerance)

    def carry(self) -> Gate:
        if not self.loaded.layout.linear_layers:
            return Gate(name="carry", dtype=self.dtype, passed=True, detail="does not apply: there is no linear state")
        (kept,) = self.prefill.visible()
        lost = replace(kept, cache=kept.copy_of_cache())
        for slot, place in self.loaded.layout.places.items():
            caches.linear_layers(lost.cache)[slot.layer][place] = self.loaded.layout.blank[slot]
        # Two tokens: a convolution alone forgets within three or four.
        first, second = self.question[:2]
        at_once = [state.logits_along([first, second])[1:] for state in (kept, lost)]
        stepped = [state.after([first]).logits_along([second]) for state in (kept, lost)]
        effect, needed = min(self._gap(*at_once), self._gap(*stepped)), max(3 * self.tolerance, 0.01)
        detail = f"zeroing the linear state moves logits by {effect:.3g}; at least {needed:.3g} is needed"
        gate = self._gate("carry", max(map(self._gap, at_once, stepped)), detail)
        return gate.model_copy(update={"passed": gate.passed and effect >= needed})

    def run(self) -> list[Gate]:
        return [self.no_op(), self.continuation(), self.oracle(), self.snapshot(), self.carry()]
