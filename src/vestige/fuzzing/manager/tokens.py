"""Gives the tokens of a script their ids."""

import random
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from vestige.fuzzing.manager.ledger import Ledger

Ids = dict[int, int]
"""By a token's number in the script."""


def _rivals(ledger: Ledger) -> dict[int, set[int]]:
    """For each token, the others that follow the same prefix somewhere in the script."""
    trie: dict[int, Any] = {}
    branchings = {}
    for tokens in {held.tokens for state in ledger.history for held in state.values()}:
        node = trie
        for name in tokens:
            parent, node = node, node.setdefault(name, {})
            if len(parent) > 1:
                branchings[id(parent)] = parent
    rivals: dict[int, set[int]] = defaultdict(set)
    for node in branchings.values():
        for name in node:
            rivals[name] |= node.keys() - {name}
    return rivals


class TokenDrawer:
    """Rivals never get the same id. A prefix cache would hit in one twin and miss in the other, and round otherwise."""

    def __init__(self, usable: Sequence[int], rng: random.Random, ledger: Ledger) -> None:
        self._usable, self._rng, self._rivals = usable, rng, _rivals(ledger)

    def changed(self, ids: Ids, names: Iterable[int], *unlike: Ids) -> Ids:
        """With new ids for `names`, which are not those of `unlike` either."""
        new = dict(ids)
        for name in sorted(names):
            taken = {*(new.get(rival) for rival in self._rivals.get(name, ())), *(one.get(name) for one in unlike)}
            taken.add(ids.get(name))
            while new.get(name) in taken:
                new[name] = self._rng.choice(self._usable)
        return new

    def has_clash(self, ids: Ids) -> bool:
        return any(ids[name] == ids[rival] for name, rivals in self._rivals.items() for rival in rivals)
