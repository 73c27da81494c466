"""Finds the modules that a faster operation can stand in for, by what they compute and not by their names."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from vestige.backends.transformers.fused import torch_ops
from vestige.backends.transformers.fused.delta import DeltaLayer, DeltaState
from vestige.backends.transformers.model import LoadedModel
from vestige.core.state import Slot

_DELTA_PARTS = ("in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "conv1d", "A_log", "dt_bias", "norm", "out_proj")
_DELTA_SIZES = ("num_k_heads", "num_v_heads", "head_k_dim", "head_v_dim")


class LinearStates(Protocol):
    """The linear state of the call that is running."""

    def in_place(self, layer: int) -> DeltaState: ...

    def written(self, slot: Slot) -> None: ...


class Fusion:
    def __init__(self, loaded: LoadedModel) -> None:
        self.loaded = loaded
        self.states: LinearStates
        self.forwards: dict[nn.Module, Callable[..., Tensor]] = {}
        self.names: list[str] = []
        """The operations in use."""

    @torch.no_grad()
    def find(self) -> None:
        """Each kind of module is tried once against its own forward, so one that only looks alike is left alone."""
        agrees: dict[type, bool] = {}
        for module in self.loaded.model.modules():
            # Hooks would be skipped, and offloaded weights are not there until a hook fetches them.
            is_hooked = any(
                "forward" in vars(one) or one._forward_hooks or one._forward_pre_hooks for one in module.children()
            )
            if is_hooked or "forward" in vars(module) or not self._is_gated_delta(module):
                continue
            forward = partial(self._gated_delta, module, self._delta_layer(module))
            if type(module) not in agrees:
                agrees[type(module)] = self._delta_agrees(module, forward)
            if agrees[type(module)]:
                self.forwards[module] = forward
        self.names = ["gated delta rule"] * bool(self.forwards)

    def _is_gated_delta(self, module: Any) -> bool:
        if not all(hasattr(module, name) for name in (*_DELTA_PARTS, *_DELTA_SIZES, "layer_idx")):
            return False
        slots = [slot for slot in self.loaded.layout.linear if slot.layer == module.layer_idx]
        return module.conv1d.bias is None and [slot.kind for slot in slots] == ["conv", "recurrent"]

    @staticmethod
    def _delta_layer(module: Any) -> DeltaLayer:
        return DeltaLayer(
            module.conv1d.weight[:, 0], module.A_log, module.dt_bias, *(getattr(module, name) for name in _DELTA_SIZES)
        )

    def _gated_delta(self, module: Any, layer: DeltaLayer, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        projected = (
            module.in_proj_qkv(hidden_states),
            module.in_proj_a(hidden_states),
            module.in_proj_b(hidden_states),
        )
        mixed = torch_ops.gated_delta(*projected, layer, self.states.in_place(module.layer_idx))
        self.states.written(Slot(module.layer_idx, "recurrent"))
        gate = module.in_proj_z(hidden_states)
        normed = module.norm(mixed.reshape(-1, layer.value_size), gate.view(-1, layer.value_size))
        output: Tensor = module.out_proj(normed.view_as(gate))
        return output

    def _delta_agrees(self, module: Any, forward: Callable[..., Tensor]) -> bool:
        weight, blank = module.conv1d.weight, self.loaded.layout.blank()
        hidden = _sample((1, 7, self.loaded.config.hidden_size), weight)
        self.states = _Alone(
            DeltaState(blank[Slot(module.layer_idx, "conv")], blank[Slot(module.layer_idx, "recurrent")], None, True)
        )
        try:
            return _is_close(forward(hidden), module(hidden))
        except (RuntimeError, TypeError):
            return False

    @contextmanager
    def active(self, states: LinearStates) -> Iterator[None]:
        """For one forward call."""
        self.states = states
        for module, forward in self.forwards.items():
            vars(module)["forward"] = forward
        try:
            yield
        finally:
            del self.states
            for module in self.forwards:
                del vars(module)["forward"]


class _Alone:
    def __init__(self, state: DeltaState) -> None:
        self.state = state

    def in_place(self, layer: int) -> DeltaState:
        return self.state

    def written(self, slot: Slot) -> None:
        pass


def _sample(shape: tuple[int, ...], like: Tensor) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(like.device, like.dtype)


def _is_close(found: Tensor, expected: Tensor) -> bool:
    tolerance = max(1e-3, 4 * torch.finfo(expected.dtype).eps)
    return found.shape == expected.shape and bool(
        (found - expected).float().norm() <= tolerance * expected.float().norm()
    )
