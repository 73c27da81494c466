"""Decides `gone` and `intact` for a scrubber, on text.

Its sweep is over every chat of a user's file, or else over many more secrets of each generated item's form.
"""

import random
from collections.abc import Callable

from vestige.core.backend import Contexts, Reply
from vestige.core.conversation import Conversation
from vestige.core.payload import ANY_LAYOUT
from vestige.core.rendered import Passage, RenderedItem
from vestige.errors import RedactionError
from vestige.importers.real_values import RealValues
from vestige.payloads.forms import payload_for
from vestige.scrubbers.arm import Scrubber
from vestige.scrubbers.log_check import check_log
from vestige.store.records import Cause, Failure, FreshComparison, Sweep
from vestige.store.settings import Settings

_SWEPT_ITEMS, _VALUES_AN_ITEM = 64, 8


class ScrubberChecks:
    def __init__(
        self, scrubber: Scrubber, settings: Settings, real: RealValues | None, items: Callable[[], list[RenderedItem]]
    ) -> None:
        """`real` is what was learnt of the user's file, if the items are from one."""
        self.scrubber, self.settings, self.real, self.items, self.is_damaged = scrubber, settings, real, items, False

    def twins(self, rendered: RenderedItem) -> Reply:
        return Reply(twins=self.scrubber.twins(rendered))

    def compare(self, contexts: Contexts, index: int, passage: Passage) -> FreshComparison | None:
        """An item of a file does not mark the copies of its other values, so there the sweep decides."""
        return self.scrubber.kept_text(passage.conversation) if passage.conversation and self.real is None else None

    def _causes(self, rendered: RenderedItem) -> list[Cause]:
        item = rendered.item
        if item.kind != ANY_LAYOUT.name:
            return []
        rng, example = random.Random(f"{item.seed}/{item.id}/sweep"), item.candidates[0]
        values = [payload_for(item.payload, example).draw(rng, example) for _ in range(_VALUES_AN_ITEM)]
        # A mask may keep a value's length, as a position gap does.
        first, *others = (
            Conversation.of_item(item, one, "?") for one in (example, *values) if len(one) == len(example)
        )
        try:
            found = next((one for one in self.scrubber.differences(first, others) if not one.identical), None)
        except RedactionError as error:
            return [Cause(code="raised", text=str(error))]
        return [Cause(code="text-differs", text=found.attributes[0], texts=found.texts)] if found else []

    def sweep(self, advance: Callable[[int, int], None]) -> Sweep:
        if self.real is not None:
            return check_log(self.scrubber.function, self.real, self.settings, advance)
        items = self.items()
        chosen = items[:: max(1, len(items) // _SWEPT_ITEMS)]
        for done, rendered in enumerate(chosen, 1):
            if causes := self._causes(rendered):
                return Sweep(
                    max_context=0, shapes=[], failures=[Failure(finding="gone", shape=(), found_at=(), causes=causes)]
                )
            advance(done, len(chosen))
        return Sweep(max_context=0, shapes=[])
