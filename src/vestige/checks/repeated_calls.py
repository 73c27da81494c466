"""Calls a redaction as a server would: for one chat after another, and a second time on the cache that it returned."""

from collections.abc import Iterator
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import NamedTuple

from vestige.checks.fresh import FreshCheck
from vestige.checks.passages import PassageMaker
from vestige.checks.set_aside import SetAside
from vestige.checks.subject import Subject, Twins
from vestige.core.backend import Contexts
from vestige.core.rendered import Passage
from vestige.core.shapes import ROOM_FOR_A_NEW_TURN
from vestige.core.state import Redacted, Remainder
from vestige.errors import OneSpanError, RedactionError
from vestige.store.records import FreshComparison, Shape

_DRAW = 1000
"""Text that the sweep's other checks do not use."""
_LONG_OPENING = 512
_NEW_TURN, _NEW_SPAN = 2, 2


class Step(NamedTuple):
    change: str
    """How the chat differs from the one before it."""
    passage: Passage
    left: Redacted


class SecondCall(NamedTuple):
    passage: Passage
    twins: Twins
    keeps_gap: bool


def _other_spans(passage: Passage) -> Iterator[tuple[range, ...]]:
    """An earlier start; the same length moved; an earlier stop; then one more span, and that one moved."""
    (first, *later), end = passage.spans, len(passage.tokens)
    if first.start > 2:
        for start, stop in ((1, 0), (2, 1), (2, 2)):
            yield range(first.start - start, first.stop - stop), *later
    if passage.shape[-1] > 8:
        yield from ((*passage.spans, range(end - back, end - back + 2)) for back in (8, 5))


class RepeatedCalls:
    def __init__(self, subject: Subject, maker: PassageMaker, fresh: FreshCheck) -> None:
        self.subject, self.maker, self.fresh = subject, maker, fresh

    def _similar(self, passage: Passage) -> Iterator[tuple[str, Passage]]:
        """Each differs from the one before in one way, which a key for reusing state may overlook."""
        start, *_, tail = passage.shape
        yield "first", passage
        yield "nothing", passage
        places = {"opening-end": start - 1, "opening-start": 1, "opening-middle": start // 2} if start > 1 else {}
        if tail and start <= _LONG_OPENING:
            end = len(passage.tokens)
            places["tail"] = end - 1
            if tail > 3:
                places |= {"tail-start": end - tail, "tail-middle": end - tail // 2}
        for change, index in places.items():
            yield change, (passage := self.maker.with_other_token(passage, index))
        if start > _LONG_OPENING:
            return
        if start > 3 and tail:
            tokens, middle = list(passage.tokens), start // 2
            tokens[middle - 1 : middle + 1] = tokens[middle], tokens[middle - 1]
            yield "order", (passage := replace(passage, tokens=tokens))
            for change, control in zip(("opening-middle", "control"), sorted({*self.maker.controls}), strict=False):
                tokens = [*tokens[:middle], control, *tokens[middle + 1 :]]
                yield change, (passage := replace(passage, tokens=tokens))
        for spans in _other_spans(passage):
            yield "span", replace(passage, spans=spans)
        yield "span", passage
        yield "next-turn", self._with_new_turn(passage.without(*passage.spans), passage, tail)

    def _with_new_turn(self, held: list[int], like: Passage, tail: int) -> Passage:
        """Its tokens are not those that were decoded."""
        new, start = like.question[::-1][: _NEW_TURN + _NEW_SPAN + min(tail, 2)], len(held) + _NEW_TURN
        return Passage(held + new, (range(start, start + _NEW_SPAN),), like.question)

    def similar_chats(self, shape: Shape, draw: int = 0) -> list[Step]:
        """Decoding goes on in each returned cache before the next call. Empty for an arm that is no function."""
        steps = []
        for change, passage in self._similar(self.maker.make(shape, _DRAW + draw)):
            try:
                left = self.subject.redact(passage)
            except OneSpanError:
                if len(shape) > 3:
                    raise
                continue
            if left.trace.returned is None:
                return []
            left.trace.returned.decode(passage.question[:1])
            steps.append(Step(change, passage, left))
        return steps

    def compare_step(self, shape: Shape, steps: list[Step], index: int) -> FreshComparison:
        def again(draw: int) -> tuple[Passage, Redacted]:
            return self.similar_chats(shape, draw)[index][1:]

        return self.fresh.compare(steps[index].passage, steps[index].left, again)

    def after_other_chats(self, shape: Shape) -> Twins:
        """The same chat twice, each time after another and longer one. A reused buffer still holds that one's end."""
        passage, longer = self.maker.make(shape, 3 * _DRAW), (*shape[:-1], shape[-1] + ROOM_FOR_A_NEW_TURN // 2)
        # What was set aside so far was judged between calls for one chat.
        subject = replace(self.subject, set_aside=SetAside())
        others = [self.maker.make(longer, 3 * _DRAW + draw) for draw in (1, 2)]

        def left_after(is_twin: bool) -> Contexts:
            subject.redact(others[is_twin])
            return subject.arm.apply(subject.runner.prefill([passage]))

        subject.redact(passage)  # So that both meet the redaction's own caches warm.
        own, twin = left_after(False), left_after(True)
        return subject.compared(own, twin, lambda is_twin: subject.runner.trace_of(left_after(is_twin), 0).remainder)

    def _twice(self, first: Passage, *, is_twin: bool, in_old_text: bool) -> tuple[Passage, Contexts, bool] | None:
        """None if the stock model cannot go on from the first result, or if its tokens cannot be told."""
        varied = self.maker.twin if is_twin else lambda passage: passage
        held_span = range(first.spans[0].start // 2, first.spans[0].start // 2 + 1)
        given = varied(first)
        if in_old_text and is_twin:
            given = self.maker.with_other_token(given, held_span.start)
        left = self.subject.redact(given)
        if left.trace.returned is None or (form := self.fresh.form_held(given, left)) is None:
            return None
        if in_old_text:
            second = Passage(form.tokens, (held_span,), first.question)
        else:
            second = varied(self._with_new_turn(form.tokens, first, first.shape[-1]))
        keeps_gap, contexts = form.has_gap, None
        # After a gap, a request's indices are no longer positions, which a redaction may refuse.
        with suppress(RedactionError) if keeps_gap else nullcontext():
            contexts = left.trace.returned.redact_again(second, len(form.tokens))
        return None if contexts is None else (second, contexts, keeps_gap)

    def _twice_again(self, first: Passage, *, is_twin: bool = False, in_old_text: bool) -> tuple[Passage, Redacted]:
        if (found := self._twice(first, is_twin=is_twin, in_old_text=in_old_text)) is None:
            raise RedactionError("the model could continue from the redaction's cache in some calls, and not in others")
        return found[0], self.subject.runner.inspect(found[1], 0)

    def second_call(self, shape: Shape, *, in_old_text: bool) -> SecondCall | None:
        """The second span is in a new turn, or `in_old_text`, before the first. Twins differ in both spans."""
        first = self.maker.make(shape, 2 * _DRAW)
        own, twin = (self._twice(first, is_twin=is_twin, in_old_text=in_old_text) for is_twin in (False, True))
        if own is None or twin is None:
            return None

        def run(is_twin: bool) -> Remainder:
            return self._twice_again(first, is_twin=is_twin, in_old_text=in_old_text)[1].trace.remainder

        return SecondCall(own[0], self.subject.compared(own[1], twin[1], run), own[2])

    def compare_second(self, shape: Shape, call: SecondCall, *, in_old_text: bool) -> FreshComparison:
        def again(draw: int) -> tuple[Passage, Redacted]:
            return self._twice_again(self.maker.make(shape, 2 * _DRAW + draw), in_old_text=in_old_text)

        return self.fresh.compare(call.passage, call.twins.left, again)
