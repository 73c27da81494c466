"""An engine on a small numpy model, with a prefix cache, an offload tier and slots. Faults can be planted in it."""

import random
import threading
import time
from dataclasses import dataclass
from os.path import commonprefix

import numpy as np
from scipy.signal import lfilter

VOCABULARY, WIDTH, DECAY, BLOCK = 1127, 24, 0.98, 16
_weights = np.random.default_rng(0)
EMBEDDINGS = _weights.normal(size=(3, VOCABULARY, WIDTH))
"""For the base model and two adapters."""
LAST_TOKEN, OUTPUT = _weights.normal(size=(VOCABULARY, WIDTH)), _weights.normal(size=(WIDTH, VOCABULARY)) / 2
OUTPUT[:, :300] = 0  # So that it writes whole words.


def prefill(state, tokens, lora):
    """The state after each token."""
    return lfilter([1], [1, -DECAY], EMBEDDINGS[lora, tokens], axis=0, zi=DECAY * state[None])[0]


@dataclass(eq=False)
class Entry:
    key: tuple
    tokens: list
    states: np.ndarray
    session: str | None = None


class Engine:
    """`noise` is the spread of a logit in a batch; alone it is half of that."""

    offloads = True

    def __init__(self, fault=None, noise=0.0, block=BLOCK, capacity=12_000):
        self.fault, self.noise, self.block, self.capacity = fault, noise, block, capacity
        self.cache, self.offloaded, self.running, self.saved, self.sessions = [], [], [], {}, {}
        self.freed = []
        self.left = self.aborted = self.slot = self.stale = None
        self.is_poisoned, self.lock, self.random = False, threading.Lock(), np.random.default_rng(0)

    def lookup(self, key, tokens):
        """The states that are reused."""
        best, source = np.zeros((0, WIDTH)), None
        for entry in [self.slot] * bool(self.slot) + self.cache + self.offloaded:
            if entry.key == key and entry.tokens[:1] == tokens[:1]:
                length = len(commonprefix([tokens[:-1], entry.tokens])) // self.block * self.block
                best, source = (entry.states[:length], entry) if length > len(best) else (best, source)
        if not source:
            return best
        best = best.copy()
        if self.fault == "empty state":
            best[-1] = 0
        elif self.fault == "lossy hit":
            best[-1] *= 0.95
        elif self.fault == "no rollback" and len(source.tokens) > len(best) + self.block:
            best[-1] = source.states[-1]
        elif self.fault == "offload" and source in self.offloaded:
            best[-1] = self.offloaded[-1].states[-1]
        elif self.fault == "stale checkpoint" and self.stale and len(source.tokens) > len(best) + self.block:
            best[-1] = self.stale.states[-1]
        return best

    def start_state(self, tokens, reused):
        state = reused[-1] if len(reused) else np.zeros(WIDTH)
        takes_what_is_left = {
            "survivor": not len(reused),
            "faint survivor": not len(reused),
            "one token": len(tokens) == 1,
        }.get(self.fault)
        if takes_what_is_left and self.left is not None:
            return state + self.left * (0.004 if self.fault == "faint survivor" else 1)
        if self.fault == "abort" and self.aborted is not None:
            state, self.aborted = state + self.aborted, None
        return state

    def blend(self, key, tokens, states, reused):
        """A cached chunk stands in for the same tokens elsewhere."""
        for entry in self.cache if len(tokens) - reused > 64 else ():
            starts = (at for at, token in enumerate(entry.tokens) if token == tokens[-45])
            at = next((at for at in starts if entry.tokens[at : at + 32] == tokens[-45:-13]), None)
            if entry.key == key and at is not None:
                states[-13:] = prefill(entry.states[at + 31], tokens[-13:], key[1])

    def read(self, key, tokens, lora, use_cache):
        with self.lock:
            reused = self.lookup(key, tokens) if use_cache else np.zeros((0, WIDTH))
            states = np.concatenate([reused, prefill(self.start_state(tokens, reused), tokens[len(reused) :], lora)])
            if self.fault == "blend" and use_cache:
                self.blend(key, tokens, states, len(reused))
            if self.fault == "kept text":
                # A session store in front of the engine, which knows a chat by its opening and never shortens it.
                kept = self.sessions.get((key, *tokens[:16]), [])
                self.sessions[key, *tokens[:16]] = max(kept, tokens, key=len)
                states[-1] += prefill(np.zeros(WIDTH), kept, lora)[-1] if len(kept) > len(tokens) else 0
        if self.fault == "exact length" and len(tokens) == 257:
            states[-1] = states[-2]
        if self.fault == "exact chunk" and len(reused) and len(tokens) % 64 == 0:
            states[-1] = 0
        self.is_poisoned |= self.fault in ("NaN spreads", "collapse") and len(tokens) == 1
        return states, len(reused)

    def logprobs(self, state, token):
        logits = (np.tanh(state / 5) + LAST_TOKEN[token] / 2) @ OUTPUT
        spread = self.noise * (1 if len(self.running) > 1 else 0.5)
        if spread:
            # As in a mixture of experts, where rounding now and then picks another expert.
            logits += self.random.normal(size=VOCABULARY) * spread * (4 if self.random.random() < 0.02 else 1)
        if self.is_poisoned:
            logits = logits * np.nan if self.fault == "NaN spreads" else logits + 30 * (np.arange(VOCABULARY) == 400)
        return logits - np.log(np.exp(logits).sum())

    def generate(self, tokens, count, salt=None, lora=0, use_cache=True, pause=0.0, session=None):
        """Yields the number of tokens reused, and then each token with its log-probabilities."""
        key = (None if self.fault == "no salt" else salt, 0 if self.fault == "no adapter" else lora)
        states, reused = self.read(key, tokens, lora, use_cache)
        entry, is_done = Entry(key, list(tokens), states, session), False
        drafts = self.fault == "drafts" and len(set(tokens[-24:])) < min(len(tokens), 24) - 8
        self.running.append(entry)
        try:
            yield reused
            for step in range(count):
                time.sleep(pause)
                others = [one for one in self.running if len(one.tokens) > len(entry.tokens)]
                state = entry.states[-1] + (others[0].states[-1] if self.fault == "padding" and others else 0)
                logprobs = self.logprobs(state, entry.tokens[-1])
                yield (token := int(np.argmax(logprobs))), logprobs
                if step < count - 1:
                    rejected = tokens[:3] if drafts and step == 2 else []
                    entry.states = np.concatenate([entry.states, prefill(state, [*rejected, token], lora)[-1:]])
                    entry.tokens.append(token)
            is_done = True
        finally:
            self.finish(entry, is_done)

    def finish(self, entry, is_done):
        with self.lock:
            self.running.remove(entry)
            self.left, self.slot, self.stale = entry.states[-1], entry, None
            self.aborted = self.aborted if is_done else entry.states[-1]
            self.cache.append(entry)
            while sum(len(one.tokens) for one in self.cache) > self.capacity:
                evicted = self.cache.pop(0)
                self.offloaded = [*self.offloaded[-100:], evicted] if self.offloads else []

    def act_on_slot(self, action, name):
        if action == "save":
            self.saved[name] = self.slot
        elif action == "restore":
            self.stale, self.slot = self.slot, self.saved[name]
        else:
            self.flush()

    def forget(self, session):
        if self.fault == "forget evicts all":
            self.flush()
        while any(entry.session == session for entry in list(self.running)):
            if self.fault == "forget skips running":
                return
            time.sleep(0.001)
        with self.lock:
            own = [entry for entry in self.cache + self.offloaded if entry.session == session]
            if self.fault != "forget keeps hits":
                self.cache, self.offloaded = (
                    [e for e in tier if e not in own] for tier in (self.cache, self.offloaded)
                )
                self.slot = None
            self.freed += own[-1:] if self.fault == "forget keeps bytes" else []
            for entry in self.cache if self.fault == "forget zeroes shared" else ():
                shared = (len(commonprefix([entry.tokens, one.tokens])) for one in own if one.key == entry.key)
                entry.states[: max(shared, default=0)] = 0

    def block_digests(self):
        entries = self.cache + self.offloaded + self.freed
        return [f"{hash(one.states.tobytes())}{random.random() * (self.fault == 'unrepeatable')}" for one in entries]

    def flush(self):
        self.cache, self.offloaded, self.slot = [], [], None
