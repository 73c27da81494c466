"""What an erase or a replacement makes of a log. Nothing here mutates a piece or runs the model."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple
from uuid import UUID

import numpy as np

from vestige.erase.log import Piece, as_tokens, opened, starts

Replies = Literal["drop", "regenerate", "keep"]


class Edit(NamedTuple):
    pieces: list[Piece]
    changed_from: int
    touched: list[UUID]
    """The replies that had read what was erased."""


def cut_out(
    pieces: Sequence[Piece],
    spans: Sequence[range],
    keys: Collection[UUID],
    replies: Replies,
    insert: Piece | None = None,
) -> Edit | None:
    """The log without `spans` and the pieces of `keys`, with `insert` at the first cut. None if none is cut.

    Empty pieces are treated like any other: that the model wrote nothing can depend on the erased text too.
    """
    edges = starts(pieces)
    stays = np.ones(edges[-1], bool)
    for span in spans:
        stays[span.start : span.stop] = False
    masks = np.split(stays, edges[1:-1])
    hit = {
        piece
        for piece, start, mask in zip(pieces, edges, masks, strict=False)
        if piece.key in keys
        or not mask.all()
        or (not len(mask) and any(span.start < start < span.stop for span in spans))
    }
    if not hit:
        return None
    first = next(index for index, piece in enumerate(pieces) if piece in hit)
    split = int(masks[first].argmin()) if len(masks[first]) else 0

    result, touched, dropped = list(pieces[:first]), [], set()
    for piece, mask in zip(pieces[first:], masks[first:], strict=True):
        if piece is pieces[first] and (insert or piece.author == "model"):
            # Any other piece is joined again, and so read as if it had been appended that way.
            result += [replace(piece, tokens=piece.tokens[:split].copy(), sampling=None)] if split else []
            result += [insert] if insert else []
            mask[:split] = False
        if piece in hit and not mask.any():
            continue
        if piece.author != "model" or piece.key is None:
            result.append(replace(piece, tokens=piece.tokens[mask]) if piece in hit else piece)
            continue
        touched.append(piece.key)
        # A reply that was cut into is never generated again: that could write the very tokens that were cut.
        sampling = None if piece in hit else piece.sampling
        if replies == "keep":
            result.append(replace(piece, tokens=piece.tokens[mask], sampling=sampling, stepped=False))
        elif replies == "regenerate" and sampling:
            result.append(replace(piece, tokens=as_tokens(), pending=True))
        else:
            dropped.add(piece.key)
    # A dropped reply takes its turn's framing with it, unless the caller's range or text is in the turn.
    whole = dropped - {piece.key for piece in pieces if piece in hit or piece.author == "caller"}
    result = [piece for piece in result if piece.key not in whole]

    reopened = _reopen(pieces, result)
    changed_from = edges[first] + split if reopened is result else 0
    return Edit(reopened, changed_from, list(dict.fromkeys(touched)))


def _reopen(old: Sequence[Piece], new: list[Piece]) -> list[Piece]:
    """`new` with the opening that its first piece asks for. One that the caller has edited is left alone."""
    was, now = (next((piece.opening for piece in log if piece.key), ()) for log in (old, new))
    held = tuple(token for piece in new if not piece.key for token in piece.tokens.tolist())
    return opened([piece for piece in new if piece.key]) if held == was != now else new
