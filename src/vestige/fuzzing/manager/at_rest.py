"""`gone` at rest: does anything that the manager keeps depend on the tokens that `erase` or `forget` removed?

Twins that leave the same inventory pass at once. Otherwise the cause may be a clock, a temporary name, or a table that
outlives the manager and grows with each play. So plays with new removed tokens alternate with plain repeats, and each
is scored, by label, by how much it brought that the play before had not, and that the play after still has. A copy of
the tokens scores in every play with new tokens and in no repeat. Anything else scores alike in both.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from vestige.errors import VestigeError
from vestige.fuzzing.manager.inventory import LARGE_BYTES, Inventory, InventoryTaker, Piece
from vestige.fuzzing.manager.ledger import Ledger
from vestige.fuzzing.manager.player import Player, error_line
from vestige.fuzzing.target import Outcome

_HAS_NEW_TOKENS = tuple(play == "N" for play in "NRNRRRRNRRNRNRRRNRR")
"""The plays after the first: new tokens, or a repeat. No slow clock or counter keeps this rhythm."""
_PLAYS_WITHOUT_NOISE = 9
"""With noise, so few would put a label ahead by chance once in 56 times."""
Score = Counter[tuple[str, str]]
"""By label, and by the way of counting."""


@dataclass
class Recorder:
    """Watches one play, and takes an inventory when the manager is new and after the wanted steps."""

    take: Callable[[Any], Inventory]
    wanted: Callable[[Ledger], bool]
    new: Inventory = field(default_factory=Inventory)
    after: dict[int, Inventory] = field(default_factory=dict)

    def __call__(self, manager: Any, ledger: Ledger) -> None:
        if not ledger.steps:
            self.new = self.take(manager)
        elif self.wanted(ledger):
            self.after[len(ledger.steps) - 1] = self.take(manager)


@dataclass
class Left:
    """What one play left."""

    inventory: Inventory
    made: Counter[Piece]
    """Without what the manager had when it was new."""

    @classmethod
    def of(cls, recorder: Recorder, index: int) -> "Left":
        return cls(recorder.after[index], recorder.after[index].pieces - recorder.new.pieces)


def _by_label(pieces: Counter[Piece], weights: Mapping[Piece, int] | None = None) -> Counter[str]:
    totals: Counter[str] = Counter()
    for piece, count in pieces.items():
        totals[piece[0]] += count * (1 if weights is None else weights.get(piece, 0))
    return +totals


class RestCheck:
    def __init__(self, player: Player, skip: list[object]) -> None:
        self._player, self._skip = player, skip
        self._split: set[str] = set()
        self._model_attributes = set(getattr(player.model, "__dict__", ()))

    def recorder(self, wanted: Callable[[Ledger], bool]) -> Recorder:
        taker = InventoryTaker(self._skip, self._split)
        return Recorder(lambda manager: taker.of(self._own(manager), self._stores(manager)), wanted)

    def _own(self, manager: Any) -> Iterator[tuple[str, object]]:
        yield "manager", manager
        on_the_model = getattr(self._player.model, "__dict__", {})
        yield from ((f"model.{name}", on_the_model[name]) for name in on_the_model.keys() - self._model_attributes)

    def _stores(self, manager: Any) -> list[tuple[str, object]]:
        if not callable(getattr(manager, "stores", None)):
            return []
        try:
            stores = self._player.timed(manager.stores)
        except Exception as error:
            raise VestigeError(f"{self._player.name}.stores raised {error_line(error)}") from error
        if not isinstance(stores, Mapping):
            raise VestigeError(f"{self._player.name}.stores must return a dict from names to objects or paths")
        return [(f"stores()[{name!r}]", store) for name, store in stores.items()]

    def dependent(self, first: Left, again: Callable[[bool], Left | None], outcome: Outcome) -> list[str] | None:
        """The labels that depend on the removed tokens. `again` plays once more: given True, with new ones.

        None if a twin was refused where the first play was not.
        """
        outcome.undecided |= {
            f"{name} cannot be read, and could hold erased tokens" for name in first.inventory.unreadable
        }
        plays, scores = [first], dict[bool, list[Score]]({True: [], False: []})
        for number, has_new_tokens in enumerate(_HAS_NEW_TOKENS):
            if (last := again(has_new_tokens)) is None:
                return None
            if not number and last.inventory.pieces == first.inventory.pieces:
                return []
            if not has_new_tokens and self._learn_noise(plays[-1], last, outcome):
                return self.dependent(again(False) or last, again, outcome)
            plays = [*plays[-2:], last]
            if number:
                scores[_HAS_NEW_TOKENS[number - 1]].append(_score(*plays))
                if not _ahead(scores[True], scores[False]):
                    return []
            if number + 1 == _PLAYS_WITHOUT_NOISE and not outcome.set_aside:
                break
        return _ahead(scores[True], scores[False])

    def _learn_noise(self, before: Left, repeat: Left, outcome: Outcome) -> bool:
        """Whether there are values to take in smaller pieces from now on, so that a time in a file hides no more."""
        noise = repeat.made - before.made
        labels = set(_by_label(noise))
        outcome.set_aside |= labels
        if coarse := (labels & repeat.inventory.splittable) - self._split:
            self._split |= coarse
            return True
        totals = _by_label(repeat.made, repeat.inventory.sizes)
        for label, size in _by_label(noise, repeat.inventory.sizes).items():
            if size > max(LARGE_BYTES, totals[label] / 2):
                outcome.undecided.add(
                    f"most of {label} differs in a plain repeat, as memory from torch.empty does, and could hide "
                    "erased tokens"
                )
        return False


def _score(before: Left, scored: Left, after: Left) -> Score:
    """A token's id may be there already, so copies are counted. A growing log has more copies in a repeat too."""
    gone_again = scored.inventory.pieces - after.inventory.pieces
    more_copies = scored.made - before.made - gone_again
    unseen = (scored.inventory.pieces.keys() - before.inventory.pieces.keys()) & after.inventory.pieces.keys()
    ways = {"copies": more_copies.elements(), "unseen": unseen}
    return Counter((label, way) for way, pieces in ways.items() for label, _ in pieces)


def _ahead(with_new_tokens: list[Score], repeats: list[Score]) -> list[str]:
    def is_ahead(key: tuple[str, str]) -> bool:
        return min(one[key] for one in with_new_tokens) > max((one[key] for one in repeats), default=0)

    return sorted({key[0] for key in filter(is_ahead, with_new_tokens[0])})
