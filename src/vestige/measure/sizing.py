"""How many items and contexts go into a call, from the memory that is free."""

import os
from dataclasses import dataclass

import torch

from vestige.arms.builtin import Arm
from vestige.engine.host import Host
from vestige.items.trials import Trial
from vestige.probes.search import BEAMS
from vestige.study.study import Study

# On a CPU larger batches are no faster, and a smaller one reaches the disk sooner.
_CPU_ITEMS, _CPU_ROWS = 32, 128
_GPU_ITEMS = 256


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        allowed = total * torch.cuda.get_per_process_memory_fraction(device)
        return int(min(free + torch.cuda.memory_reserved(device), allowed) - torch.cuda.memory_allocated(device))
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // 2


def weight_bytes(host: Host) -> int:
    return sum(weight.nbytes for weight in host.model.parameters())


@dataclass(frozen=True)
class Sizes:
    items: int
    rows: int

    def halved(self) -> "Sizes":
        return Sizes(max(1, self.items // 2), max(1, self.rows // 2))


def choose_sizes(host: Host, study: Study, arms: dict[str, Arm], trials: list[Trial]) -> Sizes:
    """An estimate. If it is too high, running out of memory halves it."""
    distance, layout = max(study.distances), host.layout
    has_tail = distance > 0 or any(trial.distractor for trial in trials)
    readings = 4 if "twin" in study.probes else 1 + bool({"reader", "membership"} & {*study.probes})
    held = 1 + readings * (1 + sum(has_tail or arm.copies for arm in arms.values()))
    asked = max(len(arms) * (1 + any(trial.question.lead for trial in trials)), 4 * BEAMS * ("search" in study.probes))
    kv = layout.token_bytes * max(trial.length(distance, study.max_new_tokens) for trial in trials)
    item = (held + asked) * layout.linear_bytes + (held + 2 * asked) * kv
    if host.device.type == "cuda":
        # The rest is for a call's activations and logits.
        items = min(_GPU_ITEMS, int(0.85 * free_bytes(host.device)) // item)
    else:
        items = min(_CPU_ITEMS, min(free_bytes(host.device) // 2, 2**30 + 8 * weight_bytes(host)) // item)
    items = study.batch_size or max(1, items)
    return Sizes(items, items * len(arms) if host.device.type == "cuda" else max(items, _CPU_ROWS))
