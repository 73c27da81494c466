"""Draws scripts as chat applications behave. Uniformly random steps seldom build the state that a fault needs."""

import random
from collections.abc import Callable
from typing import Any

from vestige.fuzzing.manager.ledger import Ledger, Rules
from vestige.fuzzing.manager.steps import DIALECT, PROBE, appending
from vestige.fuzzing.script import Script, Step

_SHORT = (1, 1, 2, 3, 4, 5, 7, 9, 13)
_BLOCKS = (4, 8, 8, 16, 16, 16, 32, 32, 64, 64)
_LONG_BLOCKS = (128, 256, 128, 512, 128, 256, 128, 256, 128, 1024)
_LONG_EVERY, _CROWDED_EVERY, _LASTING_EVERY = 9, 25, 20
_LONGEST_PROBE = 3
_NEEDS = {"regenerate": "truncate", "draft": "truncate", "park": "restore", "rewind": "restore"}
"""The operation behind a move, where it is not the move's own name."""
_OPTIONAL_MOVES = ("regenerate", "draft", "erase", "fork", "park", "rewind", "close", "forget", "batch")


class _Application:
    """One script in the making. Its ledger assumes that nothing is refused."""

    def __init__(self, rng: random.Random, rules: Rules, block: int, most_open: int) -> None:
        self.rng, self.rules, self.block, self.most_open = rng, rules, block, most_open
        self.ledger = Ledger(rules)
        self.current = 0
        self.tokens_drawn = 0

    def chance(self, share: float) -> bool:
        return self.rng.random() < share

    def do(self, op: str, seq: int, **args: Any) -> None:
        self.add(Step(op=op, seq=seq, args=args))

    def add(self, step: Step) -> None:
        for fitted in self.ledger.playable([step]):
            self.ledger.record(fitted)
            self.current = fitted.seq

    def held(self, seq: int) -> tuple[int, ...]:
        return self.ledger.open[seq].tokens if seq in self.ledger.open else ()

    def some_chat(self) -> int:
        """Mostly the one that was last used, since a fault needs several steps on one sequence."""
        if not self.ledger.open:
            self.new_chat()
        is_current = self.current in self.ledger.open and self.chance(0.7)
        return self.current if is_current else self.rng.choice(sorted(self.ledger.open) or [0])

    def free_number(self) -> int | None:
        return next((seq for seq in range(self.most_open) if seq not in self.ledger.open), None)

    def near_an_edge(self, edge: int) -> int:
        return edge + self.rng.choice((-1, 0, 0, 1))

    def new_tokens(self, held: int, count: int | None = None) -> list[int]:
        """By default, a few; or a block of them; or as many as fill the sequence to the edge of a block."""
        if count is None:
            block = min(self.block, 64) if self.tokens_drawn else self.block
            blocks = held // block + (2 if block < 64 and self.chance(0.25) else 1)
            edges = [self.near_an_edge(blocks * block) - held] * 2
            edges += [self.near_an_edge(block), block + self.rng.randint(2, min(block, 64))]
            count = self.rng.choice(edges if block > 64 or self.chance(0.55) else _SHORT)
        count = max(1, min(count, self.rules.max_context - _LONGEST_PROBE - held))
        self.tokens_drawn += count
        return list(range(self.tokens_drawn - count, self.tokens_drawn))

    def a_place(self, tokens: tuple[int, ...]) -> int:
        """A length to cut at: where a turn began, at the edge of a block, near either end, or anywhere."""
        rng, length = self.rng, len(tokens)
        states = {held.tokens for state in self.ledger.history for held in state.values()}
        turns = sorted(len(one) for one in states if 0 < len(one) < length and one == tokens[: len(one)])
        blocks = [size for size in (self.block, self.block, 16, 4) if size <= length]
        block = rng.choice(blocks or [1])
        edge = self.near_an_edge(rng.randint(1, max(1, length // block)) * block)
        anywhere = rng.randint(1, max(1, length - 1))
        places = [*[rng.choice(turns or [anywhere])] * 3, edge, edge, edge, anywhere, anywhere]
        return max(1, min(length - 1, rng.choice([*places, length - 1, length - rng.randint(2, 9), 1])))

    def opening(self) -> list[int]:
        """New text; or a chat that was seen before: whole, in part, going on, or with a piece in it changed."""
        seen = [held.tokens for state in self.ledger.history for held in state.values() if held.tokens]
        if not seen or self.chance(0.35):
            return self.new_tokens(0)
        known = self.rng.choice(seen)
        place = self.a_place(known)
        kind = self.rng.choice(("whole", "part", "longer", "longer", "branch", "branch", "branch", "edited", "edited"))
        if kind == "edited":
            start = self.rng.choice((0, self.rng.randrange(place)))
            changed = [*known[:start], *self.new_tokens(0, place - start), *known[place:]]
            return changed + (self.new_tokens(len(known), 1) if self.chance(0.5) else [])
        shared = known if kind in ("whole", "longer") else known[:place]
        return [*shared, *(self.new_tokens(len(shared)) if kind in ("longer", "branch") else ())]

    def new_chat(self, seq: int | None = None) -> None:
        seq = self.free_number() if seq is None else seq
        if seq is not None and seq not in self.ledger.open:
            self.add(appending("append", {seq: self.opening()}))

    def turn(self, seq: int | None = None, count: int | None = None) -> None:
        seq = self.some_chat() if seq is None else seq
        self.add(appending("append", {seq: self.new_tokens(len(self.held(seq)), count)}))

    def decode(self) -> None:
        seq = self.some_chat()
        for _ in range(2):
            self.turn(seq, 1)

    def regenerate(self, seq: int | None = None) -> None:
        seq = self.some_chat() if seq is None else seq
        tokens = self.held(seq)
        length = self.rng.choice((0, len(tokens))) if self.chance(0.15) else self.a_place(tokens)
        self.do("truncate", seq, length=length)
        if self.chance(0.4):
            self.turn(seq)

    def draft(self) -> None:
        """Speculative decoding: some of a few tokens are taken back."""
        seq, count = self.some_chat(), self.rng.randint(1, 8)
        self.turn(seq, count)
        self.do("truncate", seq, length=max(0, len(self.held(seq)) - self.rng.randint(1, count)))

    def erase(self) -> None:
        seq = self.some_chat()
        if self.chance(0.3):
            self.turn(seq)
        for _ in range(self.rng.choice((1, 1, 2, 2, 3))):
            tokens = self.held(seq)
            start = 0 if self.chance(0.12) and not self.rules.keeps_gaps else self.a_place(tokens)
            stops = [start + 1, start + self.rng.choice(_SHORT), self.a_place(tokens), start + self.block, len(tokens)]
            stop = self.rng.choice([stop for stop in stops if stop > start])
            self.do(
                "erase", seq, start=start, stop=min(stop, len(tokens) - (self.chance(0.6) and start < len(tokens) - 1))
            )

    def fork(self) -> None:
        seq, new = self.some_chat(), self.free_number()
        if new is None:
            return
        tokens = self.held(seq)
        self.do("fork", seq, new=new, length=len(tokens) if self.chance(0.4) else self.a_place(tokens))
        self.current = self.rng.choice((seq, new))
        if self.chance(0.35):
            self.turn(self.current)

    def save(self, seq: int) -> int:
        self.do("save", seq, handle=len(self.ledger.steps))
        return len(self.ledger.steps) - 1

    def come_back(self, seq: int, handle: int) -> None:
        self.do("restore", seq, handle=handle)
        if self.chance(0.3) and seq in self.ledger.open:
            self.regenerate(seq)

    def park(self) -> None:
        """Save a chat, serve another in its place or beside it, and bring it back."""
        seq = self.some_chat()
        handle = self.save(seq)
        if self.chance(0.7):
            self.do("close", seq)
        other = seq if seq not in self.ledger.open else self.free_number()
        if other is not None and self.chance(0.85):
            self.new_chat(other)
            if self.chance(0.4):
                self.turn(other)
        self.come_back(seq if other is None or self.chance(0.3) else other, handle)

    def rewind(self) -> None:
        """Go back to a save, perhaps twice, and perhaps to one that is no longer the latest."""
        seq = self.some_chat()
        if not self.ledger.saves or self.chance(0.5):
            self.save(seq)
        if self.chance(0.6):
            self.turn(seq)
            if self.chance(0.4):
                self.save(seq)
        handle = self.rng.choice(sorted(self.ledger.saves) or [0])
        self.come_back(seq, handle)
        if self.chance(0.5):
            if self.chance(0.6):
                self.turn(seq)
            self.come_back(self.rng.choice((seq, self.free_number() or 0)), handle)

    def end(self, op: str) -> None:
        seq = self.some_chat()
        self.do(op, seq)
        if self.chance(0.75):
            self.new_chat(seq)

    def batch(self) -> None:
        """Ragged or even, in any order, perhaps with a chat that is new."""
        seqs = [*self.ledger.open]
        if (new := self.free_number()) is not None and (len(seqs) < 2 or self.chance(0.3)):
            seqs.append(new)
        if not seqs:
            return
        seqs = self.rng.sample(seqs, 1 if self.chance(0.08) else self.rng.randint(min(2, len(seqs)), len(seqs)))
        count = self.rng.choice((None, None, None, 1, self.rng.choice(_SHORT)))
        rows = {
            seq: self.new_tokens(len(self.held(seq)), count) if count or seq != new else self.opening() for seq in seqs
        }
        self.add(appending("batch", rows))

    def move(self, name: str) -> Callable[[], None]:
        return (lambda: self.end(name)) if name in ("close", "forget") else getattr(self, name)


def draw(rng: random.Random, number: int, rules: Rules) -> Script:
    """Most scripts are short and use a few moves, so that those meet often. Some are long, crowded or lasting."""
    is_long = number % _LONG_EVERY == _LONG_EVERY - 1
    is_crowded = not is_long and number % _CROWDED_EVERY == _CROWDED_EVERY - 1
    is_lasting = not is_long and number % _LASTING_EVERY == _LASTING_EVERY // 2
    block = _LONG_BLOCKS[number // _LONG_EVERY % len(_LONG_BLOCKS)] if is_long else rng.choice(_BLOCKS)
    while block > rules.max_context:
        block //= 2
    application = _Application(rng, rules, block, 6 if is_crowded else rng.choice((2, 2, 3)))

    optional = [move for move in _OPTIONAL_MOVES if _NEEDS.get(move, move) in rules.operations]
    chosen = rng.sample(optional, min(len(optional), 5 if is_long else rng.choice((1, 2, 2, 3, 3, 4))))
    basic = ["new_chat", "new_chat", "turn", "decode"]
    for _ in range(5 if is_crowded else 1):
        application.new_chat()
    length = len(application.ledger.steps) + (16 if is_lasting else rng.randint(3, 7 if optional else 4))
    # Each chosen move comes once before any comes again.
    for attempt in range(3 * length):
        if len(application.ledger.steps) >= length:
            break
        if not chosen or application.chance(0.15 if is_long else 0.3):
            application.move(rng.choice(basic))()
        application.move(chosen[attempt % len(chosen)] if chosen else "new_chat")()

    probe = Step(op=PROBE, seq=rng.randrange(3), args={"count": rng.choice((1, 1, 1, 2, _LONGEST_PROBE))})
    return Script(dialect=DIALECT, steps=(*application.ledger.steps, probe))
