"""`vestige.diff`: where two caches differ."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from vestige.backends.transformers.model import cache as caches


@dataclass(frozen=True)
class CacheDifference:
    """One tensor, or one counter, that two caches do not share bit for bit."""

    layer: int
    kind: str
    """`keys`, `values`, `conv`, `recurrent` or `indexer`; or `length`, the count of tokens that some layers keep."""
    largest: float
    """The largest absolute difference. Infinite if the two cannot be subtracted, or if one has a NaN."""
    detail: str

    def __str__(self) -> str:
        return f"layer {self.layer}, {self.kind}: {self.detail}"


def _compare(first: Tensor | None, second: Tensor | None, *, is_linear: bool) -> tuple[float, str] | None:
    if first is None or second is None:
        present = second if first is None else first
        if present is None or not present.numel():
            return None
        return math.inf, f"only in the {'second' if first is None else 'first'} cache"
    if first.shape != second.shape:
        if not is_linear and first.ndim == second.ndim == 4 and first.shape[2] != second.shape[2]:
            return math.inf, f"{first.shape[2]} KV entries against {second.shape[2]}"
        return math.inf, f"shape {list(first.shape)} against {list(second.shape)}"

    first, second = first.detach().cpu(), second.detach().cpu()
    if first.dtype == second.dtype and torch.equal(
        *(one.flatten().contiguous().view(torch.uint8) for one in (first, second))
    ):
        return None
    gaps = (first.cpu().double() - second.cpu().double()).abs().nan_to_num(math.inf, math.inf)
    largest = float(gaps.max()) if gaps.numel() else 0.0
    detail = f"differs by up to {largest:.2g}"
    if first.dtype != second.dtype:
        detail = f"{first.dtype} against {second.dtype}, and {detail}"
    elif not largest:
        detail = "differs in the sign of a zero"
    elif not is_linear:
        entries = gaps.amax((0, 1, 3)).nonzero()[:, 0]
        detail += f", in {len(entries)} of {first.shape[2]} KV entries from entry {int(entries[0])} on"
    return largest, detail


def diff(cache: Any, other: Any) -> list[CacheDifference]:
    """Compare two transformers caches, or two `Context`s. The list is empty if they are bit-identical.

    It covers what the model reads, on any device, and not the storage behind a cropped view.
    """
    pair = [getattr(one, "cache", one) for one in (cache, other)]
    for one in pair:
        caches.require_cache(one)
    first, second = map(caches.tensors_of, pair)
    found = []
    for slot in sorted(first.keys() | second.keys()):
        if difference := _compare(first.get(slot), second.get(slot), is_linear=slot.is_linear):
            found.append(CacheDifference(slot.layer, f"{slot.kind}{slot.part or ''}", *difference))

    counts, other_counts = map(caches.counters_of, pair)
    for layer in counts.keys() & other_counts.keys():
        if gap := abs(counts[layer] - other_counts[layer]):
            found.append(CacheDifference(layer, "length", gap, f"{counts[layer]} tokens against {other_counts[layer]}"))
    return sorted(found, key=lambda difference: difference.layer)
