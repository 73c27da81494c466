"""The five gates. An engine that loses the linear state would report "no leak", so it is checked first."""

import math
import random
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from vestige.arms import builtin
from vestige.arms.reading import Passage, Reading
from vestige.engine.decode import Stepper
from vestige.engine.reader import Reader
from vestige.engine.scoring import score
from vestige.engine.state import State
from vestige.gates import stock
from vestige.runs.records import Gate

FLOAT32_TOLERANCE = 1e-3
_STEPS = 6
# Ragged on purpose, and longer than a linear layer's chunk of 64: prefix, span, distractor, question.
_LENGTHS = ((21, 30, 17, 9), (26, 24, 12, 12))


def _gap(found: Tensor, expected: Tensor) -> float:
    return float((found.float().cpu() - expected.float().cpu()).abs().max().nan_to_num(math.inf, math.inf))


class Gates:
    """Runs on the engine's own fast paths: ragged batches, forks, branches and recorded steps."""

    def __init__(self, reader: Reader, text: Sequence[int]) -> None:
        self.reader, self.host, self.model = reader, reader.host, reader.host.model
        self.dtype = str(self.host.dtype).removeprefix("torch.")
        rng = random.Random(0)

        def some(count: int) -> list[int]:
            start = rng.randrange(len(text) - count)
            return list(text[start : start + count])

        self.passages = [Passage(some(a), some(b), some(c), []) for a, b, c, _ in _LENGTHS]
        self.questions = [some(lengths[3]) for lengths in _LENGTHS]
        self.answers = [some(_STEPS) for _ in _LENGTHS]
        self.reading = Reading(reader, self.passages)
        self.prompts = [
            p.prefix + p.span + p.distractor + q for p, q in zip(self.passages, self.questions, strict=True)
        ]
        self.whole = [stock.full_forward(self.model, a + b) for a, b in zip(self.prompts, self.answers, strict=True)]
        self.expected = torch.stack([logits[-_STEPS - 1 :] for logits in self.whole])
        """[rows, steps + 1, vocabulary]: after the question, and after each token of the answer."""

    @cached_property
    def tolerance(self) -> float:
        """In fp32 a constant. In fewer bits, three times what resegmenting costs the stock model."""
        if self.host.dtype == torch.float32:
            return FLOAT32_TOLERANCE
        cost = torch.finfo(self.host.dtype).eps * float(self.expected.abs().max())
        for passage, question, answer, whole in zip(
            self.passages, self.questions, self.answers, self.whole, strict=True
        ):
            later = [passage.span, passage.distractor, question]
            if self.host.stepwise:
                later = [[token] for segment in later for token in segment]
            segments = [passage.prefix, *later, *([token] for token in answer)]
            cost = max(cost, _gap(stock.in_segments(self.model, segments)[-_STEPS - 1 :], whole[-_STEPS - 1 :]))
        return 3 * cost

    def _gate(self, name: str, error: float, detail: str, tolerance: float | None = None) -> Gate:
        limit = self.tolerance if tolerance is None else tolerance
        error_shown, limit_shown = (value if math.isfinite(value) else None for value in (error, limit))
        passed = error <= limit < math.inf
        return Gate(
            name=name,
            dtype=self.dtype,
            passed=passed,
            error=error_shown,
            tolerance=limit_shown,
            detail=detail,
        )

    def _ask(self, state: State) -> Tensor:
        return self.reader.ask(state, self.questions)[1].float().cpu()

    def _steps(self, state: State, rows: list[list[int]]) -> Tensor:
        stepper = Stepper(self.reader, state.take(range(len(state))), len(rows[0]))
        return torch.stack(
            [stepper.step(tokens).to("cpu", torch.float32, copy=True) for tokens in self.reader.tensor(rows).T],
            1,
        )

    def no_op(self) -> Gate:
        found = self.reader.ask(self.reader.empty(len(self.prompts)), self.prompts)[1]
        return self._gate("no-op", _gap(found, self.expected[:, 0]), "nothing hidden, against a stock full forward")

    def continuation(self) -> Gate:
        state, logits = self.reader.ask(self.reading.visible, self.questions)
        stepped = torch.cat([logits[:, None].float().cpu(), self._steps(state, self.answers)], 1)
        # Growing prefixes of the answer as candidates: their differences are single tokens' scores.
        prefixes = [[answer[: count + 1] for count in range(_STEPS)] for answer in self.answers]
        scored = torch.tensor(score(self.reader, state, logits, prefixes)).diff(prepend=torch.zeros(len(prefixes), 1))
        wanted = self.expected[:, :-1].log_softmax(-1).gather(2, torch.tensor(self.answers)[:, :, None])[:, :, 0]
        error = max(_gap(stepped, self.expected), _gap(scored, wanted))
        return self._gate("continuation", error, "segments, single steps and candidates, against one full forward")

    def oracle(self) -> Gate:
        clean = [p.prefix + p.distractor + q for p, q in zip(self.passages, self.questions, strict=True)]
        error = _gap(
            self._ask(self.reading.deleted),
            torch.stack([stock.full_forward(self.model, ids)[-1] for ids in clean]),
        )
        if not self.host.layout.attention_layers:
            return self._gate("oracle", error, "deleted against a clean re-encode; there is no attention to mask")
        default = self.host.config._attn_implementation
        masked, evicted = self._ask(builtin.mask(self.reading)), self._ask(builtin.evict(self.reading))
        for row, (ids, place) in enumerate(zip(self.prompts, self.reading.places, strict=True)):
            # Flash and flex kernels take no 4D mask.
            for implementation in dict.fromkeys((default if default == "eager" else "sdpa", "eager")):
                with self.host.attention(implementation):
                    for found, start in (
                        (masked, place.stop),
                        (evicted, len(ids) - len(self.questions[row])),
                    ):
                        error = max(error, _gap(found[row], stock.full_forward(self.model, ids, place, start)[-1]))
        return self._gate("oracle", error, "mask and evict against a stock 4D mask; deleted against a clean re-encode")

    def swap(self) -> Gate:
        if not self.host.layout.attention_layers:
            return Gate(name="swap", dtype=self.dtype, passed=True, detail="does not apply: there are no KV rows")
        state = builtin.mask(self.reading)
        swapped = state.take(range(len(state)))
        for kv in swapped.kv.values():
            hidden = (kv.positions >= kv.hidden[:, :1]) & (kv.positions < kv.hidden[:, 1:])
            for tensor in (kv.keys, kv.values):
                tensor.copy_(torch.where(hidden[:, None, :, None], 1 - 3 * tensor, tensor))
        # The same calls on both sides, so the fp32 tolerance holds in any dtype.
        error = _gap(self._ask(swapped), self._ask(state))
        return self._gate("swap", error, "hidden KV rows overwritten", FLOAT32_TOLERANCE)

    def carry(self) -> Gate:
        if not self.host.layout.linear:
            return Gate(name="carry", dtype=self.dtype, passed=True, detail="does not apply: there is no linear state")
        kept = self.reading.visible
        lost = replace(kept, linear={slot: torch.zeros_like(tensor) for slot, tensor in kept.linear.items()})
        # Two tokens: a convolution alone forgets within three or four.
        rows = [question[:2] for question in self.questions]
        at_once = [self.reader.ask(state, rows)[1].float().cpu() for state in (kept, lost)]
        stepped = [self._steps(state, rows)[:, -1] for state in (kept, lost)]
        effect, needed = min(_gap(*at_once), _gap(*stepped)), max(3 * self.tolerance, 0.01)
        detail = f"zeroing the linear state moves logits by {effect:.3g}; at least {needed:.3g} is needed"
        gate = self._gate("carry", max(map(_gap, at_once, stepped)), detail)
        return gate.model_copy(update={"passed": gate.passed and effect >= needed})

    def run(self) -> list[Gate]:
        return [self.no_op(), self.continuation(), self.oracle(), self.swap(), self.carry()]
