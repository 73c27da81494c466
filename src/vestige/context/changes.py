"""What `erase`, `replace` and `erase_text` make of a context whose tokens are edited as they stand."""

from bisect import bisect_right
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple
from uuid import UUID

from vestige.context.compose import Composer
from vestige.context.edit import Replies, cut_out, substitute
from vestige.context.history import History
from vestige.context.messages import texts_of, values_of
from vestige.context.occurrences import EditableText, TextToErase, View
from vestige.context.pairing import removed_text
from vestige.context.segments import Log, Segment, ids_of
from vestige.core.conversation import Message
from vestige.core.text import shared_ends


@dataclass(frozen=True)
class Change:
    segments: list[Segment] | None
    """The new log. None if nothing changes."""
    spans: tuple[range, ...] = ()
    erased_text: list[str] = field(default_factory=list)
    touched: list[UUID] = field(default_factory=list)
    """The replies that had read what was erased."""
    changed_from: int | None = None
    edited: dict[UUID | None, list[EditableText]] = field(default_factory=dict)
    """What `erase_text` made of the texts of each message that it cut. The tools are under None."""


def sources_of(held: Mapping[UUID | None, Message]) -> tuple[list[EditableText], dict[UUID | None, range]]:
    """The texts of these messages, and which of them are each one's."""
    sources, places = list[EditableText](), {}
    for key, message in held.items():
        own = [EditableText(one.text, message["role"], one.is_name) for one in texts_of(message)]
        places[key] = range(len(sources), len(sources) + len(own))
        sources += own
    return sources, places


def cut_messages(
    left: list[EditableText], places: Mapping[UUID | None, range]
) -> dict[UUID | None, list[EditableText]]:
    return {key: left[at.start : at.stop] for key, at in places.items() if any(left[index].cuts for index in at)}


def differing(old: list[int], new: list[int], start: int) -> range:
    """The tokens of `old`, which begins at `start`, from the first to the last that `new` lacks."""
    head, tail = shared_ends(old, new)
    return range(start + head, start + len(old) - tail)


class _Run(NamedTuple):
    """Tokens between two control tokens, or control tokens. No token can straddle its ends."""

    ids: list[int]
    text: str
    body: range
    """The characters that are not the template's own."""


class TokenEditor:
    def __init__(self, composer: Composer, history: History) -> None:
        self._composer, self._history = composer, history

    def _erased_text(self, log: Log, span: range) -> Iterator[str]:
        decode, plain = self._composer.decode, []
        for index in range(bisect_right(log.starts, span.start) - 1, len(log)):
            segment, start = log[index], log.starts[index]
            if start >= span.stop:
                break
            ids = segment.tokens.tolist()
            first, last = max(0, span.start - start), min(len(ids), span.stop - start)
            if segment.author == "template":
                continue
            if not segment.role:
                plain += ids[first:last]
            elif segment.source is not None and last - first == len(ids):
                yield from values_of(self._history.message_of([segment]))
            else:
                body = self._composer.body(text := decode(ids), segment.role)
                yield text[max(body.start, len(decode(ids[:first]))) : min(body.stop, len(decode(ids[:last])))]
        yield decode(plain)

    def cut(
        self, log: Log, spans: tuple[range, ...], keys: Collection[UUID], replies: Replies, insert: Segment | None
    ) -> Change:
        edit = cut_out(log, spans, keys, replies, insert)
        if not edit:
            return Change(None, spans)
        erased = []
        if self._composer.has_tokenizer:
            erased = [text for span in spans for text in self._erased_text(log, span) if text]
            if insert:
                erased = removed_text("\n".join(erased), self._history.text_of([insert]))
        segments = self._history.after_token_edit(log, edit.segments)
        return Change(segments, spans, erased, edit.touched, edit.changed_from)

    def _whole_characters(self, log: Log) -> list[dict[Segment, list[int]]]:
        """Groups of segments that share the bytes of a character, with those tokens moved to where it begins."""
        decode, groups, earlier = self._composer.decode, list[dict[Segment, list[int]]](), list[int]()
        for segment in log:
            own = segment.tokens.tolist()
            while not segment.role and decode(earlier[-4:]).endswith("\ufffd") and decode(own[:4])[:1] == "\ufffd":
                earlier.append(own.pop(0))
            if len(own) == len(segment.tokens):
                groups.append({})
            groups[-1][segment], earlier = own, [] if segment.role else own or earlier
        return groups

    def _runs(self, segment: Segment, tokens: list[int]) -> list[_Run]:
        composer = self._composer
        groups = groupby(tokens, composer.renderer.controls.__contains__)
        parts = [(is_control, ids := list(group), composer.decode(ids)) for is_control, group in groups]
        body, runs, at = composer.body("".join(text for _, _, text in parts), segment.role), [], 0
        for is_control, ids, text in parts:
            own = range(max(0, body.start - at), min(len(text), body.stop - at))
            runs.append(_Run(ids, text, range(0) if is_control or segment.author == "template" else own))
            at += len(text)
        return runs

    def erase_text(self, log: Log, target: TextToErase, replies: Replies) -> Change:
        """Text that loses a match is tokenised again, so that its tokens tell nothing about what stood there."""
        groups = self._whole_characters(log)
        runs = {segment: self._runs(segment, ids) for group in groups for segment, ids in group.items()}
        sources: list[EditableText] = []
        whole, at = View("".join(run.text for own in runs.values() for run in own)), 0
        for segment, own in runs.items():
            for run in own:
                if run.body:
                    whole.places.append((at + run.body.start, at + run.body.stop, len(sources)))
                    sources.append(EditableText(run.text[run.body.start : run.body.stop], segment.role))
                at += len(run.text)
        left, erased = target.erase(sources, [whole])

        pending = iter(zip(sources, (one.text for one in left), strict=True))
        new = {segment: list(self._edited(own, pending)) for segment, own in runs.items()}
        cut = (group for group in groups if any(new[segment] != ids for segment, ids in group.items()))
        new = {segment: new[segment] for group in cut for segment in group}
        if not new:
            return Change(None, erased_text=target.sought)
        places = zip(log, log.starts, strict=False)
        spans = tuple(differing(ids_of([segment]), new[segment], start) for segment, start in places if segment in new)
        edit = substitute(log, new, replies)
        segments = self._history.after_token_edit(log, edit.segments)
        in_messages, owners = sources_of(self._history.held(log))
        edited = cut_messages(target.erase(in_messages, ())[0], owners)
        return Change(segments, spans, erased, edit.touched, spans[0].start, edited)

    def _edited(self, runs: Sequence[_Run], texts: Iterator[tuple[EditableText, str]]) -> Iterator[int]:
        for run in runs:
            source, text = next(texts) if run.body else (None, "")
            if source is None or source.text == text:
                yield from run.ids
            else:
                yield from self._composer.encode(run.text[: run.body.start] + text + run.text[run.body.stop :])
