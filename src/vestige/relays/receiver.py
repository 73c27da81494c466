"""Loads the model that a cache is handed to, and refuses one that the sender's caches do not fit."""

from typing import Any

from vestige.core.backend import BACKENDS
from vestige.core.state import Slot
from vestige.core.tokenizer import load_tokenizer
from vestige.engine.runner import Runner
from vestige.errors import VestigeError
from vestige.files import digest
from vestige.store.records import Setup
from vestige.store.settings import Settings


def _described(runner: Runner, slot: Slot) -> str:
    if (tensor := runner.engine.blank.get(slot)) is None:
        return "none"
    window = runner.info.windows.get(slot.layer) if slot.is_kv else None
    shape = [size for axis, size in enumerate(tensor.shape) if axis and not (slot.is_kv and axis == 2)]
    return f"{shape} in {str(tensor.dtype).removeprefix('torch.')}" + f", with a window of {window}" * bool(window)


def _misfit(sender: Runner, receiver: Runner) -> str | None:
    for slot in sorted({*sender.engine.blank, *receiver.engine.blank}):
        if (sent := _described(sender, slot)) != (wanted := _described(receiver, slot)):
            return f"in layer {slot.layer}, the sender has {slot.kind} state of {sent}, and the receiver {wanted}"
    if sender.info.device != receiver.info.device:
        return f"the sender is on {sender.info.device}, and the receiver on {receiver.info.device}"
    if receiver.info.vocabulary < min(sender.info.vocabulary, len(sender.renderer.tokenizer)):
        return f"the sender has {sender.info.vocabulary:,} tokens, and the receiver {receiver.info.vocabulary:,}"
    return None


def open_receiver(settings: Settings, sender: Runner, model: Any = None) -> Runner:
    """In the sender's dtype and on its device. `model` is the receiver, if it is already loaded."""
    own = {"model": settings.receiver, "revision": None, "dtype": sender.info.dtype_name}
    settings = settings.model_copy(update=own | ({} if settings.device_map else {"device": str(sender.info.device)}))
    receiver: Runner = BACKENDS[settings.backend].open(settings, sender.renderer, model)
    try:
        if misfit := _misfit(sender, receiver):
            raise VestigeError(f"the sender's cache does not fit the receiver {settings.model}: {misfit}")
        # A fine-tune may have added tokens of its own.
        if model is None and not (
            sender.renderer.tokenizer.get_vocab().items() <= load_tokenizer(settings).get_vocab().items()
        ):
            raise VestigeError(f"the receiver {settings.model} has another vocabulary than the sender")
    except VestigeError:
        receiver.close()
        raise
    return receiver


def with_receiver(sender: Setup, receiver: Setup) -> Setup:
    """A run stands on both models' self-checks, and resumes only with the same weights in both."""
    checks = [one.model_copy(update={"name": f"receiver's {one.name}"}) for one in receiver.gates]
    return sender.model_copy(
        update={"gates": sender.gates + checks, "fingerprint": digest([sender.fingerprint, receiver.fingerprint])}
    )
