"""What a batch of contexts holds. No method here changes a tensor in place."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import pad

from vestige.backends.transformers.model.layout import Layout
from vestige.backends.transformers.model.memory import sent_to
from vestige.core.state import Slot, Snapshot, Trace

NEVER = 2**40
"""The position of a KV entry that no token may see: padding, or an entry that was dropped."""

Ranges = Sequence[Sequence[range]]
"""For each context, ranges of positions."""


def _bounds(ranges: Ranges) -> Tensor:
    """[contexts, ranges, 2], padded with empty ranges."""
    most = max(map(len, ranges))
    return torch.tensor([[(one.start, one.stop) for one in own] + [(0, 0)] * (most - len(own)) for own in ranges])


def within(positions: Tensor, bounds: Tensor) -> Tensor:
    """Whether each entry lies in each range, as [contexts, ranges, entries]."""
    return (positions[:, None] >= bounds[:, :, :1]) & (positions[:, None] < bounds[:, :, 1:])


def _between(start: Tensor, end: Tensor, share: float) -> Tensor:
    """Token ids have nothing between them, so they go by the nearer."""
    return torch.lerp(start, end, share) if start.is_floating_point() else end if share >= 0.5 else start


@dataclass(frozen=True)
class KV:
    """One attention layer's entries, each with its position, so that padding may stand anywhere."""

    keys: Tensor
    values: Tensor
    positions: Tensor
    hidden: Tensor
    """[contexts, ranges, 2] of (start, stop): tokens from `stop` on may not see the entries in that range."""

    @property
    def width(self) -> int:
        return self.keys.shape[2]

    def take(self, contexts: Tensor) -> "KV":
        contexts = contexts.to(self.keys.device)
        return KV(self.keys[contexts], self.values[contexts], self.positions[contexts], self.hidden[contexts])

    def widen(self, columns: int, ranges: int = 0) -> "KV":
        """A copy with `columns` empty entries at the end, and `ranges` more that hide nothing."""
        return KV(
            pad(self.keys, (0, 0, 0, columns)),
            pad(self.values, (0, 0, 0, columns)),
            pad(self.positions, (0, columns), value=NEVER),
            pad(self.hidden, (0, 0, 0, ranges)) if ranges else self.hidden,
        )


@dataclass(frozen=True)
class State:
    kv: dict[int, KV]
    linear: dict[Slot, Tensor]
    next_positions: tuple[int, ...]
    traces: tuple[Trace, ...] = ()
    """One for each context, where code outside the engine made the state."""
    logits: Tensor | None = None
    """Of each context's next token, where a prompt has just been prefilled."""
    is_shallow: bool = False
    """Whether it has the model's first layers only."""

    def __len__(self) -> int:
        return len(self.next_positions)

    @property
    def width(self) -> int:
        return max((kv.width for kv in self.kv.values()), default=0)

    def trace(self, index: int) -> Trace:
        return self.traces[index] if self.traces else Trace()

    @staticmethod
    def of(tensors: dict[Slot, Tensor], next_position: int) -> "State":
        """Contexts whose KV entries are taken to end just before `next_position`, as a stock cache's do."""
        kv = {}
        for slot, keys in tensors.items():
            if slot.kind == "keys":
                contexts, _, width, _ = keys.shape
                positions = torch.arange(next_position - width, next_position, device=keys.device)
                values = tensors[Slot(slot.layer, "values")]
                kv[slot.layer] = KV(keys, values, positions.repeat(contexts, 1), positions.new_zeros(contexts, 1, 2))
        linear = {slot: tensor for slot, tensor in tensors.items() if slot.is_linear}
        return State(kv, linear, (next_position,) * len(next(iter(tensors.values()))))

    @staticmethod
    def stack(states: Sequence["State"], chosen: Sequence[int] | None = None) -> "State":
        """A copy of all the contexts, or of those `chosen` in each state, in one batch."""
        index = cache(lambda device: sent_to(device, chosen))

        def rows(tensor: Tensor) -> Tensor:
            return tensor if chosen is None else tensor.index_select(0, index(tensor.device))

        kv = {}
        for layer in states[0].kv:
            own = [KV(*map(rows, vars(state.kv[layer]).values())) for state in states]
            width, ranges = max(one.width for one in own), max(one.hidden.shape[1] for one in own)
            missing = [(width - one.width, ranges - one.hidden.shape[1]) for one in own]
            parts = [vars(one.widen(*room) if any(room) else one) for one, room in zip(own, missing, strict=True)]
            kv[layer] = KV(**{name: torch.cat([part[name] for part in parts]) for name in parts[0]})
        contexts = [(state, at) for state in states for at in (range(len(state)) if chosen is None else chosen)]
        return State(
            kv,
            {slot: torch.cat([rows(state.linear[slot]) for state in states]) for slot in states[0].linear},
            tuple(state.next_positions[at] for state, at in contexts),
            tuple(state.trace(at) for state, at in contexts),
        )

    def take(self, contexts: Sequence[int]) -> "State":
        """A copy of some contexts. One may be named more than once."""
        tensors = (*self.linear.values(), *(kv.keys for kv in self.kv.values()))
        index = {device: sent_to(device, list(contexts)) for device in {tensor.device for tensor in tensors}}
        return State(
            {layer: kv.take(index[kv.keys.device]) for layer, kv in self.kv.items()},
            {slot: tensor.index_select(0, index[tensor.device]) for slot, tensor in self.linear.items()},
            tuple(self.next_positions[at] for at in contexts),
            tuple(map(self.trace, contexts)),
            is_shallow=self.is_shallow,
        )

    def _entries(self, index: int, layer: int, chosen: Tensor) -> dict[Slot, Tensor]:
        kv = self.kv[layer]
        return {
            Slot(layer, "keys"): kv.keys[index : index + 1].index_select(2, chosen),
            Slot(layer, "values"): kv.values[index : index + 1].index_select(2, chosen),
        }

    def export(self, index: int, layout: Layout, *, copy: bool = True) -> dict[Slot, Tensor]:
        """One context's tensors, as a stock cache would hold them."""
        views = {slot: tensor[index : index + 1] for slot, tensor in self.linear.items()}
        tensors = {slot: view.clone() for slot, view in views.items()} if copy else views
        for layer, kv in self.kv.items():
            held = (kv.positions[index] != NEVER).nonzero()[:, 0]
            if window := layout.windows[layer]:
                held = held[max(0, len(held) - window + 1) :]
            tensors |= self._entries(index, layer, held)
        return tensors

    def snapshot(self, index: int, layout: Layout) -> Snapshot:
        tensors = {slot: tensor[index : index + 1] for slot, tensor in self.linear.items()}
        hidden: dict[Slot, Tensor] = {}
        for layer, kv in self.kv.items():
            positions = kv.positions[index : index + 1]
            held = positions[0] != NEVER
            if window := layout.windows[layer]:
                held &= positions[0] > self.next_positions[index] - window
            masked = held & within(positions, kv.hidden[index : index + 1])[0].any(0)
            tensors |= self._entries(index, layer, (held & ~masked).nonzero()[:, 0])
            if masked.any():
                hidden |= self._entries(index, layer, held.nonzero()[:, 0])
        return Snapshot(dict(sorted(tensors.items())), self.next_positions[index], hidden)

    def hide(self, ranges: Ranges, layers: Collection[int] | None = None) -> "State":
        """Each range of positions hidden from every token after it. The entries stay, and need not exist yet."""
        bounds = _bounds(ranges)
        kv = {
            layer: replace(own, hidden=sent_to(own.keys.device, bounds)) if layers is None or layer in layers else own
            for layer, own in self.kv.items()
        }
        return replace(self, kv=kv)

    def drop(self, ranges: Ranges) -> "State":
        """Each range of positions gone from the KV entries, with zeros in its place."""
        bounds, kv = _bounds(ranges), {}
        for layer, own in self.kv.items():
            gone = within(own.positions, sent_to(own.keys.device, bounds)).any(1)
            keys, values = (tensor.masked_fill(gone[:, None, :, None], 0) for tensor in (own.keys, own.values))
            kv[layer] = KV(keys, values, own.positions.masked_fill(gone, NEVER), own.hidden)
        return replace(self, kv=kv)

    def with_linear(self, donor: "State", where: Callable[[Slot], bool], share: float = 1.0) -> "State":
        """These KV entries and positions, with the chosen linear state moved by `share` of the way to the donor's."""
        moved = {
            slot: tensor if share == 1 else _between(self.linear[slot], tensor, share)
            for slot, tensor in donor.linear.items()
            if where(slot)
        }
        return replace(self, linear=self.linear | moved)
