"""mlx-lm's server, with the fault that FAULT_FILE names at the time. With none, it is the stock server."""

import copy
import os
from pathlib import Path

from mlx_lm import server
from mlx_lm.models.cache import KVCache, LRUPromptCache

stock_fetch, stock_insert = LRUPromptCache.fetch_nearest_cache, LRUPromptCache.insert_cache
latest = []


def insert(self, model, tokens, cache, **options):
    latest[:] = cache
    stock_insert(self, model, tokens, cache, **options)


def fetch(self, model, tokens):
    """The previous request's linear state: `edit` takes it with a cache hit, and `next-request` without one."""
    cache, rest = stock_fetch(self, model, tokens)
    if not latest or Path(os.environ["FAULT_FILE"]).read_text() != ("edit" if cache else "next-request"):
        return cache, rest
    layers = zip(cache or [KVCache() for _ in latest], latest, strict=True)
    return [own if isinstance(old, KVCache) else copy.deepcopy(old) for own, old in layers], rest


LRUPromptCache.fetch_nearest_cache, LRUPromptCache.insert_cache = fetch, insert
server.main()
