"""How much memory a device has, and how much the weights take."""

from typing import Any

import psutil
import torch
from torch import Tensor

from vestige.backends.transformers.model.weights import stored_tensors


def sent_to(device: torch.device, values: object) -> Tensor:
    """Whole numbers as a tensor. A plain copy to a GPU would wait for all the work that is queued there."""
    return torch.as_tensor(values, dtype=torch.long).to(device, non_blocking=device.type == "cuda")


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        allowed = total * torch.cuda.get_per_process_memory_fraction(device.index)
        return int(min(free + torch.cuda.memory_reserved(device), allowed) - torch.cuda.memory_allocated(device))
    if device.type == "mps":
        return int(torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory())
    return int(psutil.virtual_memory().total) // 2


def room_for_weights(device: torch.device) -> int:
    return int(psutil.virtual_memory().total) if device.type == "cpu" else free_bytes(device)


def weight_bytes(loaded: Any) -> int:
    return sum(part.nbytes for weight in loaded.model.parameters() for part in stored_tensors(weight))
