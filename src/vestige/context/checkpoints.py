"""Checkpoints of the state that cannot be cut back, within a budget on the device and another in host memory."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from vestige.core.state import Slot
from vestige.errors import VestigeError

Device = torch.device | str | None
_DEFAULT_HOST_BYTES = 8 * 2**30


def wipe(tensors: Iterable[Tensor], spare: Iterable[Tensor] = ()) -> None:
    """Overwrite the whole storage of `tensors`, unless one of `spare` still uses it."""
    skipped = {tensor.untyped_storage().data_ptr() for tensor in spare}
    for tensor in tensors:
        storage = tensor.untyped_storage()
        if (address := storage.data_ptr()) not in skipped:
            storage.fill_(0)  # type: ignore[attr-defined]
            skipped.add(address)


@dataclass(eq=False)
class Checkpoint:
    position: int
    private: bool
    tensors: dict[Slot, Tensor]
    logits: Tensor
    spilled: bool = False
    """Whether it counts against the budget in host memory."""
    senders: tuple[torch.device, ...] = ()
    """GPUs that may still be copying into it."""

    @property
    def held(self) -> list[Tensor]:
        return [*self.tensors.values(), self.logits]

    @cached_property
    def size(self) -> int:
        return sum(tensor.nbytes for tensor in self.held)

    def wait(self) -> None:
        """Must come before the host reads or overwrites it: a copy that landed later would undo a wipe."""
        for device in self.senders:
            torch.cuda.synchronize(device)
        self.senders = ()

    def copy(self, device: Device = None) -> "Checkpoint":
        """A copy from a GPU to the host is queued, so that the prefill does not stall for it."""
        self.wait()
        to_host = device is not None and torch.device(device).type == "cpu"

        def moved(tensor: Tensor) -> Tensor:
            return tensor.to(device or tensor.device, copy=True, non_blocking=to_host and tensor.is_cuda)

        senders = tuple({tensor.device for tensor in self.held if to_host and tensor.is_cuda})
        tensors = {slot: moved(tensor) for slot, tensor in self.tensors.items()}
        return replace(self, tensors=tensors, logits=moved(self.logits), senders=senders)

    def wipe(self) -> None:
        self.wait()
        wipe(self.held)


@dataclass(frozen=True)
class Budget:
    device_bytes: int
    host_bytes: int
    device: Device = None
    """None is wherever the model's state is."""

    @staticmethod
    def of(model_device: torch.device, device_bytes: int, host_bytes: int | None, device: Device) -> "Budget":
        if device_bytes < 0 or (host_bytes or 0) < 0:
            raise VestigeError("checkpoint_bytes and host_checkpoint_bytes must be at least 0")
        try:
            torch.empty(1, device=device).cpu()
        except (RuntimeError, AssertionError) as error:
            raise VestigeError(f"cannot keep checkpoints on {device!r}: {error}") from error
        if host_bytes is None:
            is_on_host = torch.device(device or model_device).type == "cpu"
            host_bytes = 0 if is_on_host else min(8 * device_bytes, _DEFAULT_HOST_BYTES)
        return Budget(int(device_bytes), int(host_bytes), device)

    def count_spilled(self, checkpoints: list[Checkpoint]) -> int:
        """How many of the oldest must lie in host memory. The newest are the likeliest to be restored."""
        room, count = self.device_bytes, len(checkpoints)
        while count and not checkpoints[count - 1].spilled and checkpoints[count - 1].size <= room:
            room, count = room - checkpoints[count - 1].size, count - 1
        return count

    def holds(self, checkpoints: list[Checkpoint]) -> bool:
        return sum(one.size for one in checkpoints[: self.count_spilled(checkpoints)]) <= self.host_bytes


def _least_useful(checkpoints: list[Checkpoint]) -> Checkpoint:
    """The one whose loss slows an erase down by the smallest factor. So they lie densest near the end."""
    edges = [0, *(one.position for one in checkpoints)]

    def worth(index: int) -> tuple[bool, float]:
        if index == len(checkpoints) - 1:
            return checkpoints[index].private, float("inf")
        # A share of the whole is added to the replay, or the last few turns would take all the checkpoints.
        replay = edges[-1] - edges[index + 1] + edges[-1] / 4
        return checkpoints[index].private, (edges[index + 2] - edges[index]) / replay

    return checkpoints[min(range(len(checkpoints)), key=worth)]


def add_checkpoint(checkpoints: list[Checkpoint], live: Checkpoint, budget: Budget) -> None:
    """Add a copy of `live`, unless it is worth least. Others are spilled to the host or thinned out to make room."""
    if not budget.holds([live]):
        return
    while not budget.holds([*checkpoints, live]):
        loser = _least_useful([*checkpoints, live])
        if loser is live:
            return
        checkpoints.remove(loser)
        loser.wipe()

    count = budget.count_spilled([*checkpoints, live])
    for index, old in enumerate(checkpoints[:count]):
        if not old.spilled:
            checkpoints[index] = replace(old.copy("cpu"), spilled=True)
            old.wipe()
    live.spilled = count > len(checkpoints)
    checkpoints.append(live.copy("cpu" if live.spilled else budget.device))
