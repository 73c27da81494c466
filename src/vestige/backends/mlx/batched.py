"""The states that many guesses at a secret would leave, for the probes that read the cache."""

import copy
from itertools import groupby

import mlx.core as mx
from mlx.utils import tree_map
from torch import Tensor

from vestige.backends.mlx import cache as caches
from vestige.backends.mlx.arrays import to_torch
from vestige.backends.mlx.cache import Cache
from vestige.backends.mlx.model import LONGEST_CALL, LoadedModel
from vestige.core.state import Slot

_MOST_TEXTS = 32


def _repeated(start: Cache, count: int) -> Cache:
    cache = copy.deepcopy(start)
    for _, part in caches.parts(cache):
        part.state = tree_map(lambda one: mx.repeat(one, count, 0) if isinstance(one, mx.array) else one, part.state)
    return cache


def states_after(
    loaded: LoadedModel, start: Cache, texts: list[list[int]], depth: int | None
) -> list[dict[Slot, Tensor]]:
    """Only the layers below `depth` are evaluated, so mlx never computes the others."""
    states = []
    for length, group in groupby(texts, len):
        rests, together = list(group), max(1, min(_MOST_TEXTS, 2 * LONGEST_CALL // length))
        for first in range(0, len(rests), together):
            ids = mx.array(rests[first : first + together])
            cache = _repeated(start, len(ids))
            for column in range(0, length, LONGEST_CALL):
                loaded.call(ids[:, column : column + LONGEST_CALL], cache)
            arrays = {
                slot: one for slot, one in loaded.layout.extract(cache).items() if not depth or slot.layer < depth
            }
            mx.eval(list(arrays.values()))
            tensors = {slot: to_torch(array) for slot, array in arrays.items()}
            states += [{slot: one[index : index + 1] for slot, one in tensors.items()} for index in range(len(ids))]
    return states
