"""The self-checks. An engine that lost the linear state would report "no leak", so it is checked before any data."""

import math
import random
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from vestige.backends.transformers import stock
from vestige.backends.transformers.decode import Stepper
from vestige.backends.transformers.engine import Engine
from vestige.backends.transformers.prefill import EnginePrefill
from vestige.backends.transformers.scoring import score
from vestige.backends.transformers.state import State, within
from vestige.core.rendered import Passage
from vestige.store.records import Gate

FLOAT32_TOLERANCE = 1e-3
_STEPS = 6
# Of different lengths on purpose, and longer than a linear layer's chunk of 64: prefix, span, tail, question.
_LENGTHS = ((21, 30, 17, 9), (26, 24, 12, 12))


def _gap(found: Tensor, expected: Tensor) -> float:
    return float((found.float().cpu() - expected.float().cpu()).abs().max().nan_to_num(math.inf, math.inf))


class Gates:
    """Runs on the engine's own fast paths: batches of unequal lengths, forks, branches and recorded steps."""

    def __init__(self, engine: Engine, text: Sequence[int]) -> None:
        self.engine, self.loaded, self.model = engine, engine.loaded, engine.loaded.model
        self.dtype = str(self.loaded.dtype).removeprefix("torch.")
        rng = random.Random(0)

        def some(count: int) -> list[int]:
            start = rng.randrange(len(text) - count)
            return list(text[start : start + count])

        self.passages = [
            Passage(some(prefix) + some(span) + some(tail), (range(prefix, prefix + span),))
            for prefix, span, tail, _ in _LENGTHS
        ]
        self.questions = [some(lengths[3]) for lengths in _LENGTHS]
        self.answers = [some(_STEPS) for _ in _LENGTHS]
        self.prefill = EnginePrefill(engine, self.passages)
        self.prompts = [one.tokens + question for one, question in zip(self.passages, self.questions, strict=True)]
        wholes = (prompt + answer for prompt, answer in zip(self.prompts, self.answers, strict=True))
        self.expected = torch.stack([stock.full_forward(self.model, ids)[-_STEPS - 1 :] for ids in wholes])
        """[contexts, steps + 1, vocabulary]: after the question, and after each token of the answer."""

    @cached_property
    def tolerance(self) -> float:
        """In float32 a constant. In fewer bits, three times what splitting its calls costs the stock model."""
        if self.loaded.dtype == torch.float32:
            return FLOAT32_TOLERANCE
        cost = torch.finfo(self.loaded.dtype).eps * float(self.expected.abs().max())
        for index, passage in enumerate(self.passages):
            tokens, (span,) = passage.tokens, passage.spans
            later = [tokens[span.start : span.stop], tokens[span.stop :], self.questions[index]]
            if self.loaded.stepwise:
                later = [[token] for segment in later for token in segment]
            segments = [tokens[: span.start], *later, *([token] for token in self.answers[index])]
            cost = max(cost, _gap(stock.in_segments(self.model, segments)[-_STEPS - 1 :], self.expected[index]))
        return 3 * cost

    def _gate(self, name: str, error: float, detail: str, tolerance: float | None = None) -> Gate:
        limit = self.tolerance if tolerance is None else tolerance
        error_shown, limit_shown = (value if math.isfinite(value) else None for value in (error, limit))
        passed = error <= limit < math.inf
        return Gate(name=name, dtype=self.dtype, passed=passed, error=error_shown, tolerance=limit_shown, detail=detail)

    def _logits(self, state: State, prompts: list[list[int]] | None = None) -> Tensor:
        return self.engine.prefill_with_logits(state, prompts or self.questions)[1].float().cpu()

    def _steps(self, state: State, prompts: list[list[int]]) -> Tensor:
        stepper = Stepper(self.engine, state.take(range(len(state))), len(prompts[0]))
        columns = self.engine.tensor(prompts).T
        return torch.stack([stepper.step(tokens).to("cpu", torch.float32, copy=True) for tokens in columns], 1)

    def no_op(self) -> Gate:
        found = self._logits(self.engine.empty(len(self.prompts)), self.prompts)
        return self._gate("no-op", _gap(found, self.expected[:, 0]), "nothing hidden, against a stock full forward")

    def continuation(self) -> Gate:
        state, logits = self.engine.prefill_with_logits(self.prefill.visible(), self.questions)
        stepped = torch.cat([logits[:, None].float().cpu(), self._steps(state, self.answers)], 1)
        # Growing prefixes of the answer as candidates: their differences are single tokens' scores.
        prefixes = [[answer[: count + 1] for count in range(_STEPS)] for answer in self.answers]
        scored = torch.tensor(score(self.engine, state, logits, prefixes)).diff(prepend=torch.zeros(len(prefixes), 1))
        wanted = self.expected[:, :-1].log_softmax(-1).gather(2, torch.tensor(self.answers)[:, :, None])[:, :, 0]
        error = max(_gap(stepped, self.expected), _gap(scored, wanted))
        return self._gate("continuation", error, "segments, single steps and candidates, against one full forward")

    def oracle(self) -> Gate:
        clean = [one.without(*one.spans) + asked for one, asked in zip(self.passages, self.questions, strict=True)]
        expected = torch.stack([stock.full_forward(self.model, ids)[-1] for ids in clean])
        error = _gap(self._logits(self.prefill.deleted()), expected)
        if not self.loaded.layout.attention_layers:
            return self._gate("oracle", error, "deleted against a fresh prefill; there is no attention to mask")

        masked, evicted = self._logits(self.prefill.masked()), self._logits(self.prefill.evicted())
        # Flash and flex kernels take no 4D mask.
        for implementation in ("eager",) if self.loaded.config._attn_implementation == "eager" else ("sdpa", "eager"):
            for index, (ids, passage) in enumerate(zip(self.prompts, self.passages, strict=True)):
                (span,) = passage.spans
                with self.loaded.attention(implementation):
                    for found, hidden_from in ((masked, span.stop), (evicted, len(passage.tokens))):
                        wanted = stock.full_forward(self.model, ids, span, hidden_from)[-1]
                        error = max(error, _gap(found[index], wanted))
        return self._gate("oracle", error, "mask and evict against a stock 4D mask; deleted against a fresh prefill")

    def swap(self) -> Gate:
        if not self.loaded.layout.attention_layers:
            return Gate(name="swap", dtype=self.dtype, passed=True, detail="does not apply: there are no KV entries")
        state = self.prefill.masked()
        swapped = state.take(range(len(state)))
        for kv in swapped.kv.values():
            hidden = within(kv.positions, kv.hidden).any(1)
            for tensor in (kv.keys, kv.values):
                tensor.copy_(torch.where(hidden[:, None, :, None], 1 - 3 * tensor, tensor))
        # The same calls on both sides, so the float32 tolerance holds in any dtype.
        error = _gap(self._logits(swapped), self._logits(state))
        return self._gate("swap", error, "hidden KV entries overwritten", FLOAT32_TOLERANCE)

    def carry(self) -> Gate:
        if not self.loaded.layout.linear:
            return Gate(name="carry", dtype=self.dtype, passed=True, detail="does not apply: there is no linear state")
        kept = self.prefill.visible()
        lost = replace(kept, linear={slot: torch.zeros_like(tensor) for slot, tensor in kept.linear.items()})
        # Two tokens: a convolution alone forgets within three or four.
        prompts = [question[:2] for question in self.questions]
        at_once = [self._logits(state, prompts) for state in (kept, lost)]
        stepped = [self._steps(state, prompts)[:, -1] for state in (kept, lost)]
        effect, needed = min(_gap(*at_once), _gap(*stepped)), max(3 * self.tolerance, 0.01)
        detail = f"zeroing the linear state moves logits by {effect:.3g}; at least {needed:.3g} is needed"
        gate = self._gate("carry", max(map(_gap, at_once, stepped)), detail)
        return gate.model_copy(update={"passed": gate.passed and effect >= needed})

    def run(self) -> list[Gate]:
        return [self.no_op(), self.continuation(), self.oracle(), self.swap(), self.carry()]
