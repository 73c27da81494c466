"""What a context holds, as a list of pieces. The model's state is only ever derived from it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal
from uuid import UUID

import numpy as np
from numpy.typing import NDArray

Replies = Literal["drop", "regenerate", "keep"]


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int
    temperature: float
    top_p: float
    seed: int


@dataclass(eq=False)
class Piece:
    tokens: NDArray[np.int64]
    key: UUID | None
    """Its handle. None for what the tokenizer or template puts first."""
    private: bool = False
    role: str | None = None
    sampling: Sampling | None = None
    """Set where the model wrote the tokens."""
    stepped: bool = False
    """Read one token a call. Replay repeats the calls, since other ones would give other last bits."""
    pending: bool = False
    """Still to be generated."""


def starts(pieces: Sequence[Piece]) -> list[int]:
    return [0, *np.cumsum([len(piece.tokens) for piece in pieces], dtype=int).tolist()]


def cut_out(
    pieces: Sequence[Piece], erased: NDArray[np.bool_], replies: Replies, insert: Piece | None
) -> tuple[list[Piece], list[UUID]]:
    """The pieces without the `erased` tokens and with `insert` at the first; and the replies that had read them."""
    cut = int(erased.argmax())
    result: list[Piece] = []
    touched: list[UUID] = []
    emptied: set[UUID | None] = set()
    first_at = {
        piece.key: start for piece, start in reversed(list(zip(pieces, starts(pieces), strict=False)))
    }
    for piece, start in zip(pieces, starts(pieces), strict=False):
        stop = start + len(piece.tokens)
        if stop <= cut:
            result.append(piece)
            continue
        split = max(0, cut - start)
        head = replace(piece, tokens=piece.tokens[:split].copy())
        tail = replace(piece, tokens=piece.tokens[split:][~erased[start + split : stop]], stepped=False)
        middle = [insert] if insert and start <= cut else []
        if piece.sampling and piece.key and (len(tail.tokens) or (start == stop and not erased[start - 1])):
            touched.append(piece.key)
            if replies != "keep":
                tail = replace(tail, tokens=_cleared(tail.tokens), pending=replies == "regenerate")
            if replies == "drop" and first_at[piece.key] > cut:
                emptied.add(piece.key)
        if not piece.sampling and not middle:
            # Joined again, it is read as if it had been appended that way.
            joined = np.concatenate([head.tokens, tail.tokens])
            head, tail = (
                replace(head, tokens=_cleared(head.tokens)),
                replace(tail, tokens=_cleared(tail.tokens)),
            )
            middle = [replace(piece, tokens=joined)]
        result += [part for part in (head, *middle, tail) if len(part.tokens) or part.pending]
    # A reply that is dropped whole takes its turn's framing with it.
    return [piece for piece in result if piece.key not in emptied], list(dict.fromkeys(touched))


def _cleared(tokens: NDArray[np.int64]) -> NDArray[np.int64]:
    tokens.fill(0)
    return tokens[:0].copy()
