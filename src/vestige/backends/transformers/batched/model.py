"""Prefills a batch of contexts with token lists of different lengths, exactly and in few forward calls."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from vestige.backends.transformers.batched import calls
from vestige.backends.transformers.batched.capture import capture
from vestige.backends.transformers.batched.rotation import Rotations
from vestige.backends.transformers.batched.state import State
from vestige.backends.transformers.kernels.fusion import Fusion
from vestige.backends.transformers.kernels.graphs import can_capture
from vestige.backends.transformers.model import causes
from vestige.backends.transformers.model.loaded import LoadedModel, refusing
from vestige.backends.transformers.model.memory import sent_to
from vestige.core.backend import Tokens

# Bounds a call's attention mask, which has an element for each query and key.
_MASK_ELEMENTS_PER_TOKEN = 8192
_LINEAR_CHUNK = 64
"""Linear layers work in chunks of this many tokens, and pad a shorter one."""
_FUSED_CHUNK = 16
_CALL_COST = 512
"""What a forward call costs whatever its size, in tokens."""


def plan_calls(lengths: Sequence[int], longest: int) -> Iterator[tuple[int, list[int]]]:
    """Calls, as (tokens, contexts), that prefill each context to its length with no padding.

    Padding would enter the linear state. All contexts first read as many tokens as the shortest has; each later
    call at least halves the longest remainder.
    """
    left = list(lengths)
    is_first = True
    while distinct := sorted(set(left) - {0}):
        step = distinct[0] if is_first else next(count for count in distinct if 2 * count >= distinct[-1])
        contexts = [index for index, count in enumerate(left) if count >= step]
        for done in range(0, step, longest):
            yield min(longest, step - done), contexts
        for index in contexts:
            left[index] -= step
        is_first = False


def plan_padded_calls(lengths: Sequence[int], budget: int, call_cost: int) -> Iterator[tuple[int, list[int]]]:
    """As `plan_calls`, where a context may have fewer tokens left than a call reads.

    A call has at most `budget` tokens, of which no more are padding than one more call would cost: `call_cost`.
    """
    left = list(lengths)
    while contexts := [index for index, count in enumerate(left) if count > 0]:
        counts, fits = [left[index] for index in contexts], max(budget // len(contexts), 2)
        longest = fits if max(counts) <= fits or fits < _FUSED_CHUNK else fits // _FUSED_CHUNK * _FUSED_CHUNK
        steps = sorted({min(count, longest) for count in counts}, reverse=True)
        step = next(step for step in steps if sum(max(0, step - count) for count in counts) <= call_cost)
        yield step, contexts
        left = [count - step for count in left]


class BatchedModel:
    def __init__(self, loaded: LoadedModel, *, fuses: bool = True, captures: bool = True) -> None:
        self.loaded = loaded
        self.call_tokens = 8192 if loaded.device.type == "cuda" else 2048
        """The most tokens in one call. Lowered when memory runs out."""
        self.tokens_read = 0
        self.fusion = Fusion(loaded)
        if fuses:
            self.fusion.find()
        one = torch.zeros(1, 1, dtype=torch.long, device=loaded.device)
        with refusing(loaded.model, "with vestige's attention function", causes.own_positions):
            _, trial = calls.extend(self.fusion, self.with_room(self.empty(1), 1), one, one, one[0], 1)
        self.shares_kv = trial.keys_untouched
        if fuses and None not in trial.head_shapes:
            self.fusion.find_attention(set(filter(None, trial.head_shapes)))
        if captures and self.fusion.attention and can_capture(loaded.device):
            self.fusion.graphs = capture(self.fusion)

    @cached_property
    def rotations(self) -> Rotations:
        return Rotations(self.loaded)

    def empty(self, contexts: int, depth: int | None = None) -> State:
        """With a `depth`, only the layers below it. Calls on such a state stop there, and give no logits."""
        blank = {
            slot: tensor
            for slot, tensor in self.loaded.layout.blank(contexts).items()
            if slot.layer < (depth or math.inf)
        }
        return replace(State.of(blank, 0), is_shallow=depth is not None)

    def tensor(self, values: object) -> Tensor:
        return sent_to(self.loaded.device, values)

    @staticmethod
    def with_room(state: State, columns: int, *, in_place: bool = False) -> State:
        """`in_place` lets go of each layer's old entries in turn, so that they are never all held twice."""
        entries = state.kv if in_place else dict(state.kv)
        for layer in entries:
            entries[layer] = entries[layer].widen(columns)
        return replace(state, kv=entries)

    def budget(self, state: State) -> int:
        """The most tokens that one call may read on from `state`."""
        if self.fusion.attention:
            return self.call_tokens
        return min(self.call_tokens, self.call_tokens * _MASK_ELEMENTS_PER_TOKEN // (state.width + 1))

    def _longest_call(self, state: State) -> int:
        if self.loaded.stepwise:
            return 1
        fits = self.budget(state) // len(state)
        return max(fits // _LINEAR_CHUNK, 1) * _LINEAR_CHUNK if fits >= 16 else max(fits, 2)

    def prefill(self, state: State, prompts: Sequence[Tokens], *, in_place: bool = False) -> State:
        """The contexts after each has read its prompt. `in_place` saves a copy, and `state` cannot be used again."""
        if not any(prompts):
            return state
        return self.prefill_with_logits(state, prompts, in_place=in_place, needs_logits=False)[0]

    def prefill_with_logits(
        self, state: State, prompts: Sequence[Tokens], *, in_place: bool = False, needs_logits: bool = True
    ) -> tuple[State, Tensor]:
        """As `prefill`, with the next token's logits.

        Without `needs_logits` there are none, and a call may stop once the last layer's state is written.
        """
        lengths = [len(prompt) for prompt in prompts]
        planned = list(
            plan_padded_calls(lengths, self.budget(state), _CALL_COST)
            if self.fusion.takes_padding
            else plan_calls(lengths, self._longest_call(state))
        )
        linear = state.linear if in_place else {slot: tensor.clone() for slot, tensor in state.linear.items()}
        column, done, last = state.width, [0] * len(prompts), torch.empty(0)
        columns = sum(step for step, _ in planned)
        grown = self.with_room(replace(state, linear=linear, traces=(), logits=None), columns, in_place=in_place)

        for step, active in planned:
            parts = [list(prompts[index][done[index] : done[index] + step]) for index in active]
            # Padding repeats the last token, at its position, so that it has something to attend to.
            ids = self.tensor([part + part[-1:] * (step - len(part)) for part in parts])
            real = None if all(len(part) == step for part in parts) else self.tensor(list(map(len, parts)))
            offsets = torch.arange(step, device=ids.device)
            starts = self.tensor([state.next_positions[index] + done[index] for index in active])
            subset = None if len(active) == len(prompts) else self.tensor(active)
            positions = starts[:, None] + (offsets if real is None else offsets.minimum(real[:, None] - 1))
            logits, _ = calls.extend(
                self.fusion, grown, ids, positions, column + offsets, column + step, subset, real, needs_logits
            )
            if needs_logits:
                last = last if len(last) else logits.new_full((len(prompts), logits.shape[1]), torch.nan)
                last[slice(None) if subset is None else subset.to(last.device)] = logits
            column += step
            for index in active:
                done[index] += step

        self.tokens_read += sum(lengths)
        ends = tuple(start + length for start, length in zip(state.next_positions, lengths, strict=True))
        return replace(grown, next_positions=ends), last
