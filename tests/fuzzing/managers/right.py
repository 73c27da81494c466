"""Managers that keep the contract, each in its own style. None may ever fail."""

import copy
import json
import pickle
import tempfile
import time
import uuid
from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import torch

from .parts import attention_layers, change_kv, empty, joined, read


class Plain:
    """Prefills everything again after any edit."""

    def __init__(self, model):
        self.model, self.tokens, self.caches = model, {}, {}

    def append(self, seq, tokens):
        if seq not in self.tokens:
            self.become(seq, [])
        logits = read(self.model, self.caches[seq], [tokens], len(self.tokens[seq]))[0]
        self.tokens[seq] = self.tokens[seq] + tokens
        return logits

    def become(self, seq, tokens):
        self.tokens[seq], self.caches[seq] = list(tokens), empty(self.model)
        if tokens:
            read(self.model, self.caches[seq], [tokens], 0)

    def close(self, seq):
        del self.tokens[seq], self.caches[seq]

    def forget(self, seq):
        Plain.close(self, seq)

    def truncate(self, seq, length):
        self.become(seq, self.tokens[seq][:length])

    def erase(self, seq, start, stop):
        self.become(seq, self.tokens[seq][:start] + self.tokens[seq][stop:])

    def fork(self, seq, new, length):
        if length == len(self.tokens[seq]):
            self.tokens[new], self.caches[new] = self.tokens[seq], copy.deepcopy(self.caches[seq])
        else:
            self.become(new, self.tokens[seq][:length])

    def save(self, seq):
        return copy.deepcopy((self.tokens[seq], self.caches[seq]))

    def restore(self, seq, handle):
        self.tokens[seq], self.caches[seq] = copy.deepcopy(handle)

    def batch(self, tokens_by_seq):
        return {seq: self.append(seq, tokens) for seq, tokens in tokens_by_seq.items()}


class Batching(Plain):
    """Rows of one shape share a forward call. Logits are arrays of [1, vocabulary]."""

    def append(self, seq, tokens):
        return self.batch({seq: tokens})[seq]

    def batch(self, tokens_by_seq):
        alike, logits = defaultdict(list), {}
        for seq, tokens in tokens_by_seq.items():
            if seq not in self.tokens:
                self.become(seq, [])
            alike[len(self.tokens[seq]), len(tokens)].append(seq)
        for (position, _), seqs in alike.items():
            cache = joined([self.caches[seq] for seq in seqs], torch.cat)
            found = read(self.model, cache, [tokens_by_seq[seq] for seq in seqs], position)
            for row, seq in enumerate(seqs):
                self.caches[seq] = joined([cache], lambda tensors, row=row: tensors[0][row : row + 1].clone())
                self.tokens[seq] = self.tokens[seq] + tokens_by_seq[seq]
                logits[seq] = found[row : row + 1].float().cpu().numpy()
        return logits


class Refusing(Plain):
    """Does only what a recurrent state allows with no replay, and has room for three sequences."""

    def truncate(self, seq, length):
        return length == len(self.tokens[seq])

    def erase(self, seq, start, stop):
        return False

    def fork(self, seq, new, length):
        return length == len(self.tokens[seq]) and len(self.tokens) < 3 and super().fork(seq, new, length)

    def save(self, seq):
        return len(self.tokens[seq]) < 40 and super().save(seq)


class PrefixCache(Plain):
    """Keeps the state after every call, and resumes a new sequence from the longest that it begins with."""

    def __init__(self, model):
        super().__init__(model)
        self.prefixes = {}

    def key(self, tokens):
        return tuple(tokens)

    def lookup(self, tokens):
        lengths = range(len(tokens) - 1, 0, -1)
        length = next((length for length in lengths if self.key(tokens[:length]) in self.prefixes), 0)
        return length, copy.deepcopy(self.prefixes[self.key(tokens[:length])]) if length else empty(self.model)

    def append(self, seq, tokens):
        if seq not in self.tokens:
            length, self.caches[seq] = self.lookup(tokens)
            self.tokens[seq], tokens = tokens[:length], tokens[length:]
        logits = super().append(seq, tokens)
        self.remember(seq)
        return logits

    def remember(self, seq):
        self.prefixes[self.key(self.tokens[seq])] = copy.deepcopy(self.caches[seq])

    def erase(self, seq, start, stop):
        self.prefixes.clear()  # An entry from before an earlier edit may hold the span at any place.
        super().erase(seq, start, stop)

    def forget(self, seq):
        self.prefixes.clear()
        super().forget(seq)


_SHARED_PREFIXES = {}


class SharedPrefixCache(PrefixCache):
    """Its table belongs to the module, and so outlives it."""

    def __init__(self, model):
        super().__init__(model)
        self.prefixes = _SHARED_PREFIXES.setdefault((type(self), model), {})

    def remember(self, seq):
        super().remember(seq)
        if len(self.prefixes) > 24:
            del self.prefixes[next(iter(self.prefixes))]

    def stores(self):
        return {"prefixes": self.prefixes}


@dataclass(eq=False)
class Node:
    tokens: list
    cache: object
    children: list
    used: float = 0.0


class Radix(Plain):
    """A tree of runs of tokens, each with the state after it and the time of its last use."""

    erase = None

    def __init__(self, model):
        super().__init__(model)
        self.root = Node([], empty(model), [])

    def _descend(self, tokens):
        node, length = self.root, 0
        while child := next((one for one in node.children if self._fits(one, tokens[length:-1])), None):
            node, length, child.used = child, length + len(child.tokens), time.monotonic()
        return node, length

    def _fits(self, node, tokens):
        return node.tokens == tokens[: len(node.tokens)]

    def append(self, seq, tokens):
        whole = self.tokens.get(seq, []) + tokens
        node, length = self._descend(whole)
        if length > len(self.tokens.get(seq, [])):
            self.tokens[seq], self.caches[seq] = whole[:length], copy.deepcopy(node.cache)
        logits = super().append(seq, whole[len(self.tokens.get(seq, [])) :])
        node.children.append(Node(whole[length:], copy.deepcopy(self.caches[seq]), [], time.monotonic()))
        return logits

    def forget(self, seq):
        self.root.children = [one for one in self.root.children if one.tokens[:1] != self.tokens[seq][:1]]
        super().forget(seq)


class Paged:
    """KV entries lie in blocks of one pool, which forks share. Each block also has the linear state at its end."""

    BLOCK, BLOCKS = 16, 400

    def __init__(self, model):
        self.model, self.tables, self.users, self.blocks, self.pool = model, {}, Counter(), {}, None

    def _tokens(self, seq):
        return [token for block in self.tables[seq] for token in self.blocks[block][0]]

    def _gathered(self, seq):
        if not self.tables[seq]:
            return empty(self.model)
        cache, length = copy.deepcopy(self.blocks[self.tables[seq][-1]][1]), len(self._tokens(seq))
        entries = self.pool[self.tables[seq]].permute(1, 2, 3, 0, 4, 5).flatten(3, 4)[:, :, None, :, :length]
        for layer, (keys, values) in zip(attention_layers(cache), entries, strict=True):
            layer.keys, layer.values = keys, values
        return cache

    def _new_block(self, tokens, cache, start, linear):
        entries = torch.stack([torch.cat([one.keys, one.values]) for one in attention_layers(cache)])
        if self.pool is None:
            self.pool = entries.new_zeros(self.BLOCKS, *entries.shape[:3], self.BLOCK, entries.shape[4])
        block = next(block for block in count() if not self.users[block])
        self.pool[block, :, :, :, : len(tokens)] = entries[:, :, :, start : start + len(tokens)]
        self.blocks[block], self.users[block] = (tokens, linear), 1
        return block

    def release(self, block):
        self.users[block] -= 1
        if not self.users[block]:
            self.pool[block] = 0
            del self.blocks[block]

    def _cut(self, seq, length):
        """To the last whole block within `length` that has a linear state. Returns the number of tokens left."""
        table = self.tables[seq]
        while table and (len(table) * self.BLOCK > length or self.blocks[table[-1]][1] is None):
            self.release(table.pop())
        return len(table) * self.BLOCK

    def _write(self, seq, tokens, keep):
        """Hold `tokens`, of which the first `keep` are held already."""
        start = self._cut(seq, min(keep, max(0, len(tokens) - 1)))
        cache, whole_blocks = self._gathered(seq), len(tokens) // self.BLOCK * self.BLOCK
        for stop in sorted({stop for stop in (whole_blocks, len(tokens)) if stop > start}):
            logits = read(self.model, cache, [tokens[start:stop]], start)
            linear = copy.deepcopy(cache)
            change_kv(linear, lambda entries: entries[:, :, :0].clone())
            for at in range(start, stop, self.BLOCK):
                state = linear if at + self.BLOCK >= stop else None
                self.tables[seq].append(self._new_block(tokens[at : min(at + self.BLOCK, stop)], cache, at, state))
            start = stop
        return logits if tokens else None

    def append(self, seq, tokens):
        self.tables.setdefault(seq, [])
        held = self._tokens(seq)
        return self._write(seq, held + tokens, len(held))

    def erase(self, seq, start, stop):
        held = self._tokens(seq)
        self._write(seq, held[:start] + held[stop:], start)

    def truncate(self, seq, length):
        self._write(seq, self._tokens(seq)[:length], length)

    def fork(self, seq, new, length):
        self.tables[new] = list(self.tables[seq])
        self.users.update(self.tables[new])
        if length < len(self._tokens(seq)):
            self.truncate(new, length)

    def close(self, seq):
        self._cut(seq, 0)
        del self.tables[seq]

    forget = close


@dataclass
class Offloaded:
    tokens: list
    cache: object
    written: float


class Offloading(Plain):
    """Saves go to files with random names and a time in them, and every step to a log."""

    def __init__(self, model):
        super().__init__(model)
        self.folder, self.files, self.name = tempfile.TemporaryDirectory(), defaultdict(list), uuid.uuid4()

    def stores(self):
        return {"disk": Path(self.folder.name)}

    def log(self, **fields):
        with Path(self.folder.name, "log.jsonl").open("a") as file:
            print(json.dumps({"time": time.time(), "request": uuid.uuid4().hex, **fields}), file=file)

    def append(self, seq, tokens):
        self.log(seq=seq, count=len(tokens))
        return super().append(seq, tokens)

    def save(self, seq):
        path = Path(self.folder.name, f"{uuid.uuid4().hex}.pickle")
        path.write_bytes(pickle.dumps(Offloaded(self.tokens[seq], self.caches[seq], time.time())))
        self.files[seq].append(path)
        return path

    def restore(self, seq, handle):
        saved = pickle.loads(handle.read_bytes())
        self.tokens[seq], self.caches[seq] = saved.tokens, saved.cache

    def delete_saves(self, seq):
        for path in self.files.pop(seq, ()):
            path.unlink()

    def erase(self, seq, start, stop):
        self.delete_saves(seq)
        super().erase(seq, start, stop)

    def forget(self, seq):
        self.delete_saves(seq)
        super().forget(seq)


class KeepingGaps:
    """The tokens after an erased span keep their positions."""

    def __init__(self, model):
        self.model, self.entries, self.caches, self.next = model, {}, {}, {}

    def append(self, seq, tokens):
        if seq not in self.entries:
            self.become(seq, [], 0)
        logits = read(self.model, self.caches[seq], [tokens], self.next[seq])
        self.entries[seq] += zip(count(self.next[seq]), tokens)
        self.next[seq] += len(tokens)
        return logits

    def skip(self, seq, count):
        self.next[seq] += count

    def become(self, seq, entries, next_position):
        self.entries[seq], self.caches[seq], runs = [], empty(self.model), defaultdict(list)
        for index, (position, token) in enumerate(entries):
            runs[position - index].append(token)
        for offset, tokens in runs.items():
            self.next[seq] = offset + len(self.entries[seq])
            self.append(seq, tokens)
        self.next[seq] = next_position

    def erase(self, seq, start, stop):
        self.become(seq, self.entries[seq][:start] + self.entries[seq][stop:], self.next[seq])

    def fork(self, seq, new, length):
        kept = self.entries[seq][:length]
        self.become(new, kept, kept[-1][0] + 1 if kept else 0)

    def truncate(self, seq, length):
        self.fork(seq, seq, length)


class Metered(Plain):
    """Clocks and UUIDs in many places, some on its class, where they pile up."""

    requests, serials = [], count()

    def __init__(self, model):
        super().__init__(model)
        self.started, self.spans, self.itself = int(time.time()), {}, self
        del self.requests[:-50]

    def append(self, seq, tokens):
        began = time.perf_counter()
        logits = super().append(seq, tokens)
        self.spans[uuid.uuid4().hex] = {"ms": round(1000 * (time.perf_counter() - began)), "at": time.ctime()}
        self.requests.append(f"{next(self.serials)} {time.time()} seq={seq}")
        self.last_used = torch.tensor([time.time()], dtype=torch.float64)
        return logits


RIGHT = [Plain, Batching, Refusing, PrefixCache, SharedPrefixCache, Radix, Paged, Offloading, KeepingGaps, Metered]
