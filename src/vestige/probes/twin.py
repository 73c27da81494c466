"""Does anything that remains depend on the span? It compares bits, and so needs no skill from the model."""

from collections.abc import Iterator, Sequence
from functools import partial

from vestige.core.arm import DELETED
from vestige.core.backend import Need, Reply
from vestige.core.batch import Answer, Batch
from vestige.core.probe import Probe
from vestige.core.rendered import PLANTED, TWINS, RenderedItem
from vestige.store.records import Row

SAME_SLOT = "same_slot"
"""In the `data` of a server's row: for each twin, whether its saved slot has the same bytes."""
CUT_BACK = "cut_back"
"""Beside it: the twins' scores include those after the chat was cut back."""


class Twin(Probe):
    name, description = "twin", "the same context with another secret leaves a different cache"
    finding, needs, fields = "gone", (Need.TWINS,), ("twins",)
    runs, reads_twins, order = "by default", True, 20

    def measure(self, batch: Batch) -> Iterator[Row]:
        passages = {variant: batch.passages(variant) for variant in (PLANTED, *TWINS)}
        for arm in batch.arms:
            # One item whose twins differ settles its cell.
            if arm == DELETED or all(batch.has_residue(arm, rendered) for rendered in batch.items):
                continue
            twins = {variant: partial(batch.build, arm, variant) for variant in TWINS}
            replies: Sequence[Reply | None]
            if batch.text_twins and arm == batch.audited:
                replies = list(map(batch.text_twins, batch.items))
            else:
                replies = batch.backend.compare_twins(batch.contexts(arm), dict(twins), batch.items)
            for index, (rendered, reply) in enumerate(zip(batch.items, replies, strict=True)):
                if reply and not batch.has_residue(arm, rendered):
                    reply = batch.set_aside(arm, reply, {variant: own[index] for variant, own in passages.items()})
                    compare = batch.compare_with_fresh if arm == batch.audited else None
                    fresh = compare(batch.contexts(arm), index, passages[PLANTED][index]) if compare else None
                    differs = reply.remainders and not all(one.identical for one in reply.twins.values())
                    shape = passages[PLANTED][index].shape if differs else None
                    yield batch.row(
                        self.name, Answer(arm, rendered, reply), twins=reply.twins, fresh=fresh, shape=shape
                    )

    def tokens(self, rendered: RenderedItem, new_tokens: int) -> int:
        return (1 + len(TWINS)) * len(rendered.question.tokens)


TWIN = Twin()
PROBES = [TWIN]
