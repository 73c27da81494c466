"""A model's state that can be wound back: a stock cache, and its checkpoints."""

import torch
from torch import Tensor

from vestige.backends.transformers.cache import Cache, tensors_of
from vestige.backends.transformers.fast_calls import FastCalls
from vestige.backends.transformers.model import LoadedModel
from vestige.context.checkpoints import Budget, Checkpoint, add_checkpoint, wipe
from vestige.core.state import Slot

# Tensors made in a caller's inference mode have no version counter, and cannot be updated outside it.
ordinary_tensors = torch.inference_mode(False)


class CheckpointedCache:
    """If a method fails part-way, `rewind` to any position up to `position` makes the state sound again."""

    @ordinary_tensors
    def __init__(self, loaded: LoadedModel, budget: Budget, fast: FastCalls | None) -> None:
        self.loaded, self.budget, self.fast = loaded, budget, fast
        self.checkpoints: list[Checkpoint] = []
        self.adopt(loaded.layout.blank(), 0, torch.empty(0))

    def adopt(self, tensors: dict[Slot, Tensor], position: int, logits: Tensor) -> None:
        self.cache = self.loaded.layout.assemble(tensors, position)
        self.position, self.logits = position, logits
        self._seal()

    def _seal(self) -> None:
        self._sealed = [(tensor, tensor._version) for tensor in tensors_of(self.cache).values()]

    def is_as_left(self) -> bool:
        """False if other code has run the model on the cache, or changed its tensors."""
        live = tensors_of(self.cache).values()
        return len(live) == len(self._sealed) and all(
            tensor is sealed and tensor._version == version
            for tensor, (sealed, version) in zip(live, self._sealed, strict=True)
        )

    def _is_cuttable(self, slot: Slot) -> bool:
        return slot.is_kv and self.loaded.layout.windows[slot.layer] is None

    def _feed(self, cache: Cache, tokens: list[int], *, every: bool, spare: list[Tensor]) -> Tensor:
        feed, size = (self.fast or self.loaded).feed, 1 if self.loaded.stepwise else len(tokens)
        logits: list[Tensor] = []
        for done in range(0, len(tokens), size):
            # A stock cache moves its KV entries to new storage at each call, and would leave the old readable.
            previous = list(tensors_of(cache).values())
            try:
                new = feed(tokens[done : done + size], self.position + done, cache, every=every)
            finally:
                wipe(previous, [*tensors_of(cache).values(), *spare])
            logits = [*(logits if every else ()), new]
        return torch.cat(logits)

    @ordinary_tensors
    def read(self, tokens: list[int]) -> None:
        previous = self.logits
        self.logits = self._feed(self.cache, tokens, every=False, spare=[])[-1]
        self.position += len(tokens)
        wipe([previous])
        self._seal()

    @ordinary_tensors
    def peek(self, tokens: list[int]) -> Tensor:
        """The logits after each of `tokens`. The state is left as it was."""
        live = tensors_of(self.cache)
        copies = {slot: tensor if slot.is_kv else tensor.clone() for slot, tensor in live.items()}
        fork = self.loaded.layout.assemble(copies, self.position)
        try:
            return self._feed(fork, tokens, every=True, spare=list(live.values()))
        finally:
            wipe(tensors_of(fork).values(), live.values())

    @ordinary_tensors
    def checkpoint(self, *, private: bool) -> None:
        """Keep the present state if the budget has room, or if another checkpoint is worth less."""
        if self.checkpoints and self.checkpoints[-1].position == self.position:
            self.checkpoints[-1].private |= private
            return
        needed = {slot: tensor for slot, tensor in tensors_of(self.cache).items() if not self._is_cuttable(slot)}
        if self.position:
            add_checkpoint(self.checkpoints, Checkpoint(self.position, private, needed, self.logits), self.budget)

    @ordinary_tensors
    def copy(self) -> "CheckpointedCache":
        """With storage of its own, since an erase overwrites whatever has read the span."""
        other = CheckpointedCache(self.loaded, self.budget, self.fast)
        other.checkpoints = [kept.copy() for kept in self.checkpoints]
        tensors = {slot: tensor.clone() for slot, tensor in tensors_of(self.cache).items()}
        other.adopt(tensors, self.position, self.logits.clone())
        return other

    def scrub(self, limit: int) -> None:
        """Overwrite all that is later than the last checkpoint at or before `limit`. `rewind` must follow.

        It needs no memory, so that running out of that leaves nothing of a span behind, and can be repeated.
        """
        while self.checkpoints and self.checkpoints[-1].position > limit:
            self.checkpoints[-1].wipe()
            self.checkpoints.pop()
        live = tensors_of(self.cache)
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
            self.adopt(self.loaded.layout.blank(), 0, torch.empty(0))
            return
        last, live = self.checkpoints[-1], tensors_of(self.cache)
        last.wait()
        last.private = False  # Reading on marks it again if a private span still begins there.
        cut = {slot: tensor[:, :, : last.position] for slot, tensor in live.items() if self._is_cuttable(slot)}
        restored = {slot: tensor.to(live[slot].device, copy=True) for slot, tensor in last.tensors.items()}
        self.adopt(restored | cut, last.position, last.logits.to(self.loaded.device, copy=True))

    @ordinary_tensors
    def compact(self) -> None:
        """Move KV entries that were cut back to storage of their own size: spare room would tell a length."""
        old = tensors_of(self.cache)
        loose = {
            slot: tensor.clone(memory_format=torch.contiguous_format)
            for slot, tensor in old.items()
            if self._is_cuttable(slot) and tensor.untyped_storage().nbytes() > tensor.nbytes
        }
        if loose:
            self.adopt(old | loose, self.position, self.logits)
            wipe(old[slot] for slot in loose)
