"""The hash that runs on a GPU tells apart large tensors that differ in one bit."""

import random
from types import SimpleNamespace

import pytest
import torch

from vestige.engine import storage

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def digests(tensor):
    return storage.remainder(SimpleNamespace(spare=tensor), []).digests


@pytest.mark.parametrize("size", [2**20, 2**22 + 2**20 + 3])
def test_one_bit_a_swap_or_a_length_changes_the_digest(size, monkeypatch):
    monkeypatch.setattr(storage, "_is_costly_to_fetch", lambda held: True)
    rng = random.Random(0)
    held = torch.randint(256, (size,), dtype=torch.uint8, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    before = digests(held)
    assert digests(held.clone()) == before
    for place, bit in [(0, 1), (3, 128), (size - 1, 128), *((rng.randrange(size), 2**bit) for bit in range(8))]:
        changed = held.clone()
        changed[place] ^= bit
        assert digests(changed) != before
    assert digests(torch.cat([held[4:8], held[:4], held[8:]])) != before
    assert digests(torch.cat([held, held.new_zeros(1)])) != before
