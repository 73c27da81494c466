"""A model's state that can be wound back: an engine's cache, and its checkpoints."""

from typing import Any

import torch
from torch import Tensor

from vestige.context.checkpoints import Budget, Checkpoint, add_checkpoint, wipe
from vestige.core.backend import BACKENDS
from vestige.core.state import Slot
from vestige.engine.protocol import Cache, Engine
from vestige.store.settings import Settings

# Tensors made in a caller's inference mode have no version counter, and cannot be updated outside it.
ordinary_tensors = torch.inference_mode(False)


class CheckpointedCache:
    """If a method fails part-way, `rewind` to any position up to `position` makes the state sound again.

    What is dropped is also overwritten: checkpoints always, and the cache if the engine shows its `live_tensors`.
    """

    @ordinary_tensors
    def __init__(self, engine: Engine, budget: Budget, *, is_fast: bool) -> None:
        self.engine, self.budget, self.is_fast = engine, budget, is_fast
        self.reader = engine.with_fast_kernels() if is_fast else engine
        self.checkpoints: list[Checkpoint] = []
        self._start_again()
        self.linear_bytes = sum(tensor.nbytes for slot, tensor in self.tensors().items() if slot.is_linear)

    def _start_again(self) -> None:
        self.adopt(self.engine.tensors(self.engine.empty()), 0, torch.empty(0))

    def adopt(self, tensors: dict[Slot, Tensor], position: int, logits: Tensor) -> None:
        self.cache = self.engine.assemble(tensors, position)
        self.position, self.logits = position, logits
        self._seal()

    def _live(self) -> dict[Slot, Tensor]:
        return self.engine.live_tensors(self.cache)

    def tensors(self) -> dict[Slot, Tensor]:
        return self._live() or self.engine.tensors(self.cache)

    def lent(self) -> Cache:
        """For the caller. A copy, where a change to it could not be seen."""
        return self.cache if self._sealed else self.engine.fork(self.cache)

    def _seal(self) -> None:
        self._sealed = [(tensor, tensor._version) for tensor in self._live().values()]

    def is_as_left(self) -> bool:
        """False if other code has run the model on the cache, or changed its tensors."""
        live = self._live().values()
        return len(live) == len(self._sealed) and all(
            tensor is sealed and tensor._version == version
            for tensor, (sealed, version) in zip(live, self._sealed, strict=True)
        )

    def _is_cuttable(self, slot: Slot) -> bool:
        return slot.is_kv and self.engine.info.windows[slot.layer] is None

    def _feed(self, cache: Cache, tokens: list[int], *, every: bool, spare: list[Tensor]) -> Tensor:
        live_tensors, size = self.engine.live_tensors, 1 if self.engine.info.is_stepwise else len(tokens)
        logits: list[Tensor] = []
        for done in range(0, len(tokens), size):
            # A stock cache moves its KV entries to new storage at each call, and would leave the old readable.
            previous = list(live_tensors(cache).values())
            try:
                new = self.reader.extend(cache, tokens[done : done + size], self.position + done, every=every)
            finally:
                wipe(previous, [*live_tensors(cache).values(), *spare])
            logits = [*(logits if every else ()), new]
        return torch.cat(logits)

    @ordinary_tensors
    def read(self, tokens: list[int]) -> None:
        previous = self.logits
        if not self._sealed and any(self.engine.info.windows.values()):
            # A ring buffer's order, and so its rounding, would depend on whether it came from a checkpoint.
            self.adopt(self.tensors(), self.position, previous)
        self.logits = self._feed(self.cache, tokens, every=False, spare=[])[-1]
        self.position += len(tokens)
        wipe([previous])
        self._seal()

    @ordinary_tensors
    def peek(self, tokens: list[int]) -> Tensor:
        """The logits after each of `tokens`. The state is left as it was."""
        live = self._live()
        copies = {slot: one if live and slot.is_kv else one.clone() for slot, one in self.tensors().items()}
        fork = self.engine.assemble(copies, self.position)
        try:
            return self._feed(fork, tokens, every=True, spare=list(live.values()))
        finally:
            wipe(self.engine.live_tensors(fork).values(), live.values())

    @ordinary_tensors
    def checkpoint(self, *, private: bool) -> None:
        """Keep the present state if the budget has room, or if another checkpoint is worth less."""
        if self.checkpoints and self.checkpoints[-1].position == self.position:
            self.checkpoints[-1].private |= private
            return
        needed = {slot: tensor for slot, tensor in self.tensors().items() if not self._is_cuttable(slot)}
        if self.position:
            add_checkpoint(self.checkpoints, Checkpoint(self.position, private, needed, self.logits), self.budget)

    @ordinary_tensors
    def copy(self) -> "CheckpointedCache":
        """With storage of its own, since an erase overwrites whatever has read the span."""
        other = CheckpointedCache(self.engine, self.budget, is_fast=self.is_fast)
        other.checkpoints = [kept.copy() for kept in self.checkpoints]
        tensors = {slot: tensor.clone() for slot, tensor in self.tensors().items()}
        other.adopt(tensors, self.position, self.logits.clone())
        return other

    def scrub(self, limit: int) -> None:
        """Overwrite all that is later than the last checkpoint at or before `limit`. `rewind` must follow.

        It needs no memory, so that running out of that leaves nothing of a span behind, and can be repeated.
        """
        while self.checkpoints and self.checkpoints[-1].position > limit:
            self.checkpoints[-1].wipe()
            self.checkpoints.pop()
        live = self._live()
        entries = [tensor for slot, tensor in live.items() if self._is_cuttable(slot) and self.checkpoints]
        # The sealed tensors are other ones after a failed call, or one that other code made.
        wipe([*live.values(), *(tensor for tensor, _ in self._sealed), self.logits], entries)
        for tensor in entries:
            tensor[:, :, self.checkpoints[-1].position :].zero_()

    @ordinary_tensors
    def rewind(self, limit: int) -> None:
        """Go back to the last checkpoint at or before `limit`, and overwrite all that is later."""
        self.scrub(limit)
        if not self.checkpoints:
            self._start_again()
            return
        last, live = self.checkpoints[-1], self.tensors()
        last.wait()
        last.private = False  # Reading on marks it again if a private span still begins there.
        cut = {slot: tensor[:, :, : last.position] for slot, tensor in live.items() if self._is_cuttable(slot)}
        if not self._sealed:  # The rest of their storage has not been overwritten.
            cut = {slot: tensor.clone() for slot, tensor in cut.items()}
        restored = {slot: tensor.to(live[slot].device, copy=True) for slot, tensor in last.tensors.items()}
        self.adopt(restored | cut, last.position, last.logits.to(self.engine.info.device, copy=True))

    @ordinary_tensors
    def compact(self) -> None:
        """Move KV entries that were cut back to storage of their own size: spare room would tell a length."""
        old = self._live()
        loose = {
            slot: tensor.clone(memory_format=torch.contiguous_format)
            for slot, tensor in old.items()
            if self._is_cuttable(slot) and tensor.untyped_storage().nbytes() > tensor.nbytes
        }
        if loose:
            self.adopt(old | loose, self.position, self.logits)
            wipe(old[slot] for slot in loose)


def engine_for(model: Any) -> Engine:
    """`model` is an `Engine`, or a model of the library that a backend is named after."""
    if isinstance(model, Engine):
        return model
    libraries = {kind.__module__.partition(".")[0] for kind in type(model).__mro__}
    name = next((name for name in BACKENDS if name.replace(".", "_") in libraries), Settings().backend)
    engine: Engine = BACKENDS[name].load().load(Settings(), model)
    return engine
