"""Which conversations have used each block of the cache."""

import hashlib
import secrets
from collections import OrderedDict
from collections.abc import Container
from typing import NamedTuple

Key = bytes
"""Stands for a `session_id`, which may be long, and may itself be personal data."""
_UNTAGGED: Key = b""
_MEDIA_BITS = 2**27


class Kept(NamedTuple):
    shared_blocks: int
    shared_with_untagged: int
    """Of those. No forget will zero them."""


class Ledger:
    """An entry says that one conversation computed one block, or had a cache hit on it.

    A block is zeroed when all its users are forgotten. Until then each of their receipts counts it as shared.
    """

    def __init__(self, most_entries: int, most_ids: int = 100_000) -> None:
        self._most_entries, self._most_ids = most_entries, most_ids
        self._secret = secrets.token_bytes(16)
        self._users: dict[int, set[Key]] = {}
        self._forgotten_users: dict[int, set[Key]] = {}
        self._blocks: OrderedDict[Key, set[int]] = OrderedDict()
        self._entries = 0
        self._requests: OrderedDict[Key, int] = OrderedDict()
        # One bit stands for many ids, so it outlives `_requests`, and errs only towards refusing.
        self._media = bytearray(_MEDIA_BITS // 8)

    def key(self, session_id: str | None) -> Key:
        return (
            hashlib.blake2b(session_id.encode(), digest_size=16, key=self._secret).digest() if session_id else _UNTAGGED
        )

    def count_request(self, key: Key, *, has_media: bool) -> None:
        self._requests[key] = self._requests.pop(key, 0) + 1
        if len(self._requests) > self._most_ids:
            self._requests.popitem(last=False)
        byte, bit = _media_bit(key)
        self._media[byte] |= bit * has_media

    def requests(self, key: Key) -> int:
        return self._requests.get(key, 0)

    def knows(self, key: Key) -> bool:
        return key in self._requests or key in self._blocks

    def had_media(self, key: Key) -> bool:
        byte, bit = _media_bit(key)
        return bool(self._media[byte] & bit)

    def share(self, key: Key, blocks: list[int]) -> None:
        """`key` uses the blocks, beside those who did before."""
        for block in blocks:
            self._users.setdefault(block, set()).add(key)
        if blocks and key != _UNTAGGED:
            own = self._blocks.setdefault(key, set())
            self._blocks.move_to_end(key)
            self._entries -= len(own)
            own.update(blocks)
            self._entries += len(own)

    def _clear(self, blocks: list[int]) -> None:
        for block in blocks:
            for earlier in (self._users.pop(block, set()) | self._forgotten_users.pop(block, set())) - {_UNTAGGED}:
                self._blocks[earlier].remove(block)
                self._entries -= 1
                if not self._blocks[earlier]:
                    del self._blocks[earlier]

    def reassign(self, key: Key, blocks: list[int]) -> None:
        """The blocks are zeroed, and given to `key` alone."""
        self._clear(blocks)
        self.share(key, blocks)

    def private_blocks(self, key: Key) -> list[int]:
        return sorted(block for block in self._blocks.get(key, ()) if self._users[block] == {key})

    def forget(self, key: Key) -> Kept:
        """Once its private blocks are zeroed."""
        self._clear(self.private_blocks(key))
        shared = self._blocks.get(key, set())
        for block in shared:
            self._users[block].discard(key)
            self._forgotten_users.setdefault(block, set()).add(key)
        return Kept(len(shared), sum(_UNTAGGED in self._users[block] for block in shared))

    def drop(self, key: Key) -> None:
        """Forget it, and free its entries. If it shares blocks it becomes unknown, since they can't be counted."""
        if self.forget(key).shared_blocks:
            self._requests.pop(key, None)
        for block in self._blocks.pop(key, ()):
            self._forgotten_users[block].remove(key)
            self._entries -= 1

    @property
    def is_full(self) -> bool:
        return self._entries > self._most_entries

    def oldest(self, running: Container[Key]) -> Key | None:
        """The conversation to forget unasked when the ledger is full."""
        return next((key for key in self._blocks if key not in running), None)


def _media_bit(key: Key) -> tuple[int, int]:
    byte, bit = divmod(int.from_bytes(key, "little") % _MEDIA_BITS, 8)
    return byte, 1 << bit
