"""What the attention kernel is given, and the plain attention that it must equal."""

from typing import NamedTuple

import torch
from torch import Tensor

SHORTEST_SPLIT = 1024
"""The kernel may split a context's entries into stretches of at least this many, and attend to them side by side."""


class Entries(NamedTuple):
    """KV entries. A query sees one if its position is at least the entry's, and below the entry's `until`."""

    keys: Tensor
    """[contexts, KV heads, entries, size]"""
    values: Tensor
    positions: Tensor
    """[contexts, entries]"""
    until: Tensor


def plain_attention(
    query: Tensor, at: Tensor, past: Entries, index: Tensor, own: Entries | None, scale: float
) -> Tensor:
    """Each sequence attends to the `past` of context `index`, and to its `own` new entries.

    `query` is [sequences, heads, tokens, size] and `at` its positions. Gives [sequences, tokens, heads, size].
    """
    seen = Entries(*(part[index] for part in past))
    if own is not None:
        seen = Entries(*(torch.cat(pair, axis) for *pair, axis in zip(seen, own, (2, 2, 1, 1), strict=True)))
    keys, values = (part.float().repeat_interleave(query.shape[1] // part.shape[1], 1) for part in seen[:2])
    visible = (seen.positions[:, None] <= at[:, :, None]) & (at[:, :, None] < seen.until[:, None])
    scores = (query.float() @ keys.mT * scale).masked_fill(~visible[:, None], -torch.inf)
    return (scores.softmax(-1) @ values).transpose(1, 2).to(query.dtype)
