"""Names for the parts of a model's state, in any engine."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

if TYPE_CHECKING:
    from torch import Tensor

    from vestige.core.rendered import Passage


class Slot(NamedTuple):
    """Names one state tensor."""

    layer: int
    kind: Literal["keys", "values", "conv", "recurrent", "indexer", "bytes"]
    """`indexer` is sparse attention's, in a transformers cache. A `Snapshot` holds it within the values.
    `bytes` is the whole state, where the engine cannot split it by layer."""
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
    scalars: dict[str, str] = field(default_factory=dict)
    """Small values that a stock cache lacks, such as a time. They are in no digest, so that one can be set aside."""
    uncompared: list[str] = field(default_factory=list)
    """Objects whose content cannot be read, such as an open file."""
    has_nan: bool = False

    def beside(self, other: "Remainder", name: str) -> "Remainder":
        """Both as one, with the other's attributes under `name`."""
        return Remainder(
            self.digests | {f"{name}.{part}": digest for part, digest in other.digests.items()},
            self.scalars | {f"{name}.{part}": value for part, value in other.scalars.items()},
            self.uncompared + other.uncompared,
            self.has_nan or other.has_nan,
        )

    def differences(self, other: "Remainder") -> list[str]:
        pairs = (self.digests, other.digests), (self.scalars, other.scalars)
        names = (name for own, others in pairs for name in own | others if own.get(name) != others.get(name))
        return list(dict.fromkeys(names))


class Returned(Protocol):
    """The very cache that a redaction returned, to go on with as a server would."""

    cache: Any

    def decode(self, tokens: list[int]) -> None:
        """Read tokens into it, one at a time, as far as the stock model can go on from it."""

    def redact_again(self, passage: "Passage", held: int) -> Any:
        """Read the rest of a passage, whose first `held` tokens it holds, and redact that.

        None if the stock model cannot go on from it.
        """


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
    returned: Returned | None = None
    """Kept for the sweep's passages alone."""
    has_prepare: bool = False


@dataclass(frozen=True)
class Redacted:
    snapshot: Snapshot
    trace: Trace
