"""The `twin` probe: does anything that remains depend on the span? It needs no skill from the model."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from vestige.engine.state import State
from vestige.probes.panel import Panel
from vestige.runs.records import Difference, FreshComparison, Row

VARIANTS = ("other", "scrambled", "repeat")
_UNLIKE = 1e30
"""Stands for the distance between tensors of different shapes, or with a NaN."""
_SAME = -1.0


def _distances(first: Tensor, second: Tensor) -> Tensor:
    """Each row's largest difference, or `_SAME` where the bits are equal. Bits, since 0.0 == -0.0."""
    if first.shape != second.shape:
        return torch.full((len(first),), _UNLIKE)
    if first is second or not first.numel():
        return torch.full((len(first),), _SAME)
    first, second = first.flatten(1).contiguous(), second.flatten(1).contiguous()
    same = (first.view(torch.uint8) == second.view(torch.uint8)).all(1)
    gap = (first - second).abs().amax(1).float().nan_to_num(_UNLIKE, _UNLIKE)
    return gap.masked_fill(same, _SAME).cpu()


def compare_states(first: State, second: State, logits: tuple[Tensor, Tensor] | None = None) -> list[Difference]:
    """For each context: every bit of the two states, and of their `logits` if those are given."""
    parts: dict[str, list[Tensor]] = {}
    for slot, tensor in first.linear.items():
        parts.setdefault(f"{slot.layer}/{slot.kind}", []).append(_distances(tensor, second.linear[slot]))
    for layer, kv in first.kv.items():
        other = vars(second.kv[layer])
        parts[f"{layer}/kv"] = [_distances(tensor, other[name]) for name, tensor in vars(kv).items()]
    largest = {name: torch.stack(found).amax(0).tolist() for name, found in parts.items()}
    differences = []
    for row, gap in enumerate(_distances(*logits).tolist() if logits else [_SAME] * len(first)):
        state = {name: found[row] for name, found in largest.items() if found[row] != _SAME}
        held = [(one.next_positions[row], one.trace(row).remainder) for one in (first, second)]
        storage = held[0] != held[1]
        identical = gap == _SAME and not state and not storage
        differences.append(Difference(identical=identical, logits=max(gap, 0), state=state, storage=storage))
    return differences


def twin(
    panel: Panel, arm: str, build: Callable[[str], State], fresh: Callable[[int], FreshComparison | None]
) -> Iterator[Row]:
    """One arm at a time and each twin in calls of its own: a row's last bits depend on its place and neighbours."""
    questions = [trial.question.tokens for trial in panel.trials]
    state = panel.arms[arm]
    logits = panel.reader.ask(state, questions)[1]
    held = [
        logits,
        *state.linear.values(),
        *(part for kv in state.kv.values() for part in (kv.keys, kv.values)),
    ]
    sound = torch.stack([tensor.isfinite().flatten(1).all(1).cpu() for tensor in held]).all(0).tolist()
    found = {}
    for variant in VARIANTS:
        other = build(variant)
        found[variant] = compare_states(state, other, (logits, panel.reader.ask(other, questions)[1]))
    for row, trial in enumerate(panel.trials):
        twins = {variant: differences[row] for variant, differences in found.items()}
        yield panel.row((arm, trial), "twin", twins=twins, finite=sound[row], fresh=fresh(row))
