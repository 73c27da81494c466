"""How far apart two states are, in a way that rounding can be told from a fault."""

import math
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from vestige.core.state import Slot

_LARGEST = 1e30
_TINY = 1e-12


class Measure(NamedTuple):
    slot: Slot
    of: Literal["worst", "median"]
    """Among a layer's KV entries. One wrong token shows in the worst; the median ignores a rerouted one."""


def entry_errors(found: Tensor, expected: Tensor) -> Tensor:
    """Each KV entry's error, relative to its own size or a typical entry's, whichever is larger."""
    found, expected = (tensor[0].float().transpose(0, 1).flatten(1) for tensor in (found, expected))
    sizes = expected.norm(dim=1)
    errors: Tensor = (found - expected).norm(dim=1) / sizes.clamp(min=sizes.median() + _TINY)
    return errors.nan_to_num(_LARGEST, _LARGEST)


def relative_errors(found: dict[Slot, Tensor], expected: dict[Slot, Tensor]) -> dict[Measure, float]:
    """For the tensors that have the same shape in both."""
    errors = {}
    for slot, wanted in expected.items():
        if found[slot].shape != wanted.shape or not wanted.numel() or slot.kind == "bytes":
            continue
        if slot.is_linear:
            error = (found[slot].float() - wanted.float()).norm() / (wanted.float().norm() + _TINY)
            errors[Measure(slot, "worst")] = error.nan_to_num(_LARGEST, _LARGEST)
        else:
            each = entry_errors(found[slot], wanted)
            errors[Measure(slot, "worst")], errors[Measure(slot, "median")] = each.max(), each.median()
    # Fetched together: each wait for a GPU takes longer than the arithmetic.
    device = next((error.device for error in errors.values()), None)
    values = torch.stack([error.to(device) for error in errors.values()]).tolist() if errors else []
    return dict(zip(errors, values, strict=True))


def largest_gap(found: Tensor, expected: Tensor) -> float:
    return float((found.float() - expected.float()).abs().max().nan_to_num(_LARGEST, _LARGEST))


def drift(found: Tensor, expected: Tensor) -> float | None:
    """The mean KL divergence of [tokens, vocabulary] logits from `expected`, in nats. None if it is not finite."""
    device = found.device if found.is_cuda else "cpu"  # Apple's GPUs have no float64.
    log_found, log_expected = (logits.to(device).double().log_softmax(-1) for logits in (found, expected))
    terms = torch.where(log_expected == -math.inf, 0, log_expected.exp() * (log_expected - log_found))
    mean = float(terms.sum(-1).mean())
    return max(0.0, mean) if math.isfinite(mean) else None
