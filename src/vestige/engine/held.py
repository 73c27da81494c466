"""One context as its engine holds it, and how two of them differ."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from torch import Tensor

from vestige.core.state import Slot, Snapshot, Trace
from vestige.engine.bits import SAME, distances
from vestige.engine.protocol import Cache, Engine
from vestige.errors import VestigeError


@dataclass(frozen=True)
class Held:
    """No method changes `cache`."""

    engine: Engine
    cache: Cache
    next_position: int = 0
    gives_position: bool = True
    """False where the engine is to read the position from the cache."""
    hidden: dict[int, list[bool]] = field(default_factory=dict)
    """For each layer with KV entries that the next tokens may not attend to, which they are."""
    trace: Trace = field(default_factory=Trace)
    logits: Tensor | None = None
    """From the last call."""

    def after(self, tokens: Sequence[int], *, every: bool = False) -> "Held":
        """A copy that has also read `tokens`."""
        if not tokens:
            return self
        cache = self.engine.fork(self.cache)
        logits = self.engine.extend(cache, tokens, self.position_at(0), every=every)
        return replace(self, cache=cache, next_position=self.next_position + len(tokens), logits=logits)

    def position_at(self, step: int) -> int | None:
        return self.next_position + step if self.gives_position else None

    @property
    def last_logits(self) -> Tensor:
        if self.logits is None:
            raise VestigeError("fork the contexts with a prompt before generating or scoring")
        return self.logits

    @cached_property
    def tensors(self) -> dict[Slot, Tensor]:
        return dict(sorted(self.engine.tensors(self.cache).items()))


@dataclass(frozen=True)
class HeldSnapshot(Snapshot):
    """With the cache itself, whose offsets and subclasses may change what the model makes of the tensors."""

    held: Held | None = None


def state_gaps(first: Held, second: Held) -> dict[str, float]:
    """The largest difference in each `LAYER/kv`, `LAYER/conv` or `LAYER/recurrent` whose bits differ."""
    gaps: dict[str, float] = {}
    for slot, tensor in first.tensors.items():
        name, other = f"{slot.layer}/{'kv' if slot.is_kv else slot.kind}", second.tensors[slot]
        gaps[name] = max(gaps.get(name, SAME), float(distances(tensor, other.to(tensor.dtype))))
    return {name: gap for name, gap in gaps.items() if gap != SAME}


def require_shapes(tensors: dict[Slot, Tensor], blank: dict[Slot, Tensor]) -> None:
    if tensors.keys() != blank.keys():
        raise VestigeError("it has other layers or kinds of state than an empty cache has")
    for slot, tensor in tensors.items():
        expected = list(blank[slot].shape)
        if slot.is_kv and tensor.ndim == 4:
            expected[2] = tensors[Slot(slot.layer, "keys")].shape[2]
        if list(tensor.shape) != expected and slot.kind != "bytes":
            raise VestigeError(f"layer {slot.layer}: {slot.kind} has shape {list(tensor.shape)}, expected {expected}")
