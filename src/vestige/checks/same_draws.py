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

_HEX_ID = re.compile(r"[0-9a-f]{8}(?:-?[0-9a-f]){8,}")


class SameDraws:
    """Covers `uuid4`, `secrets`, `os.urandom`, and the global generators of `random`, numpy and torch on the CPU."""

    def __init__(self) -> None:
        self._states = random.getstate(), np.random.get_state(), torch.get_rng_state()  # noqa: NPY002
        self._entropy = bytearray()
        self._offsets: dict[str, int] = {}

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
            drawn = bytes(self._entropy[used - count : used])
            for text in (drawn.hex(), *([UUID(bytes=drawn, version=4).hex] if count == 16 else [])):
                self._offsets[text] = used - count
            return drawn

        random.setstate(self._states[0])
        np.random.set_state(self._states[1])  # noqa: NPY002
        torch.set_rng_state(self._states[2])
        # `secrets` and numpy's new generators draw through the second name.
        with patch("os.urandom", urandom), patch("random._urandom", urandom):
            yield

    def numbered(self, scalars: dict[str, str], *, by_draw: bool) -> dict[str, str]:
        """With a number for each id from `uuid4` or `token_hex`: when it was drawn, or where it first stands."""
        order: dict[int, int] = {}

        def number(found: re.Match[str]) -> str:
            if (offset := self._offsets.get(found[0].replace("-", ""))) is None:
                return found[0]
            return f"\0{offset if by_draw else order.setdefault(offset, len(order))}\0"

        return {name: _HEX_ID.sub(number, value) for name, value in scalars.items()}
