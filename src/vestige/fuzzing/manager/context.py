"""`vestige.Context` behind the contract of a cache manager, for `vestige fuzz context`."""

import tempfile
import warnings
from pathlib import Path
from typing import Any

from torch import Tensor

from vestige.context.context import Context
from vestige.errors import LeftoverWarning

_OPTIONS: tuple[dict[str, Any], ...] = (
    {},
    {"checkpoint_interval": 16},
    {"checkpoint_interval": 32, "checkpoint_bytes": 0, "host_checkpoint_bytes": 0},
)
"""By a sequence's number: the defaults, many checkpoints, and none."""


class ContextManager:
    def __init__(self, model: Any) -> None:
        self.model = model
        self.contexts: dict[int, Context] = {}

    def append(self, seq: int, tokens: list[int]) -> Tensor:
        if seq not in self.contexts:
            self.contexts[seq] = Context(self.model, **_OPTIONS[seq % len(_OPTIONS)])
        self.contexts[seq].append(tokens)
        return self.contexts[seq].logits

    def close(self, seq: int) -> None:
        del self.contexts[seq]

    def forget(self, seq: int) -> None:
        self.truncate(seq, 0)
        self.close(seq)

    def truncate(self, seq: int, length: int) -> None:
        self.erase(seq, length, len(self.contexts[seq]))

    def erase(self, seq: int, start: int, stop: int) -> None:
        with warnings.catch_warnings(action="ignore", category=LeftoverWarning):  # Scripts repeat text on purpose.
            self.contexts[seq].erase(range(start, stop))

    def fork(self, seq: int, new: int, length: int) -> None:
        self.contexts[new] = self.contexts[seq].fork()
        self.truncate(new, length)

    def save(self, seq: int) -> tempfile.TemporaryDirectory[str]:
        """The folder goes when its handle does."""
        folder = tempfile.TemporaryDirectory(prefix="vestige-fuzz-")
        self.contexts[seq].save(Path(folder.name, "context"))
        return folder

    def restore(self, seq: int, handle: tempfile.TemporaryDirectory[str]) -> None:
        self.contexts[seq] = Context.load(Path(handle.name, "context"), self.model)
