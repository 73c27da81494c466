"""What a batch of contexts holds. No method here mutates."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from vestige.engine.cache import Layout, Slot
from vestige.engine.storage import Remainder

NEVER = 2**40
"""The position of a KV row that no token may see: padding, or a row that was dropped."""


@dataclass(frozen=True)
class KV:
    """One attention layer's rows, each with its position, so that padding may stand anywhere."""

    keys: Tensor
    values: Tensor
    positions: Tensor
    hidden: Tensor
    """For each context, (start, stop): tokens from `stop` on may not see the rows in that range."""

    def take(self, rows: Tensor) -> "KV":
        rows = rows.to(self.keys.device)
        return KV(self.keys[rows], self.values[rows], self.positions[rows], self.hidden[rows])

    def widen(self, columns: int) -> "KV":
        """A copy with `columns` empty rows at the end."""
        return KV(
            pad(self.keys, (0, 0, 0, columns)),
            pad(self.values, (0, 0, 0, columns)),
            pad(self.positions, (0, columns), value=NEVER),
            self.hidden,
        )


@dataclass(frozen=True)
class Trace:
    """What was seen of a redaction, beside the state that it left."""

    remainder: Remainder = field(default_factory=Remainder)
    calls: list[list[int]] = field(default_factory=list)
    """The token ids of each forward call that it made."""
    replacement: list[int] | None = None
    """The placeholder that it declared."""
    saved_is_live: bool = False
    """Whether what its `prepare` returned shares memory with the cache that went on to read the span."""


@dataclass(frozen=True)
class State:
    kv: dict[int, KV]
    linear: dict[Slot, Tensor]
    next_positions: tuple[int, ...]
    traces: tuple[Trace, ...] = ()
    """One for each context, where code outside the engine made the state."""

    def __len__(self) -> int:
        return len(self.next_positions)

    @property
    def width(self) -> int:
        return max((kv.keys.shape[2] for kv in self.kv.values()), default=0)

    @staticmethod
    def of(tensors: dict[Slot, Tensor], next_position: int) -> "State":
        """Contexts whose KV rows are taken to end just before `next_position`, as a stock cache's are."""
        kv = {}
        for slot, keys in tensors.items():
            if slot.kind == "keys":
                rows, _, width, _ = keys.shape
                positions = torch.arange(next_position - width, next_position, device=keys.device)
                values = tensors[Slot(slot.layer, "values")]
                kv[slot.layer] = KV(keys, values, positions.repeat(rows, 1), positions.new_zeros(rows, 2))
        linear = {slot: tensor for slot, tensor in tensors.items() if slot.is_linear}
        return State(kv, linear, (next_position,) * len(next(iter(tensors.values()))))

    @staticmethod
    def stack(states: Sequence["State"]) -> "State":
        """A copy of all the contexts in one batch."""
        kv = {}
        for layer in states[0].kv:
            width = max(state.kv[layer].keys.shape[2] for state in states)
            parts = [vars(state.kv[layer].widen(width - state.kv[layer].keys.shape[2])) for state in states]
            kv[layer] = KV(**{name: torch.cat([part[name] for part in parts]) for name in parts[0]})
        return State(
            kv,
            {slot: torch.cat([state.linear[slot] for state in states]) for slot in states[0].linear},
            tuple(position for state in states for position in state.next_positions),
            tuple(trace for state in states for trace in state.traces or [Trace()] * len(state)),
        )

    def take(self, rows: Sequence[int]) -> "State":
        """A copy of some contexts. A row may be named more than once."""
        index = torch.tensor(list(rows), dtype=torch.long)
        return State(
            {layer: kv.take(index) for layer, kv in self.kv.items()},
            {slot: tensor[index.to(tensor.device)] for slot, tensor in self.linear.items()},
            tuple(self.next_positions[row] for row in rows),
            tuple(self.trace(row) for row in rows),
        )

    def trace(self, row: int) -> Trace:
        return self.traces[row] if self.traces else Trace()

    def readable(self, row: int, layout: Layout) -> dict[Slot, Tensor]:
        """One context's linear state, and the KV entries that its next token may attend to."""
        tensors = {slot: tensor[row : row + 1] for slot, tensor in self.linear.items()}
        for layer, kv in self.kv.items():
            positions, (start, stop) = kv.positions[row], kv.hidden[row]
            live = (positions != NEVER) & ((positions < start) | (positions >= stop))
            if window := layout.windows[layer]:
                live &= positions > self.next_positions[row] - window
            tensors[Slot(layer, "keys")] = kv.keys[row : row + 1, :, live]
            tensors[Slot(layer, "values")] = kv.values[row : row + 1, :, live]
        return dict(sorted(tensors.items()))

    def export(self, row: int, layout: Layout) -> dict[Slot, Tensor]:
        """Copies of one context's tensors as a stock cache would hold them."""
        tensors = {slot: tensor[row : row + 1].clone() for slot, tensor in self.linear.items()}
        for layer, kv in self.kv.items():
            held = (kv.positions[row] != NEVER).nonzero()[:, 0]
            if window := layout.windows[layer]:
                held = held[max(0, len(held) - window + 1) :]
            tensors[Slot(layer, "keys")] = kv.keys[row : row + 1].index_select(2, held)
            tensors[Slot(layer, "values")] = kv.values[row : row + 1].index_select(2, held)
        return tensors

    def _with_ranges(
        self, ranges: Sequence[range], layers: Collection[int] | None, change: Callable[[KV, Tensor], KV]
    ) -> "State":
        bounds = torch.tensor([(span.start, span.stop) for span in ranges])
        changed = {
            layer: change(kv, bounds.to(kv.keys.device)) if layers is None or layer in layers else kv
            for layer, kv in self.kv.items()
        }
        return replace(self, kv=changed)

    def hide(self, ranges: Sequence[range], layers: Collection[int] | None = None) -> "State":
        """Each context's range of positions hidden from every token after it. The rows stay."""
        return self._with_ranges(ranges, layers, lambda kv, bounds: replace(kv, hidden=bounds))

    def drop(self, ranges: Sequence[range]) -> "State":
        """Each context's range of positions gone from the KV rows, with zeros in its place."""

        def blank(kv: KV, bounds: Tensor) -> KV:
            gone = (kv.positions >= bounds[:, :1]) & (kv.positions < bounds[:, 1:])
            keys, values = (tensor.masked_fill(gone[:, None, :, None], 0) for tensor in (kv.keys, kv.values))
            return KV(keys, values, kv.positions.masked_fill(gone, NEVER), kv.hidden)

        return self._with_ranges(ranges, None, blank)

    def with_linear(self, donor: "State", where: Callable[[Slot], bool] = lambda slot: True) -> "State":
        """These KV rows and positions, with the donor's linear state in the chosen slots."""
        return replace(self, linear={slot: (donor if where(slot) else self).linear[slot] for slot in self.linear})
