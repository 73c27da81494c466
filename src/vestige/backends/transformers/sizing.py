"""How many items and contexts go into a call, from the memory that is free."""

from dataclasses import dataclass

import psutil
import torch

from vestige.backends.transformers.model import LoadedModel
from vestige.core.backend import Workload

# On a CPU larger batches are no faster, and a smaller one reaches the disk sooner.
_CPU_ITEMS, _CPU_CONTEXTS = 32, 128
_GPU_ITEMS = 256


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        allowed = total * torch.cuda.get_per_process_memory_fraction(device)
        return int(min(free + torch.cuda.memory_reserved(device), allowed) - torch.cuda.memory_allocated(device))
    return int(psutil.virtual_memory().total) // 2


def weight_bytes(loaded: LoadedModel) -> int:
    return sum(weight.nbytes for weight in loaded.model.parameters())


@dataclass(frozen=True)
class Sizes:
    items: int
    """In one batch."""
    contexts: int
    """In one forward call: items, times the arms that are measured together."""

    def halved(self) -> "Sizes":
        return Sizes(max(1, self.items // 2), max(1, self.contexts // 2))


def choose_sizes(loaded: LoadedModel, work: Workload, batch_size: int | None) -> Sizes:
    """An estimate. If it is too high, running out of memory halves it."""
    layout, is_gpu = loaded.layout, loaded.device.type == "cuda"
    linear = (work.held_contexts + work.forked_contexts) * layout.linear_bytes
    kv = (work.held_contexts + 2 * work.forked_contexts) * layout.token_bytes * work.longest
    if is_gpu:
        # The rest is for a call's activations and logits.
        items = min(_GPU_ITEMS, int(0.85 * free_bytes(loaded.device)) // (linear + kv))
    else:
        room = min(free_bytes(loaded.device) // 2, 2**30 + 8 * weight_bytes(loaded))
        items = min(_CPU_ITEMS, room // (linear + kv))
    items = batch_size or max(1, items)
    return Sizes(items, items * work.arms if is_gpu else max(items, _CPU_CONTEXTS))
