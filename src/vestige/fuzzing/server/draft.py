"""A script that is being drawn, and the moves that all themes share."""

import random
from typing import Any

from vestige.fuzzing.script import Step
from vestige.fuzzing.server.features import Features

_SIZES = (1, 2, 3, 5, 9, 20, 20, 33, 45, 70, 70, 100, 140)
EDGES = (4, 8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512, 1024, 2048)
"""Kernels and caches work in chunks of such lengths, and go wrong at or beside them."""


class Draft:
    def __init__(self, rng: random.Random, features: Features, turn: int) -> None:
        self.rng, self.features, self.steps = rng, features, list[Step]()
        self.turn = turn
        """How many scripts of this theme came before."""
        self.opened: list[int] = []
        self.system = self.opening() if rng.random() < 0.6 else 0

    def add(self, op: str, chat: int = 0, **args: Any) -> None:
        self.steps.append(Step(op=op, seq=chat, args=args))

    def size(self) -> int:
        rng, block = self.rng, self.features.block
        if block > 32 and rng.random() < 0.3:
            return min(block + rng.choice((-1, 0, 1, 30)), self.features.longest // 3)
        size = rng.choice(EDGES[:10]) + rng.choice((-1, 0, 1)) if rng.random() < 0.25 else rng.choice(_SIZES)
        return min(size, self.features.longest // 6)

    def opening(self) -> int:
        """Long enough to be cached."""
        length = self.features.block + self.rng.choice((20, 40, 63, 70, 100, 150, 280))
        return min(length, max(self.features.block + 20, self.features.longest // 4))

    def open(self, chat: int, op: str = "turn", **args: Any) -> None:
        is_shared = self.system and self.rng.random() < 0.75
        if is_shared:
            self.add("system", chat, count=self.system)
        self.add(op, chat, **{"count": self.size() if is_shared else self.opening()} | args)
        self.opened.append(chat)

    def cut_back(self, chat: int) -> None:
        rng = self.rng
        op, back = rng.choice(("edit", "edit", "delete", "regenerate")), rng.choice((1, 1, 2))
        if op == "edit":
            self.add(op, chat, back=back, keep=rng.choice((0, 0, 10, 40)), count=self.size())
        elif op == "delete":
            self.add(op, chat, back=back, count=rng.choice((0, self.size())))
        else:
            self.add(op, chat)

    def go_on(self, chat: int, **args: Any) -> None:
        if chat not in self.opened:
            self.open(chat, **args)
        elif self.rng.random() < 0.4:
            self.add("turn", chat, count=self.size(), **args)
        else:
            self.cut_back(chat)

    def branch(self, source: int, chat: int, **args: Any) -> None:
        self.add("branch", chat, source=source, back=self.rng.randrange(2), count=self.size(), **args)
        self.opened.append(chat)

    def sometimes(self, op: str, chance: float, chat: int = 0) -> None:
        if op not in self.features.lacking and self.rng.random() < chance:
            self.add(op, chat)
