"""What a gated delta layer's kernels are given, and the plain recurrence that they must equal."""

from dataclasses import dataclass, field
from types import ModuleType

import torch
from torch import Tensor
from torch.nn import functional


@dataclass(frozen=True)
class DeltaLayer:
    """The layer's small parameters."""

    conv_weight: Tensor
    """[channels, taps]"""
    log_rate: Tensor
    time_bias: Tensor
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int


@dataclass
class Sequences:
    """The sequences of one forward call."""

    index: Tensor | None = None
    """The context of each; None if they are all there, in order."""
    lengths: Tensor | None = None
    """How many tokens of each are not padding; None if all."""
    writes: bool = True
    """Whether the state after the call is kept."""
    _filled: dict[torch.device, tuple[Tensor, Tensor]] = field(default_factory=dict)

    def on(self, device: torch.device, batch: int, tokens: int) -> tuple[Tensor, Tensor]:
        """`index` and `lengths`, written out."""
        if device not in self._filled:
            index = torch.arange(batch, device=device) if self.index is None else self.index.to(device)
            lengths = torch.full_like(index, tokens) if self.lengths is None else self.lengths.to(device)
            self._filled[device] = index, lengths
        return self._filled[device]


@dataclass(frozen=True)
class DeltaState:
    """A batch's state, which a kernel reads and updates where it lies."""

    conv: Tensor
    """[contexts, channels, taps]: the last inputs."""
    recurrent: Tensor
    """[contexts, value heads, key size, value size]"""
    sequences: Sequences
    needs_output: bool = True
    """False where the call ends at this layer. A kernel may then return anything."""


@dataclass(frozen=True)
class DeltaKernel:
    """A layer, and the module whose `gated_delta` runs it."""

    ops: ModuleType
    layer: DeltaLayer

    def __call__(self, mixed: Tensor, decay: Tensor, strength: Tensor, state: DeltaState) -> Tensor:
        read: Tensor = self.ops.gated_delta(mixed, decay, strength, self.layer, state)
        return read


def plain_gated_delta(mixed: Tensor, decay: Tensor, strength: Tensor, layer: DeltaLayer, state: DeltaState) -> Tensor:
    """One token at a time. `mixed` is [batch, tokens, channels], not yet convolved; the others are by head.

    The output at padding means nothing.
    """
    index, lengths = state.sequences.on(mixed.device, *mixed.shape[:2])
    conv, memory = state.conv[index].float(), state.recurrent[index].float()
    sizes = [layer.key_heads * layer.key_size] * 2 + [layer.value_heads * layer.value_size]
    outputs = []
    for token in range(mixed.shape[1]):
        conv = torch.cat([conv[:, :, 1:], mixed[:, token, :, None].float()], 2)
        query, key, value = functional.silu((conv * layer.conv_weight.float()).sum(2)).split(sizes, 1)
        query, key = (one.view(len(mixed), layer.key_heads, -1) for one in (query, key))
        query, key = (
            (one * (one.square().sum(2, keepdim=True) + 1e-6).rsqrt()).repeat_interleave(
                layer.value_heads // layer.key_heads, 1
            )
            for one in (query, key)
        )
        rate = layer.log_rate.float().exp() * functional.softplus(decay[:, token].float() + layer.time_bias.float())
        memory = memory * (-rate).exp()[:, :, None, None]
        error = value.view(len(mixed), layer.value_heads, -1) - (key[..., None] * memory).sum(2)
        memory = memory + key[..., None] * (strength[:, token].float().sigmoid()[..., None] * error)[:, :, None]
        outputs.append((query[..., None] * memory).sum(2) * layer.key_size**-0.5)
        if state.sequences.writes:
            ends = lengths == token + 1
            state.conv[index[ends]] = conv[ends].to(state.conv.dtype)
            state.recurrent[index[ends]] = memory[ends].to(state.recurrent.dtype)
    return torch.stack(outputs, 1).to(mixed.dtype)
