"""Gives several calls the same random numbers.

A random id, and a copy of a secret under a random mask, both differ between two identical calls. Given the same random
numbers, twins have the same id and different masked copies.
"""

import os
import random
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch
from uuid import UUID

import numpy as np
import torch

_FEWEST_ID_BYTES = 4
_NUMBERED_ID = re.compile("\0.*?\0")


class SameDraws:
    """Covers `uuid4`, `secrets`, `os.urandom`, and the global generators of `random`, numpy and torch on the CPU."""

    def __init__(self) -> None:
        self._states = random.getstate(), np.random.get_state(), torch.get_rng_state()  # noqa: NPY002
        self._entropy = bytearray()
        self._ids: dict[str, tuple[int, str]] = {}

    @contextmanager
    def replayed(self) -> Iterator[None]:
        """Other threads go on getting new bytes from the system."""
        from_system, thread, used = os.urandom, threading.current_thread(), 0

        def urandom(count: int) -> bytes:
            nonlocal used
            if threading.current_thread() is not thread:
                return from_system(count)
            used += count
            self._entropy += from_system(max(0, used - len(self._entropy)))
            return self._noted(self._entropy[used - count : used], used - count)

        random.setstate(self._states[0])
        np.random.set_state(self._states[1])  # noqa: NPY002
        torch.set_rng_state(self._states[2])
        # `secrets` and numpy's new generators draw through the second name.
        with patch("os.urandom", urandom), patch("random._urandom", urandom):
            yield

    def _noted(self, drawn: bytearray, offset: int) -> bytes:
        """Remembers each text that these bytes may become as an id, with its draw and its form."""
        if len(drawn) == 16:
            made = UUID(bytes=bytes(drawn), version=4)
            drawn[6] ^= 0x10 * (made.bytes == drawn)  # Or token_hex could not be told from a UUID.
            self._ids |= {str(made): (offset, "uuid"), made.hex: (offset, "uuid hex")}
        if len(drawn) >= _FEWEST_ID_BYTES:
            self._ids[drawn.hex()] = offset, f"{len(drawn)} bytes"
        return bytes(drawn)

    def numbered(self, scalars: dict[str, str], *, by_draw: bool) -> dict[str, str]:
        """With a number for each id from `uuid4` or `token_hex`: when it was drawn, or where it first stands."""
        order: dict[int, int] = {}

        def number(found: re.Match[str]) -> str:
            offset, form = self._ids[found[0]]
            return f"\0{form} {offset if by_draw else order.setdefault(offset, len(order))}\0"

        longest = max(map(len, scalars.values()), default=0)
        texts = sorted((text for text in self._ids if len(text) <= longest), key=len, reverse=True)
        pattern = re.compile("|".join(texts))
        return {name: pattern.sub(number, value) for name, value in scalars.items()} if texts else scalars


def ids_in(numbered: dict[str, str]) -> list[tuple[str, str]]:
    return [(name, one) for name, value in numbered.items() for one in _NUMBERED_ID.findall(value)]
