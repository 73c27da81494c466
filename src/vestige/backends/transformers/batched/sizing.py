"""How many items and contexts go into a call, from the memory that is free."""

from dataclasses import dataclass

import torch

from vestige.backends.transformers.model.loaded import LoadedModel
from vestige.backends.transformers.model.memory import free_bytes, weight_bytes
from vestige.core.backend import Workload

# On a CPU larger batches are no faster, and a smaller one reaches the disk sooner.
_CPU_ITEMS, _CPU_CONTEXTS = 32, 128
_GPU_ITEMS = 256
_LED_SHARE = 0.12
_FORKS_SHARE = 0.8


@dataclass(frozen=True)
class Sizes:
    items: int
    """In one batch."""
    contexts: int
    """In one forward call: items, times the arms that are measured together."""

    most_contexts: int = 0
    """How many would fit in one call, if several questions are put at once."""
    led: int = _CPU_CONTEXTS
    """How many are copied at a time to read an answer's lead-in."""
    fork_bytes: int = 0
    """Of one context. Where it is set, the memory that is free at the time decides in the place of `most_contexts`."""

    def contexts_that_fit(self, device: torch.device) -> int:
        return int(_FORKS_SHARE * free_bytes(device)) // self.fork_bytes if self.fork_bytes else self.most_contexts

    def halved(self) -> "Sizes":
        contexts = max(1, self.contexts // 2)
        return Sizes(max(1, self.items // 2), contexts, 0, min(self.led, contexts))


def choose_sizes(loaded: LoadedModel, work: Workload, batch_size: int | None, call_tokens: int) -> Sizes:
    """An estimate. If it is too high, running out of memory halves it."""
    linear, kv = loaded.layout.linear_bytes, loaded.layout.token_bytes * work.longest
    held = work.held_contexts * (linear + kv) - work.short_contexts * loaded.layout.token_bytes * work.filler
    # Each call moves a fork's KV entries to wider storage, a layer at a time.
    forked = linear + kv + 2 * kv // max(2, len(loaded.layout.attention_layers))
    if loaded.device.type != "cuda":
        room = min(free_bytes(loaded.device) // 2, 2**30 + 8 * weight_bytes(loaded))
        items = batch_size or max(1, min(_CPU_ITEMS, room // (held + 2 * work.forked_contexts * forked)))
        return Sizes(items, max(items, _CPU_CONTEXTS), min(_CPU_CONTEXTS, room // 2 // forked))

    # Candidates are scored from the logits of every token in a call. The rest is for activations and fragments.
    free = free_bytes(loaded.device)
    room = int(0.85 * free) - min(call_tokens * loaded.vocabulary * loaded.dtype.itemsize, free // 4)
    led = max(1, int(_LED_SHARE * room) // forked)
    room -= led * forked
    fit = max(1, min(_GPU_ITEMS, room // (held + work.forked_contexts * forked)))
    items = batch_size or min(fit, work.items or fit)
    return Sizes(items, items * work.arms, led=led, fork_bytes=forked)
