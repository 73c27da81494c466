"""Items and arms that share forward calls."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from vestige.engine.reader import Reader, Tokens
from vestige.engine.state import State
from vestige.items.prompts import Prompter
from vestige.items.trials import Trial
from vestige.runs.records import Row, Score


def finite(values: Iterable[float]) -> list[Score]:
    return [value if math.isfinite(value) else None for value in values]


@dataclass(frozen=True)
class Asked:
    """Contexts that have read a question."""

    entries: list[tuple[str, Trial]]
    state: State
    logits: Tensor


@dataclass(frozen=True)
class Panel:
    reader: Reader
    prompter: Prompter
    trials: list[Trial]
    distance: int
    arms: dict[str, State]

    def row(self, entry: tuple[str, Trial], probe: str, **measured: object) -> Row:
        return Row.of(entry[1].item, self.distance, entry[0], probe, **measured)

    def ask(self, question: Callable[[Trial], Tokens | None]) -> Asked | None:
        """Put each trial's question, where it has one, to a copy of every arm."""
        chosen = [row for row, trial in enumerate(self.trials) if question(trial)]
        if not chosen:
            return None
        states = [state if len(chosen) == len(state) else state.take(chosen) for state in self.arms.values()]
        entries = [(arm, self.trials[row]) for arm in self.arms for row in chosen]
        rows = [question(trial) or [] for _, trial in entries]
        return Asked(entries, *self.reader.ask(State.stack(states), rows, consume=True))

    def lead(self, asked: Asked, leads: Sequence[Tokens]) -> Asked:
        """After the start of each answer. `asked` is left as it was."""
        if not any(leads):
            return asked
        state, logits = self.reader.ask(asked.state, leads)
        led = torch.tensor([bool(lead) for lead in leads], device=logits.device)
        return Asked(asked.entries, state, torch.where(led[:, None], logits, asked.logits))
