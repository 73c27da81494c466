"""A cache manager for chats on a hybrid model, with the checkpoints that its recurrent state needs.

    vestige fuzz examples/cache_manager.py:Manager

It passes. Delete the line that is marked in `restore`, and one chat can resume from another's checkpoint.
"""

import copy
import inspect
from dataclasses import dataclass, field

import torch
from transformers import DynamicCache

MOST_CHECKPOINTS = 8


@dataclass
class Slot:
    cache: DynamicCache
    tokens: list[int] = field(default_factory=list)
    checkpoints: dict[int, DynamicCache] = field(default_factory=dict)
    """By the number of tokens that each has read. Recurrent state cannot be cut back, only restored."""


class Manager:
    def __init__(self, model):
        self.model = model
        self.slots: dict[int, Slot] = {}
        # transformers has renamed this argument, and ignores a name that it does not know.
        self.keyword = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"

    def _empty_cache(self):
        return DynamicCache(config=self.model.config)

    def _slot(self, seq):
        if seq not in self.slots:
            self.slots[seq] = Slot(self._empty_cache())
        return self.slots[seq]

    @torch.no_grad()
    def append(self, seq, tokens):
        slot = self._slot(seq)
        start, device = len(slot.tokens), self.model.device
        output = self.model(
            torch.tensor([tokens], device=device),
            position_ids=torch.arange(start, start + len(tokens), device=device)[None],
            logits_to_keep=1,
            **{self.keyword: slot.cache},
        )
        slot.tokens += tokens
        if len(tokens) > 1:  # After each prompt, and not after each decoded token.
            slot.checkpoints[len(slot.tokens)] = copy.deepcopy(slot.cache)
            if len(slot.checkpoints) > MOST_CHECKPOINTS:
                del slot.checkpoints[min(slot.checkpoints)]
        return output.logits[0, -1]

    def erase(self, seq, start, stop):
        """Go back to the last checkpoint before the span, and read what is kept again."""
        slot = self.slots[seq]
        kept = slot.tokens[:start] + slot.tokens[stop:]
        slot.checkpoints = {length: cache for length, cache in slot.checkpoints.items() if length <= start}
        length = max(slot.checkpoints, default=0)
        slot.cache = copy.deepcopy(slot.checkpoints[length]) if length else self._empty_cache()
        slot.tokens = kept[:length]
        if kept[length:]:
            self.append(seq, kept[length:])

    def truncate(self, seq, length):
        if length < len(self.slots[seq].tokens):
            self.erase(seq, length, len(self.slots[seq].tokens))

    def fork(self, seq, new, length):
        source = self.slots[seq]
        # Nothing writes to a checkpoint, so the two can share them.
        self.slots[new] = Slot(copy.deepcopy(source.cache), list(source.tokens), dict(source.checkpoints))
        self.truncate(new, length)

    def save(self, seq):
        return list(self.slots[seq].tokens), copy.deepcopy(self.slots[seq].cache)

    def restore(self, seq, handle):
        slot = self._slot(seq)
        slot.tokens, slot.cache = copy.deepcopy(handle)
        slot.checkpoints = {}  # DELETE THIS LINE to break it: the checkpoints are those of the chat before.

    def close(self, seq):
        del self.slots[seq]

    forget = close
