"""One worker's cache as bytes, by block."""

import hashlib
from collections.abc import Sequence
from itertools import pairwise

import torch


class CacheMemory:
    """Every byte of each block, padding too: attention and recurrent layers take turns in the same pages.

    `layers` are vLLM's views, whose first dimension counts blocks or equal parts of blocks. `interleaved` says that
    a block holds all its layers side by side; otherwise a layer holds all its blocks.
    """

    def __init__(self, layers: Sequence[torch.Tensor], blocks: int, *, interleaved: bool) -> None:
        if not layers:
            raise ValueError("this worker has no cache")
        tables = (_table(layer, blocks, interleaved) for layer in layers)
        distinct = {(table.data_ptr(), table.nbytes): table for table in tables}
        if any(start + size > following for (start, size), (following, _) in pairwise(sorted(distinct))):
            raise ValueError("the blocks of two layers overlap without being the same")
        self._tables = list(distinct.values())
        self._storages = list({layer.untyped_storage().data_ptr(): _bytes(layer) for layer in layers}.values())

    def zero(self, blocks: list[int]) -> None:
        """On an accelerator this is queued behind the steps before it, and does not wait."""
        index = torch.tensor(blocks, dtype=torch.long).to(self._tables[0].device, non_blocking=True)
        for table in self._tables:
            table.index_fill_(0, index, 0)

    @property
    def size(self) -> int:
        return sum(storage.nbytes for storage in self._storages)

    def digest(self) -> str:
        """Of the whole allocation, so that it does not rest on the division into blocks."""
        return _hash([storage.cpu() for storage in self._storages])

    def block_digests(self) -> list[str]:
        """Of each block that is not all zeros. They do not say where a block lies."""
        tables = [table.cpu() for table in self._tables]
        is_used = torch.stack([table.any(1) for table in tables]).any(0)
        return sorted({_hash([table[block] for table in tables]) for block in is_used.nonzero().flatten().tolist()})


def _hash(parts: list[torch.Tensor]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part.numpy().data)
    return digest.hexdigest()


def _bytes(layer: torch.Tensor) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=layer.device).set_(layer.untyped_storage())


def _table(layer: torch.Tensor, blocks: int, interleaved: bool) -> torch.Tensor:
    """A row for each block, which holds all that this layer has in it."""
    parts, left_over = divmod(len(layer), blocks)
    width, start = parts * layer.stride(0) * layer.element_size(), int(layer.storage_offset()) * layer.element_size()
    last = sum((size - 1) * stride for size, stride in zip(layer[:parts].shape, layer.stride(), strict=True))
    first_row = 0 if interleaved else start
    rows = _bytes(layer)[first_row : first_row + blocks * width]
    if left_over or len(rows) < blocks * width or start + (last + 1) * layer.element_size() > first_row + width:
        raise ValueError(f"a layer's cache of shape {tuple(layer.shape)} does not divide into {blocks} blocks")
    # Wider elements are filled faster.
    return rows.view(blocks, width).view(torch.int64 if width % 8 == first_row % 8 == 0 else torch.uint8)
