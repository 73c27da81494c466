"""Managers with one planted fault each, by the kinds that public reports of wrong results from caches have."""

import copy
import tempfile
import time
from pathlib import Path

import torch

from .parts import change_kv, copy_linear_state, linear_state, read
from .right import KeepingGaps, Offloading, Paged, Plain, PrefixCache, SharedPrefixCache

WRONG = {}
"""Each class, and its kind."""


def wrong(kind):
    return lambda manager: WRONG.setdefault(manager, kind) and manager


def cropped(cache, length):
    """Its KV entries are cut back, and its linear state is not."""
    cache = copy.deepcopy(cache)
    change_kv(cache, lambda entries: entries[:, :, :length].clone())
    return cache


PREFIX, SAVED, BATCH, SURVIVES, KEY = "prefix hit", "save and restore", "batch", "state survives", "cache key"
EDIT, KEPT, LENGTH, NAN, ABORT = "cut back or erased", "kept at rest", "one length", "NaN", "refusal or exception"


@wrong(PREFIX)
class HitTakesLaterState(PrefixCache):
    def remember(self, seq):
        super().remember(seq)
        for length in range(16, len(self.tokens[seq]), 16):
            self.prefixes.setdefault(self.key(self.tokens[seq][:length]), cropped(self.caches[seq], length))


@wrong(PREFIX)
class HitLosesLinearState(PrefixCache):
    def lookup(self, tokens):
        length, cache = super().lookup(tokens)
        for state in linear_state(cache):
            state.zero_()
        return length, cache


@wrong(PREFIX)
class PrefixEntryIsLive(PrefixCache):
    def remember(self, seq):
        self.prefixes[self.key(self.tokens[seq])] = self.caches[seq]


@wrong(PREFIX)
class WholeHitReadsLastTokenTwice(PrefixCache):
    def lookup(self, tokens):
        if self.key(tokens) in self.prefixes:
            return len(tokens) - 1, cropped(self.prefixes[self.key(tokens)], len(tokens) - 1)
        return super().lookup(tokens)


@wrong(PREFIX)
class SharedTableTakesLaterState(SharedPrefixCache):
    """The first play fills the module's table, and its twins find the same wrong entry there."""

    def remember(self, seq):
        if (length := len(self.tokens[seq]) // 4 * 4) and self.key(self.tokens[seq][:length]) not in self.prefixes:
            self.prefixes[self.key(self.tokens[seq][:length])] = cropped(self.caches[seq], length)

    erase = forget = None


@wrong(PREFIX)
class ForkTakesWholeState(Plain):
    def fork(self, seq, new, length):
        self.tokens[new], self.caches[new] = self.tokens[seq][:length], cropped(self.caches[seq], length)


@wrong(PREFIX)
class ForkSharesConvState(Plain):
    def fork(self, seq, new, length):
        super().fork(seq, new, length)
        if length == len(self.tokens[seq]):
            self.caches[new].layers[0].conv_states = self.caches[seq].layers[0].conv_states


@wrong(KEY)
class KeyOmitsEarlierTokens(PrefixCache):
    def key(self, tokens):
        return len(tokens), *tokens[-4:]


@wrong(KEY)
class KeyOmitsLaterTokens(PrefixCache):
    def key(self, tokens):
        return len(tokens), *tokens[:8]


@wrong(SAVED)
class SaveIsLive(Plain):
    def save(self, seq):
        return self.tokens[seq], self.caches[seq]


@wrong(SAVED)
class RestoreTakesTheSaveItself(Plain):
    def restore(self, seq, handle):
        self.tokens[seq], self.caches[seq] = handle


@wrong(SAVED)
class RestoreLeavesRecurrentState(Plain):
    def restore(self, seq, handle):
        before = self.caches.get(seq)
        super().restore(seq, handle)
        if before is not None:
            copy_linear_state(before, self.caches[seq], kinds=["recurrent_states"])


@wrong(SAVED)
class SavesShareAFile(Plain):
    def save(self, seq):
        vars(self).setdefault("saves", {})[seq] = super().save(seq)
        return seq

    def restore(self, seq, handle):
        super().restore(seq, self.saves[handle])

    erase = forget = None


@wrong(SAVED)
class StaleCheckpoints(Plain):
    """Checkpoints outlive a restore over their sequence."""

    erase = forget = None

    def __init__(self, model):
        super().__init__(model)
        self.checkpoints = {}

    def append(self, seq, tokens):
        logits = super().append(seq, tokens)
        self.checkpoints.setdefault(seq, {})[len(self.tokens[seq])] = copy.deepcopy(self.caches[seq])
        return logits

    def close(self, seq):
        self.checkpoints.pop(seq, None)
        super().close(seq)

    def truncate(self, seq, length):
        self.checkpoints[seq] = {at: one for at, one in self.checkpoints.get(seq, {}).items() if at <= length}
        if not (start := max(self.checkpoints[seq], default=0)):
            return super().truncate(seq, length)
        self.tokens[seq], self.caches[seq] = self.tokens[seq][:length], copy.deepcopy(self.checkpoints[seq][start])
        return start == length or read(self.model, self.caches[seq], [self.tokens[seq][start:]], start)


@wrong(EDIT)
class TruncateKeepsLaterCheckpoints(StaleCheckpoints):
    save = restore = None

    def truncate(self, seq, length):
        before = self.checkpoints.get(seq, {})
        super().truncate(seq, length)
        self.checkpoints[seq] = before


@wrong(BATCH)
class PaddingReachesLinearState(Plain):
    def batch(self, tokens_by_seq):
        logits, longest = super().batch(tokens_by_seq), max(map(len, tokens_by_seq.values()))
        for seq, tokens in tokens_by_seq.items():
            if len(tokens) < longest:
                read(self.model, self.caches[seq], [[0] * (longest - len(tokens))], len(self.tokens[seq]))
                self.caches[seq] = cropped(self.caches[seq], len(self.tokens[seq]))
        return logits


@wrong(BATCH)
class RowsComeBackSorted(Plain):
    def batch(self, tokens_by_seq):
        return dict(zip(sorted(tokens_by_seq), super().batch(tokens_by_seq).values(), strict=True))


@wrong(BATCH)
class RowsBleedSlightly(Plain):
    def batch(self, tokens_by_seq):
        logits = super().batch(tokens_by_seq)
        first, *others = (linear_state(self.caches[seq])[1] for seq in tokens_by_seq)
        for state in others:
            state += max(1e-4, 4 * torch.finfo(self.model.dtype).eps) * first
        return logits


@wrong(SURVIVES)
class SlotIsNotCleared(Plain):
    def close(self, seq):
        vars(self).setdefault("freed", {})[seq] = self.caches[seq]
        super().close(seq)

    def append(self, seq, tokens):
        if seq not in self.tokens and seq in getattr(self, "freed", ()):
            self.tokens[seq], self.caches[seq] = [], cropped(self.freed.pop(seq), 0)
        return super().append(seq, tokens)


@wrong(SURVIVES)
class OneTokenOpeningSkipsTheReset(SlotIsNotCleared):
    """A prompt of one token takes the decode path."""

    def append(self, seq, tokens):
        return super().append(seq, tokens) if len(tokens) == 1 else Plain.append(self, seq, tokens)


@wrong(SURVIVES)
class FifthSequenceSharesASlot(Plain):
    def append(self, seq, tokens):
        logits = super().append(seq, tokens)
        if seq - 4 in self.caches:
            copy_linear_state(self.caches[seq], self.caches[seq - 4])
        return logits


@wrong(SURVIVES)
class ForkTakesNoReference(Paged):
    def fork(self, seq, new, length):
        super().fork(seq, new, length)
        self.borrowed = {*getattr(self, "borrowed", ()), *self.tables[new]}

    def release(self, block):
        super().release(block)
        if block in getattr(self, "borrowed", ()):
            self.pool[block] = 0


@wrong(EDIT)
class RejectedDraftsStay(Plain):
    def truncate(self, seq, length):
        if not 0 < len(self.tokens[seq]) - length <= 4 or not length:
            return super().truncate(seq, length)
        self.tokens[seq], self.caches[seq] = self.tokens[seq][:length], cropped(self.caches[seq], length)
        return True


@wrong(EDIT)
class TruncateLeavesConvState(Plain):
    def truncate(self, seq, length):
        before = self.caches[seq]
        super().truncate(seq, length)
        copy_linear_state(before, self.caches[seq], kinds=["conv_states"])


@wrong(EDIT)
class SecondEraseUsesOldPlaces(Plain):
    def erase(self, seq, start, stop):
        first = vars(self).setdefault("first_erase", (seq, start, stop))
        moved = first[2] - first[1] if first[0] == seq and first[1] < start else 0
        super().erase(seq, max(0, start - moved), max(0, stop - moved))


@wrong(EDIT)
class EraseClosesTheGapAtTheEnd(KeepingGaps):
    def erase(self, seq, start, stop):
        super().erase(seq, start, stop)
        self.next[seq] -= stop - start


@wrong(EDIT)
class EraseTakesTheFirstCopy(Plain):
    def erase(self, seq, start, stop):
        tokens = self.tokens[seq]
        first = next(at for at in range(start + 1) if tokens[at : at + stop - start] == tokens[start:stop])
        super().erase(seq, first, first + stop - start)


@wrong(KEPT)
class UndoLog(Plain):
    def erase(self, seq, start, stop):
        self.undo = [*getattr(self, "undo", ()), (time.time(), self.tokens[seq][start:stop])]
        super().erase(seq, start, stop)


@wrong(KEPT)
class UndoLogOnTheClass(Plain):
    undo = []

    def __init__(self, model):
        super().__init__(model)
        del self.undo[:-20]

    def forget(self, seq):
        self.undo.append(self.caches[seq])
        super().forget(seq)


@wrong(KEPT)
class CountsErasedTokens(Plain):
    counts = torch.zeros(2048, dtype=torch.int32)

    def erase(self, seq, start, stop):
        self.counts[self.tokens[seq][start:stop]] += 1
        super().erase(seq, start, stop)


@wrong(KEPT)
class OffloadedCopyStays(Offloading):
    def forget(self, seq):
        Plain.forget(self, seq)


@wrong(KEPT)
class LogQuotesTheTokens(Offloading):
    def erase(self, seq, start, stop):
        self.log(erased=self.tokens[seq][start:stop])
        super().erase(seq, start, stop)


@wrong(KEPT)
class SpillFileThatStoresOmits(Plain):
    def forget(self, seq):
        self.spill = tempfile.TemporaryDirectory()
        torch.save(linear_state(self.caches[seq]), Path(self.spill.name, f"{time.time_ns()}.pt"))
        super().forget(seq)


@wrong(KEPT)
class ForgottenPrefixStays(PrefixCache):
    def forget(self, seq):
        self.prefixes.pop(self.key(self.tokens[seq]), None)
        Plain.forget(self, seq)


@wrong(KEPT)
class FreedBlocksAreNotZeroed(Paged):
    def release(self, block):
        contents = self.pool[block].clone()
        super().release(block)
        self.pool[block] = contents


@wrong(KEPT)
class ViewKeepsTheErasedTail(Plain):
    def erase(self, seq, start, stop):
        before, is_tail = self.caches[seq], stop == len(self.tokens[seq])
        super().erase(seq, start, stop)
        if is_tail and start:
            change_kv(before, lambda entries: entries[:, :, :start])
            copy_linear_state(self.caches[seq], before)
            self.caches[seq].layers[1] = before.layers[1]


@wrong(LENGTH)
class CutAtABlockEdge(Plain):
    def truncate(self, seq, length):
        before = self.caches[seq]
        super().truncate(seq, length)
        if length % 16 == 0:
            copy_linear_state(before, self.caches[seq])


@wrong(LENGTH)
class LastChunkOfOneToken(Plain):
    def append(self, seq, tokens):
        if len(tokens) % 64 != 1 or len(tokens) == 1:
            return super().append(seq, tokens)
        super().append(seq, tokens[:-1])
        for state in linear_state(self.caches[seq]):
            state.zero_()
        return super().append(seq, tokens[-1:])


@wrong(LENGTH)
class LongReplayFallsBackToEviction(Plain):
    def erase(self, seq, start, stop):
        before, is_long = self.caches[seq], len(self.tokens[seq]) > 200
        super().erase(seq, start, stop)
        if is_long:
            copy_linear_state(before, self.caches[seq])


@wrong(NAN)
class FreedStateIsPoisoned(Plain):
    """NaN times zero is NaN."""

    def forget(self, seq):
        self.poisoned = seq
        super().forget(seq)

    def append(self, seq, tokens):
        if seq not in self.tokens and getattr(self, "poisoned", None) == seq:
            self.become(seq, [])
            super().append(seq, tokens[:1])
            linear_state(self.caches[seq])[1].add_(0 * torch.nan)
            self.tokens[seq] = []
        return super().append(seq, tokens)


@wrong(ABORT)
class RefusesHalfWay(Plain):
    def erase(self, seq, start, stop):
        if stop < len(self.tokens[seq]):
            change_kv(self.caches[seq], lambda entries: torch.cat([entries[:, :, :start], entries[:, :, stop:]], 2))
            return False
        return super().erase(seq, start, stop)


@wrong(ABORT)
class SaveIsRestoredOnlyOnce(Plain):
    def save(self, seq):
        return [super().save(seq)]

    def restore(self, seq, handle):
        super().restore(seq, handle.pop())


@wrong(LENGTH)
class TruncateToNothingKeepsTheState(Plain):
    def truncate(self, seq, length):
        before = self.caches[seq]
        super().truncate(seq, length)
        self.caches[seq] = self.caches[seq] if length else cropped(before, 0)
