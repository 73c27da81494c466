"""The self-checks that the batched path needs beside those of every engine: its masks and its CUDA graphs."""

from typing import Any

import torch
from torch import Tensor

from vestige.backends.transformers.batched.state import NEVER, State, within
from vestige.engine.self_checks import FLOAT32_TOLERANCE, Draw, SelfChecks, gaps
from vestige.store.records import SelfCheck


class _BatchedDraw(Draw):
    runner: Any

    def no_op(self, count: int = 2) -> Tensor:
        # One call for each size of graph that holds a prompt, and one too large for all. Decode steps try the least.
        graphs = self.runner.batched.fusion.graphs
        counts = [size // len(self.prompts[0]) + 1 for size in graphs.sizes] if graphs else [count]
        return torch.cat(list(map(super().no_op, counts)))

    def holds_just_the_kept_entries(self, evicted: State) -> bool:
        kept = [[position for part in passage.kept for position in part] for passage in self.passages]
        return all([own[own != NEVER].tolist() for own in kv.positions] == kept for kv in evicted.kv.values())

    def against_a_mask(self, contexts: State, *, from_the_span: bool) -> list[Tensor]:
        # Past its budget, an indexer picks other entries once some are gone, which no mask can imitate.
        can_imitate = from_the_span or max(map(len, self.prompts)) <= self.runner.loaded.indexer_budget
        return super().against_a_mask(contexts, from_the_span=from_the_span) if can_imitate else []

    def attention_errors(self) -> list[Tensor]:
        return [*super().attention_errors(), *self.against_a_mask(self.prefill.masked(), from_the_span=True)]

    def swap(self) -> Tensor:
        state = self.prefill.masked()
        swapped = state.take(range(len(state)))
        spans = torch.tensor([[(span.start, span.stop) for span in passage.spans] for passage in self.passages])
        for layer, kv in swapped.kv.items():
            hidden = within(kv.positions, spans.to(kv.positions.device)).any(1)
            for tensor in (kv.keys, self.runner.loaded.layout.attended_values(layer, kv.values)):
                tensor.copy_(torch.where(hidden[:, None, :, None], 1 - 3 * tensor, tensor))
        return gaps(self.logits(swapped), self.logits(state))


class BatchedSelfChecks(SelfChecks):
    kind_of_draw = _BatchedDraw

    def swap(self) -> SelfCheck:
        if not self.runner.attention_layers:
            return SelfCheck(
                name="swap", dtype=self.dtype, passed=True, detail="does not apply: there are no KV entries"
            )
        # The same calls on both sides, so the float32 tolerance holds in any dtype.
        return self._check("swap", _BatchedDraw.swap, "hidden KV entries overwritten", FLOAT32_TOLERANCE, is_exact=True)

    def run(self) -> list[SelfCheck]:
        return [self.no_op(), self.continuation(), self.oracle(), self.swap(), self.carry()]
