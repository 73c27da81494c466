"""The self-checks. An engine that lost the linear state would report "no leak", so it is checked before any data."""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from vestige.backends.transformers import stock
from vestige.backends.transformers.decode import Stepper
from vestige.backends.transformers.engine import Engine
from vestige.backends.transformers.model import LoadedModel
from vestige.backends.transformers.prefill import EnginePrefill
from vestige.backends.transformers.scoring import logits_along, score
from vestige.backends.transformers.state import NEVER, State, within
from vestige.core.rendered import Passage
from vestige.store.records import Gate

FLOAT32_TOLERANCE = 1e-3
_MOST_FLOAT32_TOLERANCE = 0.03
_NOISE_MARGIN = 3
_FLOAT32_NOISE_MARGIN = 10
"""Wider, as that noise is measured in one call, and leaves out what other calls and kernels add."""
_MOST_DRAWS = 5
_STEPS = 6
# Of different lengths on purpose, and longer than a linear layer's chunk of 64: prefix, span, tail, question.
_LENGTHS = ((21, 30, 17, 9), (26, 24, 12, 12))


def amplifies_rounding(loaded: LoadedModel, tolerance: float) -> bool:
    return loaded.has_experts or bool(loaded.layout.indexers) or tolerance > FLOAT32_TOLERANCE


def _gaps(found: Tensor, expected: Tensor) -> Tensor:
    """The largest difference in each vector of logits."""
    return (found.float().cpu() - expected.float().cpu()).abs().nan_to_num(math.inf, math.inf).amax(-1).flatten()


class _Draw:
    """One choice of text. Each check gives an error for each token that it compares, in the same order in any draw."""

    def __init__(self, engine: Engine, text: Sequence[int], seed: int) -> None:
        self.engine, self.loaded, self.model = engine, engine.loaded, engine.loaded.model
        rng = random.Random(seed)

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
        self.full_forwards = [stock.full_forward(self.model, ids) for ids in wholes]
        self.expected = torch.stack([logits[-_STEPS - 1 :] for logits in self.full_forwards])
        """[contexts, steps + 1, vocabulary]: after the question, and after each token of the answer."""

    def noise(self) -> Tensor:
        """What other calls and other rounding do to the stock model's logits, at each token after the prefix."""
        gaps = []
        for index, passage in enumerate(self.passages):
            tokens, (span,) = passage.tokens, passage.spans
            later = [tokens[span.start : span.stop], tokens[span.stop :], self.questions[index] + self.answers[index]]
            if self.loaded.stepwise:
                later = [[token] for segment in later for token in segment]
            with stock.rounded_otherwise(self.model, self.loaded.epsilon):
                found = stock.in_segments(self.model, [tokens[: span.start], *later])
            gaps.append(_gaps(found, self.full_forwards[index])[span.start :])
        return torch.cat(gaps)

    def noise_without_a_cache(self) -> Tensor:
        """What other rounding alone does to the stock model's logits. No fault of its cache can add to it."""
        with stock.rounded_otherwise(self.model, self.loaded.epsilon):
            found = stock.full_forward(self.model, self.prompts[0] + self.answers[0])
        return _gaps(found, self.full_forwards[0])[self.passages[0].spans[0].start :]

    def _logits(self, state: State, prompts: list[list[int]] | None = None) -> Tensor:
        return self.engine.prefill_with_logits(state, prompts or self.questions)[1].float().cpu()

    def _steps(self, state: State, prompts: list[list[int]]) -> Tensor:
        stepper = Stepper(self.engine, state.take(range(len(state))), len(prompts[0]))
        columns = self.engine.tensor(prompts).T
        return torch.stack([stepper.step(tokens).to("cpu", torch.float32, copy=True) for tokens in columns], 1)

    def no_op(self) -> Tensor:
        # One call for each size of graph that holds a prompt, and one too large for all. Decode steps try the least.
        graphs, gaps = self.engine.fusion.graphs, []
        for count in [size // len(self.prompts[0]) + 1 for size in graphs.sizes] if graphs else [len(_LENGTHS)]:
            rows = [row % len(_LENGTHS) for row in range(count)]
            found = self._logits(self.engine.empty(count), [self.prompts[row] for row in rows])
            gaps.append(_gaps(found, self.expected[rows, 0]))
        return torch.cat(gaps)

    def continuation(self) -> Tensor:
        state, logits = self.engine.prefill_with_logits(self.prefill.visible(), self.questions)
        stepped = torch.cat([logits[:, None].float().cpu(), self._steps(state, self.answers)], 1)
        # Growing prefixes of the answer as candidates: their differences are single tokens' scores.
        prefixes = [[answer[: count + 1] for count in range(_STEPS)] for answer in self.answers]
        scored = torch.tensor(score(self.engine, state, logits, prefixes)).diff(prepend=torch.zeros(len(prefixes), 1))
        wanted = self.expected[:, :-1].log_softmax(-1).gather(2, torch.tensor(self.answers)[:, :, None])
        # A single score can be right by chance, so each step counts with its worst context.
        return torch.cat([_gaps(stepped, self.expected), _gaps(scored.T, wanted[:, :, 0].T), self._first_tokens()])

    def _first_tokens(self) -> Tensor:
        """Among a few KV entries, one too many stands out from the rounding. Among eighty it does not."""
        gaps = []
        for passage, expected in zip(self.passages, self.full_forwards, strict=True):
            first, *later = passage.tokens[:_STEPS]
            found = logits_along(self.engine, self.engine.prefill(self.engine.empty(1), [[first]]), later)
            gaps.append(_gaps(found[0], expected[1:_STEPS]))
        # One entry may get little attention, so each token counts with its worst context.
        return torch.stack(gaps).amax(0)

    def _holds_just_the_kept_entries(self, state: State) -> bool:
        kept = [[position for part in passage.kept for position in part] for passage in self.passages]
        return all([own[own != NEVER].tolist() for own in kv.positions] == kept for kv in state.kv.values())

    def _stock_logits(self, texts: list[list[int]], hidden: list[tuple[range, int]] | None = None) -> Tensor:
        masks: Sequence[tuple[range | None, int | None]] = hidden or [(None, None)] * len(texts)
        return torch.stack([stock.full_forward(self.model, ids, *masks[at])[-1] for at, ids in enumerate(texts)])

    def oracle(self) -> Tensor:
        clean = [one.without(*one.spans) + asked for one, asked in zip(self.passages, self.questions, strict=True)]
        errors = [_gaps(self._logits(self.prefill.deleted()), self._stock_logits(clean))]
        if not self.loaded.layout.attention_layers:
            return errors[0]

        left = self.prefill.evicted()
        masked, evicted = self._logits(self.prefill.masked()), self._logits(left)
        # In 16 bits one entry too many or too few is lost in the rounding, so they are also counted.
        errors.append(torch.tensor([0.0 if self._holds_just_the_kept_entries(left) else math.inf]))
        cases = []
        for index, (ids, passage) in enumerate(zip(self.prompts, self.passages, strict=True)):
            (span,) = passage.spans
            cases.append((masked[index], ids, (span, span.stop)))
            # Past its budget, an indexer picks other entries once some are gone, which no mask can imitate.
            if len(ids) <= self.loaded.indexer_budget:
                cases.append((evicted[index], ids, (span, len(passage.tokens))))
        found, texts, hidden = map(list, zip(*cases, strict=True))
        # Flash and flex kernels take no 4D mask.
        for implementation in ("eager",) if self.loaded.config._attn_implementation == "eager" else ("sdpa", "eager"):
            with self.loaded.attention(implementation):
                errors.append(_gaps(torch.stack(found), self._stock_logits(texts, hidden)))
        return torch.cat(errors)

    def swap(self) -> Tensor:
        state = self.prefill.masked()
        swapped = state.take(range(len(state)))
        spans = torch.tensor([[(span.start, span.stop) for span in passage.spans] for passage in self.passages])
        for layer, kv in swapped.kv.items():
            hidden = within(kv.positions, spans.to(kv.positions.device)).any(1)
            for tensor in (kv.keys, self.loaded.layout.attended_values(layer, kv.values)):
                tensor.copy_(torch.where(hidden[:, None, :, None], 1 - 3 * tensor, tensor))
        return _gaps(self._logits(swapped), self._logits(state))

    @cached_property
    def with_and_without_linear_state(self) -> tuple[list[Tensor], list[Tensor]]:
        """Logits after two tokens, prefilled and decoded. A convolution alone forgets within three or four."""
        kept = self.prefill.visible()
        lost = replace(kept, linear={slot: torch.zeros_like(tensor) for slot, tensor in kept.linear.items()})
        prompts = [question[:2] for question in self.questions]
        at_once = [self._logits(state, prompts) for state in (kept, lost)]
        return at_once, [self._steps(state, prompts)[:, -1] for state in (kept, lost)]

    def carry(self) -> Tensor:
        return torch.cat(list(map(_gaps, *self.with_and_without_linear_state)))


class Gates:
    """Runs on the engine's own fast paths: batches of unequal lengths, forks, branches and recorded steps."""

    def __init__(self, engine: Engine, text: Sequence[int]) -> None:
        self.engine, self.loaded, self.text = engine, engine.loaded, text
        self.dtype = str(self.loaded.dtype).removeprefix("torch.")
        self.draws = [_Draw(engine, text, 0)]
        self.is_coarse = self.loaded.epsilon > torch.finfo(torch.float32).eps

    @cached_property
    def tolerance(self) -> float:
        """A multiple of what rounding does to the stock model's logits. In float32, most models get the lower bound.

        It is taken from a typical token: one that rounding sent to another expert would make room for any fault.
        """
        if not self.is_coarse:
            measured = _FLOAT32_NOISE_MARGIN * float(self.draws[0].noise_without_a_cache().median())
            return min(max(FLOAT32_TOLERANCE, measured), _MOST_FLOAT32_TOLERANCE)
        last_bit = self.loaded.epsilon * float(self.draws[0].expected.abs().max())
        return _NOISE_MARGIN * max(last_bit, float(self.draws[0].noise().median()))

    def _gate(
        self,
        name: str,
        check: Callable[[_Draw], Tensor],
        detail: str,
        limit: float | None = None,
        *,
        is_exact: bool = False,
    ) -> Gate:
        """Rounding has long tails, and can flip a choice of experts or of KV entries. So where a token fails, other
        text of the same lengths is tried: a fault comes back at the same place, and bad luck does not.
        """
        limit, errors = self.tolerance if limit is None else limit, check(self.draws[0])
        may_be_chance = not is_exact and (self.is_coarse or amplifies_rounding(self.loaded, self.tolerance))
        for seed in range(1, _MOST_DRAWS if may_be_chance else 1):
            if not limit < errors.max() < math.inf:
                break
            if seed == len(self.draws):
                self.draws.append(_Draw(self.engine, self.text, seed))
            errors = torch.minimum(errors, check(self.draws[seed]))
        error = float(errors.max())
        error_shown, limit_shown = (value if math.isfinite(value) else None for value in (error, limit))
        passed = error <= limit < math.inf
        return Gate(name=name, dtype=self.dtype, passed=passed, error=error_shown, tolerance=limit_shown, detail=detail)

    def no_op(self) -> Gate:
        return self._gate("no-op", _Draw.no_op, "nothing hidden, against a stock full forward")

    def continuation(self) -> Gate:
        detail = "segments, single steps and candidates, against one full forward"
        return self._gate("continuation", _Draw.continuation, detail)

    def oracle(self) -> Gate:
        detail = "deleted against a fresh prefill; there is no attention to mask"
        if self.loaded.layout.attention_layers:
            arms = "mask and evict" if max(map(len, self.draws[0].prompts)) <= self.loaded.indexer_budget else "mask"
            detail = f"{arms} against a stock 4D mask; deleted against a fresh prefill"
        return self._gate("oracle", _Draw.oracle, detail)

    def swap(self) -> Gate:
        if not self.loaded.layout.attention_layers:
            return Gate(name="swap", dtype=self.dtype, passed=True, detail="does not apply: there are no KV entries")
        # The same calls on both sides, so the float32 tolerance holds in any dtype.
        return self._gate("swap", _Draw.swap, "hidden KV entries overwritten", FLOAT32_TOLERANCE, is_exact=True)

    def carry(self) -> Gate:
        if not self.loaded.layout.linear:
            return Gate(name="carry", dtype=self.dtype, passed=True, detail="does not apply: there is no linear state")
        effect = min(float(_gaps(*pair).max()) for pair in self.draws[0].with_and_without_linear_state)
        needed = max(3 * self.tolerance, 0.01)
        detail = f"zeroing the linear state moves logits by {effect:.3g}; at least {needed:.3g} is needed"
        # Rounding moves a trained model further from a zeroed state than from a real one, which set the tolerance.
        gate = self._gate("carry", _Draw.carry, detail, max(self.tolerance, effect / 10) if self.is_coarse else None)
        return gate.model_copy(update={"passed": gate.passed and effect >= needed})

    def run(self) -> list[Gate]:
        return [self.no_op(), self.continuation(), self.oracle(), self.swap(), self.carry()]
