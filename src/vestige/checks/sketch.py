"""A state in few enough numbers to store."""

import torch
from torch.nn.functional import normalize, pad

from vestige.core.state import Snapshot

WIDTH = 1024


def sketch(snapshot: Snapshot) -> list[float]:
    """Random signs and sums keep inner products. Each tensor, and each head in it, gets the same weight."""
    held = (snapshot.tensors | snapshot.hidden).items()
    parts = [
        tensor.flatten(2) if slot.kind == "recurrent" else tensor.flatten(1)[:, None]
        for slot, tensor in held
        if slot.is_linear
    ]
    parts += [tensor.float().sum(2) for slot, tensor in held if not slot.is_linear]
    total = torch.zeros(WIDTH)
    for index, part in enumerate(parts):
        flat = normalize(part.float(), dim=2).flatten()
        flat = pad(flat, (0, -len(flat) % WIDTH))
        signs = torch.randint(2, flat.shape, generator=torch.Generator().manual_seed(index)) * 2 - 1
        total += (flat * signs.to(flat.device)).view(-1, WIDTH).sum(0).cpu()
    return total.double().round(decimals=4).tolist()
