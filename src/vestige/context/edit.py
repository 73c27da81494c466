"""What an edit of its tokens makes of a log. Nothing here mutates a segment or runs the model."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple
from uuid import UUID, uuid4

import numpy as np

from vestige.context.segments import Segment, as_tokens, opened, starts

Replies = Literal["drop", "regenerate", "keep"]


class Edit(NamedTuple):
    segments: list[Segment]
    changed_from: int
    touched: list[UUID]
    """The replies that had read what was erased."""


def cut_out(
    segments: Sequence[Segment],
    spans: Sequence[range],
    keys: Collection[UUID],
    replies: Replies,
    insert: Segment | None = None,
) -> Edit | None:
    """The log without `spans` and the segments of `keys`, with `insert` at the first cut. None if none is cut.

    Empty segments are treated like any other: that the model wrote nothing can depend on the erased text too.
    """
    edges = starts(segments)
    stays = np.ones(edges[-1], bool)
    for span in spans:
        stays[span.start : span.stop] = False
    masks = np.split(stays, edges[1:-1])
    hit = {
        segment
        for segment, start, mask in zip(segments, edges, masks, strict=False)
        if segment.key in keys
        or not mask.all()
        or (not len(mask) and any(span.start < start < span.stop for span in spans))
    }
    if not hit:
        return None
    first = next(index for index, segment in enumerate(segments) if segment in hit)
    split = int(masks[first].argmin()) if len(masks[first]) else 0

    result, touched, dropped = list(segments[:first]), [], set()
    for segment, mask in zip(segments[first:], masks[first:], strict=True):
        if segment is segments[first] and (insert or segment.author == "model"):
            # Any other segment is joined again, and so read as if it had been appended that way.
            result += [replace(segment, tokens=segment.tokens[:split].copy(), sampling=None)] if split else []
            result += [insert] if insert else []
            mask[:split] = False
        if segment in hit and not mask.any():
            continue
        if segment.author != "model" or segment.key is None:
            result.append(replace(segment, tokens=segment.tokens[mask]) if segment in hit else segment)
            continue
        touched.append(segment.key)
        # A reply that was cut into is never generated again: that could write the very tokens that were cut.
        sampling = None if segment in hit else segment.sampling
        if replies == "keep":
            result.append(replace(segment, tokens=segment.tokens[mask], sampling=sampling, stepped=False))
        elif replies == "regenerate" and sampling:
            result.append(replace(segment, tokens=as_tokens(), pending=True, finish_reason=None))
        else:
            dropped.add(segment.key)
    # A dropped reply takes its turn's framing with it, unless the caller's range or text is in the turn.
    whole = dropped - {segment.key for segment in segments if segment in hit or segment.author == "caller"}
    result = [segment for segment in result if segment.key not in whole]

    reopened = _reopen(segments, result)
    changed_from = edges[first] + split if reopened is result else 0
    return Edit(reopened, changed_from, list(dict.fromkeys(touched)))


def substitute(segments: Sequence[Segment], new: Mapping[Segment, list[int]], replies: Replies) -> Edit:
    """The log with other tokens in some segments. Replies from the first of them on have read what was erased."""
    first = next(index for index, segment in enumerate(segments) if segment in new)
    changed = []
    for index, segment in enumerate(segments):
        if segment in new:
            # The model could write the same text again, unless what it was drawn from has gone too.
            sampling = segment.sampling if index > first and replies == "regenerate" else None
            segment = replace(segment, tokens=as_tokens(new[segment]), sampling=sampling)
        changed.append(segment)
    marker = Segment(as_tokens(), key := uuid4(), opening=segments[first].opening)
    edit = cut_out([*changed[:first], marker, *changed[first:]], [], [key], replies)
    assert edit
    return edit


def _reopen(old: Sequence[Segment], new: list[Segment]) -> list[Segment]:
    """`new` with the opening that its first segment asks for. One that the caller has edited is left alone."""
    was, now = (next((segment.opening for segment in log if segment.key), ()) for log in (old, new))
    held = tuple(token for segment in new if not segment.key for token in segment.tokens.tolist())
    return opened([segment for segment in new if segment.key]) if held == was != now else new
