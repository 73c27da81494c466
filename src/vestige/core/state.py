"""Names for the parts of a model's state, in any engine."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor


class Slot(NamedTuple):
    """Names one state tensor."""

    layer: int
    kind: Literal["keys", "values", "conv", "recurrent", "indexer"]
    """`indexer` is sparse attention's, in a transformers cache. A `Snapshot` holds it within the values."""
    part: int = 0

    @property
    def is_linear(self) -> bool:
        return self.kind in ("conv", "recurrent")

    @property
    def is_kv(self) -> bool:
        return self.kind in ("keys", "values")


@dataclass(frozen=True)
class Snapshot:
    """The state of one context that its next token can read."""

    tensors: dict[Slot, "Tensor"]
    """In the order of the layers. Keys and values are [1, heads, entries, size]."""
    next_position: int
    hidden: dict[Slot, "Tensor"] = field(default_factory=dict)
    """Where a mask hides some KV entries: those layers' tensors with all that they hold."""


@dataclass
class Remainder:
    """All that a cache holds but the model does not read."""

    digests: dict[str, str] = field(default_factory=dict)
    """By the attribute that holds it, such as `layers[3].keys`."""
    has_nan: bool = False

    def differences(self, other: "Remainder") -> list[str]:
        names = self.digests | other.digests
        return [name for name in names if self.digests.get(name) != other.digests.get(name)]


@dataclass(frozen=True)
class Trace:
    """What was seen of a redaction, beside the state that it left."""

    remainder: Remainder = field(default_factory=Remainder)
    calls: list[list[int]] = field(default_factory=list)
    """The token ids of each forward call that it made."""
    replacement: list[list[int]] | None = None
    """The placeholder that it declared, for each span."""
    saved_is_live: bool = False
    """Whether what its `prepare` returned shares memory with the cache that went on to read the span."""


@dataclass(frozen=True)
class Redacted:
    snapshot: Snapshot
    trace: Trace
