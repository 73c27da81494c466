"""Faster forwards that might stand in for a module's own, proposed from its parts and never from its name."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any, Protocol

import torch
from torch import Tensor

from vestige.backends.transformers.kernels.delta import DeltaKernel, DeltaLayer

DELTA_RULE, NORM, SWIGLU = "gated delta rule", "RMS norm", "SwiGLU"
_DELTA_PARTS = ("conv1d", "A_log", "dt_bias", "norm", "out_proj", "layer_idx")
_DELTA_SIZES = ("num_k_heads", "num_v_heads", "head_k_dim", "head_v_dim")
_APART = ("in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b")
_INTERLEAVED = ("in_proj_qkvz", "in_proj_ba", "fix_query_key_value_ordering")


class LinearStates(Protocol):
    """The linear state of the call that is running."""

    def advance(self, index: int, kernel: DeltaKernel, mixed: Tensor, decay: Tensor, strength: Tensor) -> Tensor:
        """Run `kernel` on the state of layer `index`."""


@dataclass(frozen=True)
class StandIn:
    operation: str
    forward: Callable[..., Tensor]
    input_sizes: tuple[int, ...]
    """The last dimension of each argument."""


def _has(module: Any, names: tuple[str, ...]) -> bool:
    return all(hasattr(module, name) for name in names)


def _arguments(module: Any) -> int:
    return len(inspect.signature(module.forward).parameters)


def _normed(ops: ModuleType, module: Any, offset: float, epsilon: float, *args: Tensor, **kwargs: Tensor) -> Any:
    hidden, *gate = *args, *kwargs.values()
    if hidden.dtype != module.weight.dtype:  # Norms differ in which of the two dtypes they return.
        return type(module).forward(module, hidden, *gate)
    return ops.rms_norm(hidden, module.weight, offset, epsilon, *gate)


def norms(module: Any, ops: ModuleType, *, is_gated: bool) -> Iterator[StandIn]:
    epsilon = getattr(module, "eps", getattr(module, "variance_epsilon", None))
    has_one_weight = [(name, weight.ndim) for name, weight in module.named_parameters()] == [("weight", 1)]
    if isinstance(epsilon, float) and has_one_weight and _arguments(module) == 1 + is_gated:
        for offset in (0.0, 1.0):
            yield StandIn(NORM, partial(_normed, ops, module, offset, epsilon), (len(module.weight),) * (1 + is_gated))


def _feed_forward(ops: ModuleType, module: Any, *args: Tensor, **kwargs: Tensor) -> Any:
    (hidden,) = *args, *kwargs.values()
    return module.down_proj(ops.swiglu(module.gate_proj(hidden), module.up_proj(hidden)))


def feed_forwards(module: Any, ops: ModuleType) -> Iterator[StandIn]:
    parts = dict(module.named_children())
    activation = parts.pop("act_fn", None)
    if parts.keys() == {"gate_proj", "up_proj", "down_proj"} and activation and _arguments(module) == 1:
        # Through the whole module, GELU would pass for SiLU within the rounding of 16 bits.
        points = torch.linspace(-4, 4, 9)
        if torch.allclose(activation(points.clone()), points * points.sigmoid(), atol=1e-5):
            yield StandIn(SWIGLU, partial(_feed_forward, ops, module), (module.gate_proj.in_features,))


def _projected(module: Any, hidden: Tensor) -> tuple[Tensor, ...]:
    """Queries, keys and values side by side; the output's gate; and each head's decay and write strength."""
    if hasattr(module, "in_proj_qkv"):
        return tuple(getattr(module, name)(hidden) for name in _APART)
    *mixed, gate, strength, decay = module.fix_query_key_value_ordering(
        module.in_proj_qkvz(hidden), module.in_proj_ba(hidden)
    )
    return torch.cat([part.flatten(2) for part in mixed], 2), gate.flatten(2), decay, strength


def _delta_forward(
    module: Any,
    kernel: DeltaKernel,
    running: Callable[[], LinearStates],
    hidden_states: Tensor,
    *args: Any,
    **kwargs: Any,
) -> Any:
    mixed, gate, decay, strength = _projected(module, hidden_states)
    read = running().advance(module.layer_idx, kernel, mixed, decay, strength)
    normed = module.norm(read.reshape(-1, kernel.layer.value_size), gate.reshape(-1, kernel.layer.value_size))
    return module.out_proj(normed.view(gate.shape))


def is_delta_layer(module: Any) -> bool:
    has_projections = _has(module, _APART) or _has(module, _INTERLEAVED)
    return has_projections and _has(module, _DELTA_PARTS + _DELTA_SIZES) and module.conv1d.bias is None


def delta_layers(module: Any, ops: ModuleType, running: Callable[[], LinearStates]) -> Iterator[StandIn]:
    sizes = (getattr(module, name) for name in _DELTA_SIZES)
    layer = DeltaLayer(module.conv1d.weight[:, 0], module.A_log, module.dt_bias, *sizes)
    if ops.fits(layer):
        forward = partial(_delta_forward, module, DeltaKernel(ops, layer), running)
        yield StandIn(DELTA_RULE, forward, (module.out_proj.out_features,))
