"""Rows for the `reader` probe: the redacted state itself, in few enough numbers to store."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from vestige.engine.state import NEVER, State
from vestige.probes.panel import Panel, finite
from vestige.runs.records import Row

WIDTH = 1024


def _sketch(state: State) -> Tensor:
    """Random signs and sums keep inner products. Each tensor, and each head in it, gets the same weight."""
    parts = [
        tensor.flatten(2) if slot.kind == "recurrent" else tensor.flatten(1)[:, None]
        for slot, tensor in state.linear.items()
    ]
    for kv in state.kv.values():
        held = (kv.positions != NEVER)[:, None, :, None]
        parts += [(tensor.float() * held).sum(2) for tensor in (kv.keys, kv.values)]
    total = torch.zeros(len(state), WIDTH)
    for index, part in enumerate(parts):
        flat = torch.nn.functional.normalize(part.float(), dim=2).flatten(1)
        flat = pad(flat, (0, -flat.shape[1] % WIDTH))
        signs = torch.randint(2, flat.shape[1:], generator=torch.Generator().manual_seed(index)) * 2 - 1
        total += (flat * signs.to(flat.device)).view(len(state), -1, WIDTH).sum(1).cpu()
    return total


def sketches(panel: Panel, arm: str, twins: State) -> Iterator[Row]:
    both = torch.stack([_sketch(panel.arms[arm]), _sketch(twins)], 1).double().round(decimals=4).tolist()
    for trial, pair in zip(panel.trials, both, strict=True):
        item = trial.item
        if item.kind in ("text", "choice"):  # Generated codes and records share no classes between items.
            features = [finite(values) for values in pair]
            yield panel.row((arm, trial), "reader", features=features, twin=item.candidates[item.twin])
