"""The moves of a chat application. Uniformly random steps seldom build the state that a fault needs."""

import random
from collections.abc import Callable
from typing import Any

from vestige.fuzzing.manager.ledger import Ledger, Rules
from vestige.fuzzing.manager.steps import appending
from vestige.fuzzing.script import Step

SHORT_COUNTS = (1, 1, 2, 3, 4, 5, 7, 9, 13)
LONGEST_PROBE, MOST_OPEN = 3, 6
_LONGEST_SHORT_BLOCK = 64


class Application:
    """One script in the making. Its ledger assumes that nothing is refused."""

    def __init__(self, rng: random.Random, rules: Rules, block: int, most_open: int) -> None:
        self.rng, self.rules, self.block, self.most_open = rng, rules, block, most_open
        self.ledger = Ledger(rules)
        self.current = 0
        self.edge: int | None = None
        """If set, the length that cuts are made at."""
        self.is_long = block > _LONGEST_SHORT_BLOCK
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
        is_current = self.current in self.ledger.open and (self.is_long or self.chance(0.75))
        return self.current if is_current else self.rng.choice(sorted(self.ledger.open) or [0])

    def free_number(self, most_open: int | None = None) -> int | None:
        numbers = range(min(most_open or self.most_open, MOST_OPEN))
        return next((seq for seq in numbers if seq not in self.ledger.open), None)

    def near_an_edge(self, edge: int) -> int:
        return edge + self.rng.choice((-1, 0, 0, 1))

    def new_tokens(self, held: int, count: int | None = None) -> list[int]:
        """By default, a few; or a block of them; or as many as fill the sequence to the edge of a block."""
        if count is None:
            block = min(self.block, _LONGEST_SHORT_BLOCK) if self.tokens_drawn else self.block
            blocks = held // block + (2 if block < 64 and self.chance(0.25) else 1)
            edges = [self.near_an_edge(blocks * block) - held] * 2
            edges += [self.near_an_edge(block), block + self.rng.randint(2, min(block, 64))]
            edges += edges[-1:] * 2 * self.is_long
            count = self.rng.choice(edges if self.is_long or self.chance(0.55) else SHORT_COUNTS)
        count = max(1, min(count, self.rules.max_context - LONGEST_PROBE - held))
        self.tokens_drawn += count
        return list(range(self.tokens_drawn - count, self.tokens_drawn))

    def a_place(self, tokens: tuple[int, ...]) -> int:
        """A length to cut at: where a turn began, at the edge of a block, near either end, or anywhere."""
        rng, length = self.rng, len(tokens)
        if self.edge and self.edge < length:
            return self.edge
        states = {held.tokens for state in self.ledger.history for held in state.values()}
        turns = sorted(len(one) for one in states if 0 < len(one) < length and one == tokens[: len(one)])
        blocks = [size for size in (self.block, self.block, 16, 4) if size <= length]
        block = rng.choice(blocks or [1])
        edge = self.near_an_edge(rng.randint(1, max(1, length // block)) * block)
        anywhere = rng.randint(1, max(1, length - 1))
        places = [*[rng.choice(turns or [anywhere])] * 3, edge, edge, edge, anywhere, anywhere]
        return max(1, min(length - 1, rng.choice([*places, length - 1, length - rng.randint(2, 9), 1])))

    def opening(self, share_of_new: float = 0.4) -> list[int]:
        """New text; or a chat that was seen before: whole, in part, going on, or with a piece in it changed."""
        seen = [held.tokens for state in self.ledger.history for held in state.values() if held.tokens]
        if not seen or self.chance(share_of_new):
            return self.new_tokens(0, 1 if not self.is_long and self.chance(0.12) else None)
        known = self.rng.choice(seen)
        place = self.a_place(known)
        kind = self.rng.choice(("whole", "part", "longer", "branch", "edited") * 2 + ("longer", "branch", "edited"))
        if kind == "edited":
            start = self.rng.choice((0, self.rng.randrange(place), place - 1))
            place = self.rng.choice((place, start + 1))
            changed = [*known[:start], *self.new_tokens(0, place - start), *known[place:]]
            return changed + (self.new_tokens(len(known), 1) if self.chance(0.75) else [])
        shared = known if kind in ("whole", "longer") else known[:place]
        return [*shared, *(self.new_tokens(len(shared)) if kind in ("longer", "branch") else ())]

    def new_chat(self, seq: int | None = None) -> None:
        seq = self.free_number() if seq is None else seq
        if seq is not None and seq not in self.ledger.open:
            self.add(appending("append", {seq: self.opening()}))

    def visit(self) -> None:
        """A request that a prefix cache could serve."""
        if (seq := self.free_number()) is None:
            seq = self.some_chat()
            self.do("close", seq)
        seq = max(self.ledger.open) + 1 if seq in self.ledger.open else seq
        if seq < MOST_OPEN:
            self.add(appending("append", {seq: self.opening(0)}))

    def revisit(self) -> None:
        self.turn()
        self.visit()

    def turn(self, seq: int | None = None, count: int | None = None) -> None:
        seq = self.some_chat() if seq is None else seq
        self.add(appending("append", {seq: self.new_tokens(len(self.held(seq)), count)}))

    def decode(self) -> None:
        seq = self.some_chat()
        for _ in range(2):
            self.turn(seq, 1)

    def regenerate(self) -> None:
        seq = self.some_chat()
        tokens = self.held(seq)
        length = self.rng.choice((0, len(tokens))) if self.chance(0.2) and not self.edge else self.a_place(tokens)
        self.do("truncate", seq, length=length)
        if self.chance(0.4):
            self.turn(seq)

    def draft(self) -> None:
        """Speculative decoding: some of a few tokens are taken back."""
        seq, count = self.some_chat(), self.rng.randint(1, 8)
        self.turn(seq, count)
        self.do("truncate", seq, length=max(0, len(self.held(seq)) - self.rng.randint(1, count)))

    def leave_copies(self, seq: int) -> None:
        """Before a removal: a save or a later turn may leave copies that the removal has to find."""
        if self.chance(0.35):
            self.save(seq)
        if self.chance(0.3):
            self.turn(seq)

    def erase(self) -> None:
        seq = self.some_chat()
        self.leave_copies(seq)
        for _ in range(1 if self.is_long or self.edge else self.rng.choice((1, 1, 2, 2, 3))):
            tokens = self.held(seq)
            start = 0 if self.chance(0.15) and not (self.rules.keeps_gaps or self.edge) else self.a_place(tokens)
            stops = [
                start + 1,
                start + self.rng.choice(SHORT_COUNTS),
                self.a_place(tokens),
                start + self.block,
                len(tokens),
            ]
            is_brief = self.chance(0.6 if self.is_long else 0.3)
            stop = self.rng.choice([stop for stop in stops[: 2 if is_brief else None] if stop > start])
            self.do(
                "erase", seq, start=start, stop=min(stop, len(tokens) - (self.chance(0.6) and start < len(tokens) - 1))
            )

    def fork(self) -> None:
        seq, new = self.some_chat(), self.free_number(self.most_open + 1)
        if new is None:
            return
        tokens = self.held(seq)
        self.do(
            "fork", seq, new=new, length=len(tokens) if self.chance(0.4) and not self.edge else self.a_place(tokens)
        )
        self.current = seq if self.is_long else self.rng.choice((seq, new))
        after = self.rng.choice(("turn", "turn", "regenerate", "erase", "close", "forget", "fork", *[None] * 4))
        if after and not (self.is_long or self.edge):
            self.move(after)()

    def save(self, seq: int) -> int:
        self.do("save", seq, handle=len(self.ledger.steps))
        return len(self.ledger.steps) - 1

    def come_back(self, seq: int, handle: int, share_edited: float = 0.3) -> None:
        self.do("restore", seq, handle=handle)
        if self.chance(share_edited) and seq in self.ledger.open and not self.is_long:
            self.move(self.rng.choice(("regenerate", "regenerate", "regenerate", "erase", "fork")))()

    def park(self) -> None:
        """Save a chat, serve another in its place or beside it, and bring it back."""
        seq = self.some_chat()
        handle, length = self.save(seq), len(self.held(seq))
        if self.chance(0.6):
            self.do("close", seq)
        other = seq if seq not in self.ledger.open else self.free_number()
        if other is not None and self.chance(0.85):
            if self.chance(0.6):  # A shorter chat, whose checkpoints would fit into the saved one.
                self.turn(other, self.rng.randint(1, max(1, length // 2)))
            else:
                self.new_chat(other)
            if self.chance(0.3):
                self.turn(other)
        self.come_back(seq if other is None or self.chance(0.2) else other, handle, 0.7)

    def rewind(self) -> None:
        """Go back to a save, perhaps twice, and perhaps to one that is no longer the latest."""
        seq = self.some_chat()
        if not self.ledger.saves or self.chance(0.5):
            self.save(seq)
        if self.chance(0.8):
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
        if op == "forget":
            self.leave_copies(seq)
        self.do(op, seq)
        if self.chance(0.2):
            self.turn(seq, 1)
        elif self.chance(0.75):
            self.new_chat(seq)

    def batch(self) -> None:
        """Ragged or even, in any order, perhaps with a chat that is new."""
        seqs = [*self.ledger.open]
        if (new := self.free_number()) is not None and (len(seqs) < 2 or self.chance(0.3)):
            seqs.append(new)
        if not seqs:
            return
        seqs = self.rng.sample(seqs, 1 if self.chance(0.08) else self.rng.randint(min(2, len(seqs)), len(seqs)))
        count = self.rng.choice((None, None, None, 1, self.rng.choice(SHORT_COUNTS)))
        rows = {
            seq: self.new_tokens(len(self.held(seq)), count) if count or seq != new else self.opening() for seq in seqs
        }
        self.add(appending("batch", rows))
        if self.chance(0.3) and not self.is_long:
            self.current = self.rng.choice(seqs)
            self.move(self.rng.choice(("regenerate", "erase", "fork", "forget")))()

    def move(self, name: str) -> Callable[[], None]:
        return (lambda: self.end(name)) if name in ("close", "forget") else getattr(self, name)
