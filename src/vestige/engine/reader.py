"""Reads ragged rows of tokens into a batch of contexts, exactly and in few calls."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from vestige.engine import calls
from vestige.engine.host import Host
from vestige.engine.state import State
from vestige.errors import UnsupportedModelError

Tokens = Sequence[int]
# Bounds a call's attention mask, which has an entry for each query and key.
_MASK_ENTRIES_PER_TOKEN = 8192


def plan_steps(lengths: Sequence[int], longest: int) -> Iterator[tuple[int, list[int]]]:
    """Calls, as (tokens, rows), that read every row to its end with no padding.

    Padding would enter the linear state. All rows first read what they have in common; each later call
    at least halves the longest remainder.
    """
    left = list(lengths)
    first = True
    while distinct := sorted(set(left) - {0}):
        step = distinct[0] if first else next(count for count in distinct if 2 * count >= distinct[-1])
        rows = [row for row, count in enumerate(left) if count >= step]
        for done in range(0, step, longest):
            yield min(longest, step - done), rows
        for row in rows:
            left[row] -= step
        first = False


class Reader:
    def __init__(self, host: Host) -> None:
        self.host = host
        self.call_tokens = 8192 if host.device.type == "cuda" else 2048
        """The most tokens in one call. Lowered when memory runs out."""
        self.tokens_read = 0
        one = torch.zeros(1, 1, dtype=torch.long, device=host.device)
        try:
            _, trial = calls.extend(host, self.with_room(self.empty(1), 1), one, one, one[0], 1)
        except RuntimeError as error:
            name = type(host.model).__name__
            raise UnsupportedModelError(f"{name} does not run with the engine's attention: {error}") from error
        self.shares_kv = trial.keys_untouched

    def empty(self, rows: int) -> State:
        return State.of(self.host.layout.blank(rows), 0)

    def tensor(self, values: object) -> Tensor:
        return torch.tensor(values, dtype=torch.long, device=self.host.device)

    @staticmethod
    def with_room(state: State, columns: int) -> State:
        return replace(state, kv={layer: kv.widen(columns) for layer, kv in state.kv.items()})

    def budget(self, state: State) -> int:
        """The most tokens that one call may read on from `state`."""
        return min(self.call_tokens, self.call_tokens * _MASK_ENTRIES_PER_TOKEN // (state.width + 1))

    def read(self, state: State, rows: Sequence[Tokens]) -> State:
        """The contexts after each has read its row. `state` is left as it was."""
        return self.ask(state, rows)[0] if any(rows) else state

    def ask(self, state: State, rows: Sequence[Tokens], *, consume: bool = False) -> tuple[State, Tensor]:
        """As `read`, with the next token's logits. `consume` saves a copy and spoils `state`."""
        lengths = [len(row) for row in rows]
        fits = self.budget(state) // len(rows)
        # Linear layers work in chunks of 64 tokens and pad a shorter one.
        longest = 1 if self.host.stepwise else max(fits // 64 * 64, 64 if fits >= 16 else max(fits, 2))
        steps = list(plan_steps(lengths, longest))
        column = state.width
        linear = state.linear if consume else {slot: tensor.clone() for slot, tensor in state.linear.items()}
        grown = self.with_room(State(state.kv, linear, state.next_positions), sum(step for step, _ in steps))
        done = [0] * len(rows)
        last = torch.empty(0)
        for step, active in steps:
            ids = self.tensor([rows[row][done[row] : done[row] + step] for row in active])
            offsets = torch.arange(step, device=ids.device)
            starts = self.tensor([state.next_positions[row] + done[row] for row in active])
            subset = None if len(active) == len(rows) else self.tensor(active)
            logits, _ = calls.extend(
                self.host, grown, ids, starts[:, None] + offsets, column + offsets, column + step, subset
            )
            if not len(last):
                last = logits.new_full((len(rows), logits.shape[1]), torch.nan)
            last[slice(None) if subset is None else subset.to(last.device)] = logits
            column += step
            for row in active:
                done[row] += step
        self.tokens_read += sum(lengths)
        ends = tuple(start + length for start, length in zip(state.next_positions, lengths, strict=True))
        return replace(grown, next_positions=ends), last
