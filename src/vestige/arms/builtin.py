"""The built-in arms. To add one: a row in `PLAIN` here, and its name in `study/arm_names.py`."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial

import torch

from vestige.arms.reading import Reading
from vestige.engine.cache import Slot
from vestige.engine.state import State, Trace
from vestige.engine.storage import remainder
from vestige.erase.context import Context

KV, LINEAR, CONV, RECURRENT = "KV rows", "linear state", "convolution state", "recurrent state"


@dataclass(frozen=True)
class Arm:
    build: Callable[[Reading], State]
    """Must not mutate what the reading shares."""
    needs: tuple[str, ...] = ()
    copies: bool = False
    """Whether it has linear state of its own even when nothing follows the span."""


def mask(reading: Reading, layers: Collection[int] | None = None, shift: int = 0) -> State:
    places = [range(max(0, place.start + shift), place.stop + shift) for place in reading.places]

    def start() -> State:
        if shift < 0:  # The span's own last token is then the first that may not look back.
            return reading.read_span(reading.before.hide(places, layers))
        return reading.after.hide(places, layers)

    return reading.stream(f"mask {layers} {shift}", start)


def evict(reading: Reading) -> State:
    return reading.visible.drop(reading.places)


def state_only(reading: Reading, where: Callable[[Slot], bool] = lambda slot: True) -> State:
    return reading.deleted.with_linear(reading.visible, where)


def blend(reading: Reading, alpha: float) -> State:
    deleted, visible = reading.deleted, reading.visible
    mixed = {slot: torch.lerp(tensor, visible.linear[slot], alpha) for slot, tensor in deleted.linear.items()}
    return replace(deleted, linear=mixed)


def replay(reading: Reading) -> State:
    """Through `Context`, one item at a time, so that the audit is of the code that users ship."""
    host, states = reading.reader.host, []
    for passage, tail in zip(reading.passages, reading.tails, strict=True):
        context = Context(host.model)
        context.append(passage.prefix)
        span = context.append(passage.span, private=True)
        context.append(tail)
        context.erase(span)
        tensors = host.layout.extract(context.cache)
        # Its checkpoints, token ids and logits must be free of the span too.
        rest = remainder(context, tensors.values(), skip=[context._host])
        states.append(replace(State.of(tensors, len(context)), traces=(Trace(rest),)))
    return State.stack(states)


PLAIN = {
    "visible": Arm(lambda reading: reading.visible),
    "deleted": Arm(lambda reading: reading.deleted),
    "mask": Arm(mask, (KV,)),
    "mask@+1": Arm(partial(mask, shift=1), (KV,)),
    "mask@-1": Arm(partial(mask, shift=-1), (KV,), copies=True),
    "evict": Arm(evict, (KV,)),
    "replay": Arm(replay, copies=True),
    "state-only": Arm(state_only, (LINEAR,)),
    "conv-only": Arm(partial(state_only, where=lambda slot: slot.kind == "conv"), (CONV,)),
    "recurrent-only": Arm(partial(state_only, where=lambda slot: slot.kind == "recurrent"), (RECURRENT,)),
    "kv-only": Arm(lambda reading: reading.visible.with_linear(reading.deleted), (KV, LINEAR)),
    "later-kv": Arm(lambda reading: evict(reading).with_linear(reading.deleted), (KV,)),
    "sham": Arm(lambda reading: reading.deleted.with_linear(reading.deleted), (LINEAR,)),
    "unwritten": Arm(
        lambda reading: reading.stream("unwritten", lambda: reading.after.with_linear(reading.before)),
        (KV, LINEAR),
    ),
}
