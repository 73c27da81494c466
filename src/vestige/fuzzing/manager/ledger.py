"""vestige's own account of what each sequence should hold. It never asks the manager."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from vestige.fuzzing.manager.steps import PROBE, appended, appending
from vestige.fuzzing.script import Step


@dataclass(frozen=True)
class Rules:
    operations: frozenset[str]
    """Those that the manager has."""
    keeps_gaps: bool
    """Whether the tokens after an erased span keep their positions."""
    max_context: int


@dataclass(frozen=True)
class Held:
    chat: int
    """Tells apart the sequences that have had one number."""
    tokens: tuple[int, ...] = ()
    positions: tuple[int, ...] = ()
    next_position: int = 0

    def extended(self, names: list[int]) -> "Held":
        stop = self.next_position + len(names)
        return Held(self.chat, (*self.tokens, *names), (*self.positions, *range(self.next_position, stop)), stop)

    def first(self, length: int) -> "Held":
        next_position = self.positions[length - 1] + 1 if length else 0
        return Held(self.chat, self.tokens[:length], self.positions[:length], next_position)

    def without(self, start: int, stop: int, *, keeps_gap: bool) -> "Held":
        tokens = self.tokens[:start] + self.tokens[stop:]
        if keeps_gap:
            return Held(self.chat, tokens, self.positions[:start] + self.positions[stop:], self.next_position)
        return Held(self.chat, tokens, tuple(range(len(tokens))), len(tokens))

    def has_gap_at(self, length: int) -> bool:
        return self.first(length).next_position != (*self.positions, self.next_position)[length]


class Ledger:
    def __init__(self, rules: Rules) -> None:
        self.rules = rules
        self.open: dict[int, Held] = {}
        self.saves: dict[int, tuple[int, Held]] = {}
        """Those that may still be restored, by handle, each with its sequence."""
        self.steps: list[Step] = []
        self.refused: set[int] = set()
        self.history: list[dict[int, Held]] = []
        """`open` after each step."""
        self.removed: dict[int, frozenset[int]] = {}
        """For each `erase` and `forget`, by its index: the tokens of which nothing may be kept."""
        self.token_count = 0
        self._chats = 0
        self._times_appended: Counter[int] = Counter()

    @classmethod
    def of(cls, rules: Rules, steps: Iterable[Step], refused: Iterable[int] = ()) -> "Ledger":
        ledger, refused = cls(rules), set(refused)
        for step in ledger.playable(steps):
            ledger.record(step, is_refused=len(ledger.steps) in refused)
        return ledger

    def before(self, index: int) -> dict[int, Held]:
        return self.history[index - 1] if index else {}

    def playable(self, steps: Iterable[Step]) -> Iterator[Step]:
        """Those that make sense when their turn comes, given that each is recorded before the next is asked for."""
        for step in steps:
            if step.op == PROBE:
                yield from self.playable(self._probes(step))
            elif step.op in self.rules.operations and (fitted := self._fitted(step)):
                yield fitted

    def _probes(self, step: Step) -> Iterator[Step]:
        for seq in sorted(self.open, key=lambda seq: (seq < step.seq, seq)):
            yield appending("append", {seq: range(self.token_count, self.token_count + step.args["count"])})

    def _fitted(self, step: Step) -> Step | None:
        if names_by_seq := appended(step):
            room = {seq: self.rules.max_context - self.open.get(seq, Held(0)).next_position for seq in names_by_seq}
            return step if all(0 < len(names) <= room[seq] for seq, names in names_by_seq.items()) else None
        if step.op == "restore":
            return step if step.args["handle"] in self.saves else None
        held = self.open.get(step.seq)
        if step.op in ("close", "forget"):
            return step if held else None
        if not held or not held.tokens:
            return None
        if step.op == "erase":
            start, stop = step.args["start"], min(step.args["stop"], len(held.tokens))
            # A fresh manager cannot `skip` on a sequence that is not open yet.
            return step.with_args(stop=stop) if self.rules.keeps_gaps <= start < stop else None
        if step.op == "save":
            return step
        length = min(step.args["length"], len(held.tokens))
        # The contract does not say whether a cut at a gap keeps the gap.
        if held.has_gap_at(length) or (step.op == "fork" and (not length or step.args["new"] in self.open)):
            return None
        return step.with_args(length=length)

    def record(self, step: Step, *, is_refused: bool = False) -> None:
        for names in appended(step).values():
            self._times_appended.update(names)
            self.token_count = max(self.token_count, max(names) + 1)
        if is_refused:
            self.refused.add(len(self.steps))
        else:
            self._apply(step)
        self.steps.append(step)
        self.history.append(dict(self.open))

    def _new_chat(self, like: Held) -> Held:
        self._chats += 1
        return replace(like, chat=self._chats)

    def _apply(self, step: Step) -> None:
        seq, args = step.seq, step.args
        for own, names in appended(step).items():
            self.open[own] = (self.open.get(own) or self._new_chat(Held(0))).extended(names)
        match step.op:
            case "close":
                del self.open[seq]
            case "forget":
                self._remove(seq, self.open[seq].tokens)
                del self.open[seq]
            case "truncate":
                self.open[seq] = self.open[seq].first(args["length"])
            case "erase":
                self._remove(seq, self.open[seq].tokens[args["start"] : args["stop"]])
                self.open[seq] = self.open[seq].without(args["start"], args["stop"], keeps_gap=self.rules.keeps_gaps)
            case "fork":
                self.open[args["new"]] = self._new_chat(self.open[seq].first(args["length"]))
            case "save":
                self.saves[args["handle"]] = seq, self.open[seq]
            case "restore":
                saved = self.saves[args["handle"]][1]
                is_own = seq in self.open and self.open[seq].chat == saved.chat
                self.open[seq] = saved if is_own else self._new_chat(saved)

    def _remove(self, seq: int, names: Iterable[int]) -> None:
        """What another sequence has held may rightly be kept, and so may a token that was appended twice."""
        chat = self.open[seq].chat
        others = {held.tokens for state in self.history for held in state.values() if held.chat != chat}
        own = frozenset(name for name in names if self._times_appended[name] == 1).difference(*others)
        if own:
            self.removed[len(self.steps)] = own
        self.saves = {handle: saved for handle, saved in self.saves.items() if saved[0] != seq}
