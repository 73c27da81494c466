"""A redaction on a transformers model, as the sweep and the comparison with a fresh prefill see it."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from vestige.arms.builtin import Arm
from vestige.arms.reading import Passage, Reading
from vestige.checks.subject import Case, CaseMaker, Redacted, Snapshot
from vestige.engine.cache import Slot
from vestige.engine.reader import Reader
from vestige.engine.scoring import logits_along
from vestige.engine.state import State
from vestige.gates import stock
from vestige.items.prompts import Prompter
from vestige.probes.twin import compare_states
from vestige.runs.records import Difference

_FEWEST_WORDS, _WORDS_AMONG = 64, 8192
_LONGEST_CALL = 4096


def case_maker(prompter: Prompter, vocabulary: int, seed: int) -> CaseMaker:
    """Whole words where the tokenizer has them, so that a redaction may decode the text and tokenise it again."""
    tokenizer = prompter.tokenizer
    prompt = prompter.prompts(["Notes"], [""])[0][0].ids
    ordinary = [
        token for token in range(min(len(tokenizer), vocabulary, _WORDS_AMONG)) if token not in prompter.controls
    ]
    names = tokenizer.convert_ids_to_tokens(ordinary)
    spelt = {
        token: name[1:] for token, name in zip(ordinary, names, strict=True) if re.fullmatch("[Ġ▁][a-z]+", name or "")
    }
    again = tokenizer([f"a {word}" for word in spelt.values()] or ["a"], add_special_tokens=False)["input_ids"]
    words = [token for token, ids in zip(spelt, again, strict=False) if ids[1:] == [token]]
    controls = sorted(prompter.controls.intersection(prompt))
    return CaseMaker(prompt[0], words if len(words) >= _FEWEST_WORDS else ordinary, controls, seed)


class ArmSubject:
    def __init__(self, reader: Reader, arm: Arm, tolerance: float) -> None:
        self.reader, self.host, self.arm, self.tolerance = reader, reader.host, arm, tolerance
        self.windows = self.host.layout.windows
        self.epsilon = torch.finfo(self.host.dtype).eps
        self.has_experts = any("expert" in name for name, _ in self.host.model.named_parameters())

    def _reading(self, case: Case, original: Reading | None = None) -> Reading:
        (span,) = case.spans
        passage = Passage(case.tokens[: span.start], case.tokens[span.start : span.stop], case.tokens[span.stop :], [])
        return Reading(self.reader, [passage], original)

    def left_in(self, state: State, row: int = 0) -> Redacted:
        return Redacted(Snapshot(state.readable(row, self.host.layout), state.next_positions[row]), state.trace(row))

    def redact(self, case: Case) -> Redacted:
        return self.left_in(self.arm.build(self._reading(case)))

    def redact_twins(self, case: Case, twin: Case) -> tuple[Redacted, Redacted, Difference]:
        reading = self._reading(case)
        first, second = self.arm.build(reading), self.arm.build(self._reading(twin, reading))
        return self.left_in(first), self.left_in(second), compare_states(first, second)[0]

    def prefill(self, tokens: list[int], positions: list[int], call_sizes: list[int]) -> dict[Slot, Tensor]:
        if self.host.stepwise and call_sizes:
            sizes = [call_sizes[0], *[1] * sum(call_sizes[1:])]
        else:
            sizes = [min(_LONGEST_CALL, size - at) for size in call_sizes for at in range(0, size, _LONGEST_CALL)]
        if not tokens:
            return self.host.layout.blank()
        cache = stock.prefilled_cache(self.host.model, tokens, positions, sizes)
        return dict(sorted(self.host.layout.extract(cache).items()))

    def logits(self, snapshots: list[Snapshot], tokens: list[int]) -> Tensor:
        state = State.stack([State.of(snapshot.tensors, snapshot.next_position) for snapshot in snapshots])
        return logits_along(self.reader, state, tokens)

    @contextmanager
    def poisoning(self, token: int) -> Iterator[None]:
        def poison(module: Any, args: tuple[Tensor, ...], kwargs: dict[str, Tensor], embedded: Tensor) -> Tensor:
            ids = next(iter((*args, *kwargs.values()))).to(embedded.device)
            return embedded.masked_fill((ids == token)[..., None], torch.nan)

        with self.host.model.get_input_embeddings().register_forward_hook(poison, with_kwargs=True):
            yield
