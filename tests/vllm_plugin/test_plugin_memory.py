"""Blocks are found in each way that vLLM lays out a cache."""

import pytest
import torch
from vestige_vllm.memory import CacheMemory

BLOCKS = 6


def by_layer(pages):
    """A layer holds all its blocks. Gives the block that owns each byte, and each page's start and stride."""
    owners = torch.cat([torch.arange(BLOCKS).repeat_interleave(page) for page in pages])
    return owners, [(BLOCKS * sum(pages[:at]), page) for at, page in enumerate(pages)]


def interleaved(pages):
    owners = torch.arange(BLOCKS).repeat_interleave(sum(pages))
    return owners, [(sum(pages[:at]), sum(pages)) for at in range(len(pages))]


@pytest.mark.parametrize("layout", [by_layer, interleaved])
@pytest.mark.parametrize("pages", [(64, 64, 64), (64, 20, 128), (12,)])
def test_every_byte_of_a_block_is_zeroed_and_no_other(layout, pages):
    owners, places = layout(pages)
    raw = torch.full(owners.shape, 7, dtype=torch.int8)
    padded = [raw.as_strided((BLOCKS, 1, 8), (stride, 8, 1), start).view(torch.float16) for start, stride in places]
    memory = CacheMemory([*padded, padded[0].view(torch.int8)], BLOCKS, interleaved=layout is interleaved)
    before = memory.digest()
    memory.zero([1, 5])
    assert torch.equal(raw == 0, (owners == 1) | (owners == 5))
    assert memory.digest() != before and len(memory.block_digests()) == 1


def test_a_block_that_kernels_take_in_parts_is_zeroed_whole_in_each_allocation():
    layers = [torch.ones(BLOCKS * 4, 2, 3) for _ in range(2)]
    CacheMemory(layers, BLOCKS, interleaved=False).zero([2])
    assert all((layer.flatten(1).sum(1) == 0).nonzero().flatten().tolist() == [8, 9, 10, 11] for layer in layers)


RAW = torch.ones(BLOCKS * 64, dtype=torch.int8)


@pytest.mark.parametrize(
    "layers",
    [
        [],
        [RAW.view(2, BLOCKS, 32).transpose(0, 1)],
        [RAW.view(BLOCKS, 64), RAW[: BLOCKS * 32].view(BLOCKS, 32)],
        [RAW.view(8, 48)],
    ],
    ids=["none", "split by head", "two page sizes in one place", "another number of blocks"],
)
def test_a_cache_that_does_not_divide_into_blocks_is_refused(layers):
    with pytest.raises(ValueError):
        CacheMemory(layers, BLOCKS, interleaved=False)
