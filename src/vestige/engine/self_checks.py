"""The self-checks. An engine that lost the linear state would report "no leak", so it is checked before any data."""

import math
import random
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from vestige.core.backend import Contexts
from vestige.core.rendered import Passage
from vestige.core.state import Slot, Snapshot
from vestige.engine.embeddings import rounded_otherwise
from vestige.engine.runner import Runner
from vestige.store.records import SelfCheck

FLOAT32_TOLERANCE = 1e-3
MOST_FLOAT32_TOLERANCE = 0.03
NOISE_MARGIN = 3
_FLOAT32_NOISE_MARGIN = 10
"""Wider, as that noise is measured in one call, and leaves out what other calls and kernels add."""
_MOST_DRAWS = 5
_STEPS = 6
# Of different lengths on purpose, and longer than a linear layer's chunk of 64: prefix, span, tail, question.
_LENGTHS = ((21, 30, 17, 9), (26, 24, 12, 12))


def amplifies_rounding(runner: Runner, tolerance: float) -> bool:
    """Even in float32: by its choice of experts or of KV entries, or by its depth."""
    return runner.info.routes_tokens or tolerance > FLOAT32_TOLERANCE


def gaps(found: Tensor, expected: Tensor) -> Tensor:
    """The largest difference in each vector of logits."""
    return (found.float().cpu() - expected.float().cpu()).abs().nan_to_num(math.inf, math.inf).amax(-1).flatten()


class Draw:
    """One choice of text. Each check gives an error for each token that it compares, in the same order in any draw."""

    def __init__(self, runner: Runner, text: Sequence[int], seed: int) -> None:
        self.runner, self.engine = runner, runner.engine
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
        self.prefill = runner.prefill(self.passages)
        self.prompts = [one.tokens + question for one, question in zip(self.passages, self.questions, strict=True)]
        wholes = (prompt + answer for prompt, answer in zip(self.prompts, self.answers, strict=True))
        self.full_forwards = [self.engine.forward(ids).float().cpu() for ids in wholes]
        self.expected = torch.stack([logits[-_STEPS - 1 :] for logits in self.full_forwards])
        """[contexts, steps + 1, vocabulary]: after the question, and after each token of the answer."""

    def noise(self) -> Tensor:
        """What other calls and other rounding do to the engine's own logits, at each token after the prefix."""
        found = []
        for index, passage in enumerate(self.passages):
            (span,), cache, tokens = passage.spans, self.engine.empty(), self.prompts[index] + self.answers[index]
            with rounded_otherwise(self.engine):
                calls = pairwise((0, span.stop, len(tokens)))
                logits = [self.engine.extend(cache, tokens[start:stop], start, every=True) for start, stop in calls]
            found.append(gaps(torch.cat(logits), self.full_forwards[index])[span.start :])
        return torch.cat(found)

    def noise_without_a_cache(self) -> Tensor:
        """What other rounding alone does to the logits. No fault of the cache can add to it."""
        with rounded_otherwise(self.engine):
            found = self.engine.forward(self.prompts[0] + self.answers[0])
        return gaps(found, self.full_forwards[0])[self.passages[0].spans[0].start :]

    def logits(self, contexts: Contexts, prompts: list[list[int]] | None = None) -> Tensor:
        return self.runner.logits_of(self.runner.read(contexts, prompts or self.questions)).float().cpu()

    def no_op(self, count: int = len(_LENGTHS)) -> Tensor:
        rows = [row % len(_LENGTHS) for row in range(count)]
        return gaps(self.logits(self.runner.empty(count), [self.prompts[row] for row in rows]), self.expected[rows, 0])

    def continuation(self) -> Tensor:
        runner = self.runner
        asked = runner.read(self.prefill.visible(), self.questions)
        stepped = torch.cat([runner.logits_of(asked)[:, None].cpu(), runner.steps(asked, self.answers).cpu()], 1)
        # Growing prefixes of the answer as candidates: their differences are single tokens' scores.
        prefixes = [[answer[: count + 1] for count in range(_STEPS)] for answer in self.answers]
        sums = torch.tensor([reply.scores for reply in runner.score(asked, [[] for _ in prefixes], prefixes)])
        scored = sums.diff(prepend=torch.zeros(len(prefixes), 1))
        wanted = self.expected[:, :-1].log_softmax(-1).gather(2, torch.tensor(self.answers)[:, :, None])
        # A single score can be right by chance, so each step counts with its worst context.
        return torch.cat([gaps(stepped, self.expected), gaps(scored.T, wanted[:, :, 0].T), self._first_tokens()])

    def _first_tokens(self) -> Tensor:
        """Among a few KV entries, one too many stands out from the rounding. Among eighty it does not."""
        found = []
        for passage, expected in zip(self.passages, self.full_forwards, strict=True):
            first, *later = passage.tokens[:_STEPS]
            logits = self.runner.logits_along(self.runner.read(self.runner.empty(1), [[first]]), later)
            found.append(gaps(logits[0], expected[1:_STEPS]))
        # One entry may get little attention, so each token counts with its worst context.
        return torch.stack(found).amax(0)

    def against_a_mask(self, contexts: Contexts, *, from_the_span: bool) -> list[Tensor]:
        """Against the engine's own forward pass with the span masked, from its end on or from the question on."""
        # Where entries cannot be hidden, a window slides by entries and a mask's by positions. One token sees both.
        is_short = any(self.runner.info.windows.values()) and not self.runner.can_hide
        questions = [question[:1] if is_short else question for question in self.questions]
        errors: list[Tensor] = []
        for logits, passage, question in zip(self.logits(contexts, questions), self.passages, questions, strict=True):
            (span,) = passage.spans
            hidden_from = span.stop if from_the_span else len(passage.tokens)
            masked = self.engine.forward_hiding(passage.tokens + question, span, hidden_from, way=len(errors))
            errors += [] if masked is None else [gaps(logits, masked[-1])]
        return errors

    def holds_just_the_kept_entries(self, evicted: Contexts) -> bool:
        whole = [layer for layer, window in self.runner.info.windows.items() if not window]
        return all(
            self.runner.snapshot(evicted, index).tensors[Slot(layer, "keys")].shape[2] == sum(map(len, passage.kept))
            for index, passage in enumerate(self.passages)
            for layer in whole
        )

    def attention_errors(self) -> list[Tensor]:
        evicted = self.prefill.evicted()
        # In 16 bits one entry too many or too few is lost in the rounding, so they are also counted.
        counted = torch.tensor([0.0 if self.holds_just_the_kept_entries(evicted) else math.inf])
        return [counted, *self.against_a_mask(evicted, from_the_span=False)]

    def oracle(self) -> Tensor:
        clean = (one.without(*one.spans) + asked for one, asked in zip(self.passages, self.questions, strict=True))
        fresh = gaps(self.logits(self.prefill.deleted()), torch.stack([self.engine.forward(ids)[-1] for ids in clean]))
        return torch.cat([fresh, *(self.attention_errors() if self.runner.attention_layers else ())])

    def rebuilt(self, contexts: Contexts, change: Callable[[Slot, Tensor], Tensor], runner: Runner) -> Contexts:
        """From the tensors alone."""
        snapshots = (runner.snapshot(contexts, index) for index in range(len(self.passages)))
        changed = (
            Snapshot({slot: change(slot, tensor) for slot, tensor in one.tensors.items()}, one.next_position)
            for one in snapshots
        )
        return runner.joined(list(map(runner.of_snapshot, changed)))

    @cached_property
    def with_and_without_linear_state(self) -> tuple[list[Tensor], list[Tensor]]:
        """Logits after two tokens, prefilled and decoded. A convolution alone forgets within three or four."""
        kept = self.prefill.visible()
        lost = self.rebuilt(
            kept, lambda slot, tensor: torch.zeros_like(tensor) if slot.is_linear else tensor, self.runner
        )
        prompts = [question[:2] for question in self.questions]
        at_once = [self.logits(contexts, prompts) for contexts in (kept, lost)]
        return at_once, [self.runner.steps(contexts, prompts)[:, -1] for contexts in (kept, lost)]

    def carry(self) -> Tensor:
        return torch.cat(list(map(gaps, *self.with_and_without_linear_state)))


class SelfChecks:
    """They run on the paths that an audit takes, against the engine's forward pass without a cache."""

    kind_of_draw = Draw

    def __init__(self, runner: Runner, text: Sequence[int]) -> None:
        self.runner, self.text, self.dtype = runner, text, runner.info.dtype_name
        self.draws = [self.kind_of_draw(runner, text, 0)]
        self.is_coarse = runner.info.epsilon > torch.finfo(torch.float32).eps

    @cached_property
    def tolerance(self) -> float:
        """A multiple of what rounding does to the engine's own logits. In float32, most models get the lower bound.

        It is taken from a typical token: one that rounding sent to another expert would make room for any fault.
        """
        if not self.is_coarse:
            measured = _FLOAT32_NOISE_MARGIN * float(self.draws[0].noise_without_a_cache().median())
            return min(max(FLOAT32_TOLERANCE, measured), MOST_FLOAT32_TOLERANCE)
        last_bit = self.runner.info.epsilon * float(self.draws[0].expected.abs().max())
        return NOISE_MARGIN * max(last_bit, float(self.draws[0].noise().median()))

    def _check(
        self,
        name: str,
        check: Callable[[Any], Tensor],
        detail: str,
        limit: float | None = None,
        *,
        is_exact: bool = False,
    ) -> SelfCheck:
        """Rounding has long tails, and can flip a choice of experts or of KV entries. So where a token fails, other
        text of the same lengths is tried: a fault comes back at the same place, and bad luck does not.
        """
        limit, errors = self.tolerance if limit is None else limit, check(self.draws[0])
        may_be_chance = not is_exact and (self.is_coarse or amplifies_rounding(self.runner, self.tolerance))
        for seed in range(1, _MOST_DRAWS if may_be_chance else 1):
            if not limit < errors.max() < math.inf:
                break
            if seed == len(self.draws):
                self.draws.append(self.kind_of_draw(self.runner, self.text, seed))
            errors = torch.minimum(errors, check(self.draws[seed]))
        error = float(errors.max())
        error_shown, limit_shown = (value if math.isfinite(value) else None for value in (error, limit))
        passed = error <= limit < math.inf
        return SelfCheck(
            name=name, dtype=self.dtype, passed=passed, error=error_shown, tolerance=limit_shown, detail=detail
        )

    def no_op(self) -> SelfCheck:
        return self._check("no-op", lambda draw: draw.no_op(), "one call with a cache, against a forward pass without")

    def continuation(self) -> SelfCheck:
        detail = "segments, single steps and candidates, against one full forward"
        return self._check("continuation", Draw.continuation, detail)

    def oracle(self) -> SelfCheck:
        detail = "deleted against a fresh prefill" + "; evict against an attention mask" * bool(
            self.runner.attention_layers
        )
        return self._check("oracle", Draw.oracle, detail)

    def snapshot(self, audited: Runner) -> tuple[SelfCheck, float]:
        """With the audit's own cache, which may be quantised. Also gives the tolerance that such a cache needs."""

        def logits_of(draw: Draw, *, is_rebuilt: bool) -> Tensor:
            contexts = audited.prefill(draw.passages).visible()
            contexts = draw.rebuilt(contexts, lambda slot, tensor: tensor, audited) if is_rebuilt else contexts
            return audited.logits_of(audited.read(contexts, draw.questions))

        def errors(draw: Draw) -> Tensor:
            return gaps(logits_of(draw, is_rebuilt=True), logits_of(draw, is_rebuilt=False))

        limit, first = self.tolerance, self.draws[0]
        if audited.info.epsilon > self.runner.info.epsilon:
            cost = gaps(logits_of(first, is_rebuilt=False), first.expected[:, 0])
            limit = max(limit, NOISE_MARGIN * float(cost.max()))
        detail = "a cache rebuilt from the tensors that twins compare, against the cache itself"
        return self._check("snapshot", errors, detail, limit), limit

    def carry(self) -> SelfCheck:
        if not self.runner.linear_slots:
            return SelfCheck(
                name="carry", dtype=self.dtype, passed=True, detail="does not apply: there is no linear state"
            )
        effect = min(float(gaps(*pair).max()) for pair in self.draws[0].with_and_without_linear_state)
        needed = max(3 * self.tolerance, 0.01)
        detail = f"zeroing the linear state moves logits by {effect:.3g}; at least {needed:.3g} is needed"
        # Rounding moves a trained model further from a zeroed state than from a real one, which set the tolerance.
        check = self._check("carry", Draw.carry, detail, max(self.tolerance, effect / 10) if self.is_coarse else None)
        return check.model_copy(update={"passed": check.passed and effect >= needed})
