"""Sparse attention's indexer, which keeps keys of its own and picks the KV entries that each token attends to.

A stock cache holds one indexer key for each complete group of tokens, and the raw inputs of the incomplete group,
its tail. In a batch, each KV entry carries its share of those as extra channels of its values. So they are dropped,
copied and compared together with it, as in a paged cache.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from vestige.backends.transformers.model.cache import INDEXED_LAYERS, Cache


@dataclass(frozen=True)
class Indexer:
    """One layer's. `held` is [contexts, columns], and says which columns hold a KV entry."""

    name: str
    group: int
    key_size: int
    tail_size: int
    """0 where each token is a group of its own."""
    value_size: int

    def channels(self, heads: int) -> int:
        """How many each head's values gain."""
        return -(-(self.key_size + self.tail_size) // heads)

    def pack(self, keys: Tensor, tail: Tensor | None, held: Tensor, heads: int) -> Tensor:
        """From a stock cache's tensors to the extra channels, [contexts, heads, columns, channels]."""
        ranks = (held.cumsum(1) - 1).clamp(min=0)
        is_grouped = ranks < held.sum(1, keepdim=True) // self.group * self.group
        parts = [_picked(keys, ranks // self.group, held & is_grouped)]
        if tail is not None and self.tail_size:
            parts.append(_picked(tail, ranks % self.group, held & ~is_grouped))
        flat = torch.cat(parts, 2)
        flat = pad(flat, (0, heads * self.channels(heads) - flat.shape[2]))
        return torch.unflatten(flat, 2, (heads, -1)).transpose(1, 2)

    def unpack(self, values: Tensor, held: Tensor) -> tuple[Tensor, Tensor | None]:
        """From values with their extra channels to copies of a stock cache's keys and tail."""
        flat = values[..., self.value_size :].transpose(1, 2).flatten(2)
        counts, in_order = held.sum(1, keepdim=True), pad((~held).byte().argsort(dim=1, stable=True), (0, 1))

        def of_ranks(ranks: Tensor) -> Tensor:
            return _picked(flat, in_order.gather(1, ranks.clamp(max=held.shape[1])), ranks < counts)

        last_of_each = torch.arange(-(-held.shape[1] // self.group), device=held.device) * self.group + self.group - 1
        keys = of_ranks(last_of_each.expand(len(held), -1))[..., : self.key_size].clone()
        if not self.tail_size:
            return keys, None
        ungrouped = counts // self.group * self.group + torch.arange(self.group, device=held.device)
        return keys, of_ranks(ungrouped)[..., self.key_size : self.key_size + self.tail_size].clone()


def _picked(tensor: Tensor, indices: Tensor, where: Tensor) -> Tensor:
    """`tensor[context, index]` of [contexts, count, size]. Zeros where not `where`, and past its end."""
    count = tensor.shape[1]
    indices = indices.clamp(max=count).masked_fill(~where, count)
    return pad(tensor, (0, 0, 0, 1)).gather(1, indices[..., None].expand(-1, -1, tensor.shape[2]))


class IndexedCall:
    """Lets the model's own indexer run in one call on a batch, which it sees as a stock one padded on the left."""

    def __init__(self, before: Tensor, after: Tensor, keep: Callable[[int, Tensor], None] | None = None) -> None:
        """Which columns are held `before` and `after` the call. `keep(layer, values)` gets the new extra channels."""
        self.before, self.after, self.keep = before, after, keep
        columns = after.shape[1]
        padding = columns - after.sum(1, keepdim=True)
        self.attention_mask = (torch.arange(columns, device=after.device) >= padding).long()
        self._places = (padding + after.cumsum(1) - 1).clamp(min=0)

    def size(self, cache: Cache, tokens: int) -> None:
        """Make a pass-through cache report that batch's length."""
        for layer in cache.layers:
            if isinstance(layer, INDEXED_LAYERS):
                vars(layer)["get_seq_length"] = lambda: self.after.shape[1] - tokens

    def lend(self, layer: Any, index: int, indexer: Indexer, values: Tensor, done: Callable[[], None]) -> None:
        """Give a pass-through layer its indexer's tensors, and take them back once it has updated them."""
        keys, tail = indexer.unpack(values, self.before.to(values.device))
        layer.compressed_states = {indexer.name: keys}
        layer.compression_tails = {} if tail is None else {indexer.name: tail}
        update = partial(type(layer).update_compressed_states, layer)

        def update_and_keep(*args: Any, **kwargs: Any) -> Tensor:
            keys: Tensor = update(*args, **kwargs)
            if self.keep:
                tail = layer.compression_tails.get(indexer.name)
                self.keep(index, indexer.pack(keys, tail, self.after.to(keys.device), values.shape[1]))
            # The layer refers to this function, so nothing else would free the tensors before the next collection.
            del layer.update_compressed_states
            done()
            return keys

        layer.update_compressed_states = update_and_keep

    def picks_by_column(self, picks: Tensor) -> Tensor:
        """From the indexer's float mask over the padded batch to one over the columns."""
        return picks.gather(3, self._places.to(picks.device)[:, None, None].expand_as(picks))
