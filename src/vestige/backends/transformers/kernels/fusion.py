"""Chooses the faster operations for a model, and puts them in place for the length of one forward call."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from vestige.backends.transformers.kernels import pointwise, stand_ins, torch_ops
from vestige.backends.transformers.kernels.delta import DeltaKernel, DeltaState, Sequences
from vestige.backends.transformers.kernels.entries import SHORTEST_SPLIT, Entries, plain_attention
from vestige.backends.transformers.kernels.graphs import PiecewiseGraphs
from vestige.backends.transformers.kernels.stand_ins import LinearStates, StandIn
from vestige.backends.transformers.model.loaded import LoadedModel
from vestige.core.state import Slot

HeadShape = tuple[int, int, int]
"""An attention layer's heads, KV heads and head size."""


def runs_triton(device: torch.device) -> bool:
    return device.type == "cuda" and find_spec("triton") is not None


class InPlace:
    """The linear state of one context, in tensors that some cache holds."""

    def __init__(self, tensors: dict[Slot, Tensor]) -> None:
        self.tensors, self.sequences = tensors, Sequences()

    def advance(self, index: int, kernel: DeltaKernel, mixed: Tensor, decay: Tensor, strength: Tensor) -> Tensor:
        state = DeltaState(self.tensors[Slot(index, "conv")], self.tensors[Slot(index, "recurrent")], self.sequences)
        return kernel(mixed, decay, strength, state)


class Fusion:
    """Each operation is first tried against the module's own forward. One that differs or fails is not used."""

    def __init__(self, loaded: LoadedModel) -> None:
        self.loaded = loaded
        self.states: LinearStates
        self.forwards: dict[nn.Module, Callable[..., Tensor]] = {}
        self.attention: Callable[..., Tensor] | None = None
        self.graphs: PiecewiseGraphs | None = None
        self.operations: dict[str, str] = {}
        """Those in use, and what runs each."""
        self.takes_padding = False
        """Whether every linear layer can be told where a sequence ends."""

    def _kernels(self, name: str) -> list[ModuleType]:
        return [import_module(f"{__package__}.triton_{name}")] if runs_triton(self.loaded.device) else []

    def _on_device(self) -> Any:
        """Triton launches on the current device."""
        return torch.cuda.device(self.loaded.device) if self.loaded.device.type == "cuda" else nullcontext()

    def _proposals(self, module: Any, *, is_gated: bool) -> Iterator[tuple[ModuleType, StandIn]]:
        if stand_ins.is_delta_layer(module):
            slots = [slot.kind for slot in self.loaded.layout.linear if slot.layer == module.layer_idx]
            for ops in (*self._kernels("delta"), torch_ops) if slots == ["conv", "recurrent"] else ():
                yield from ((ops, one) for one in stand_ins.delta_layers(module, ops, lambda: self.states))
            return
        for ops in (*self._kernels("pointwise"), pointwise):
            found = (*stand_ins.norms(module, ops, is_gated=is_gated), *stand_ins.feed_forwards(module, ops))
            yield from ((ops, one) for one in found)

    @torch.no_grad()
    def find(self) -> None:
        modules = list(self.loaded.model.modules())
        gated = {module.norm for module in modules if stand_ins.is_delta_layer(module)}
        agrees: dict[object, bool] = {}
        fused_layers = set()
        for module in filter(_is_replaceable, modules):
            for rank, (ops, stand_in) in enumerate(self._proposals(module, is_gated=module in gated)):
                kind = (rank, _settings_of(module), stand_in.input_sizes)
                if kind not in agrees:
                    agrees[kind] = self._agrees(module, stand_in)
                if agrees[kind]:
                    self.forwards[module] = stand_in.forward
                    self.operations[stand_in.operation] = "Triton" if "triton" in ops.__name__ else "torch"
                    if stand_in.operation == stand_ins.DELTA_RULE:
                        fused_layers.add(module.layer_idx)
                    break
        layout = self.loaded.layout
        self.takes_padding = bool(fused_layers) and fused_layers == set(layout.linear_layers) and not layout.indexers

    def _agrees(self, module: Any, stand_in: StandIn) -> bool:
        self.states = InPlace(self.loaded.layout.blank())
        inputs = [self._sample(1, 7, size) for size in stand_in.input_sizes]
        # Uneven along both axes, so that a mean that is subtracted, a norm by groups or a clamp shows.
        inputs[0] = (inputs[0] + 0.5) * torch.linspace(0.2, 2, inputs[0].shape[2]).to(inputs[0])
        inputs[0][:, -1] *= 8
        try:
            with self._on_device():
                return _is_close(stand_in.forward(*inputs), module(*inputs))
        except Exception:  # Triton has no one class for a missing compiler or a card that is too old.
            return False
        finally:
            del self.states

    def _sample(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(
            self.loaded.device, self.loaded.dtype
        )

    def find_attention(self, shapes: set[HeadShape]) -> None:
        """For a model whose attention layers are all plain, and have these shapes."""
        devices = {weight.device for weight in self.loaded.model.parameters()}
        for ops in self._kernels("attention") if shapes and len(devices) == 1 else ():
            if all(ops.fits(shape[2]) and self._attention_agrees(ops.attention, shape) for shape in shapes):
                self.attention, self.operations["attention"] = ops.attention, "Triton"

    def _attention_agrees(self, attention: Callable[..., Tensor], shape: HeadShape) -> bool:
        """The gates' contexts are too short to be split, so a long one is tried here."""
        (heads, kv_heads, size), long = shape, 2 * SHORTEST_SPLIT
        entries = self._sample(2, 1, kv_heads, long, size)

        def agrees(tokens: int, width: int, window: int) -> bool:
            positions = torch.arange(width, device=self.loaded.device)[None]
            keys, values = entries[:, :, :, :width]
            past, query = Entries(keys, values, positions, positions + window), self._sample(1, heads, tokens, size)
            arguments = (query, positions[:, -tokens:], past, positions[0, :1], None, size**-0.5)
            return _is_close(attention(*arguments), plain_attention(*arguments))

        try:
            with self._on_device():
                return agrees(20, 20, 9) and agrees(1, long, 1500) and agrees(20, long, 1500)
        except Exception:
            return False

    @contextmanager
    def active(self, states: LinearStates) -> Iterator[None]:
        """For one forward call."""
        self.states = states
        for module, forward in self.forwards.items():
            vars(module)["forward"] = forward
        try:
            with self._on_device():
                yield
        finally:
            del self.states
            for module in self.forwards:
                del vars(module)["forward"]


def _is_replaceable(module: nn.Module) -> bool:
    """Hooks would be skipped, and offloaded weights are not there until a hook fetches them."""
    return "forward" not in vars(module) and not any(
        "forward" in vars(one) or one._forward_hooks or one._forward_pre_hooks for one in module.children()
    )


def _settings_of(module: nn.Module) -> object:
    """Modules that agree in this compute alike, so one trial stands for them all."""
    plain = {name: value for name, value in vars(module).items() if isinstance(value, str | int | float)}
    plain.pop("layer_idx", None)
    return type(module), repr(plain)


def _is_close(found: Tensor, expected: Tensor) -> bool:
    """Token by token."""
    tolerance = max(1e-3, 4 * torch.finfo(expected.dtype).eps)
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return False
    error, size = (one.float().flatten(2).norm(dim=2) for one in (found - expected, expected))
    return bool(((error <= tolerance * size) & (size > 0)).all())
