"""Send the history to a server again, to see whether it still has the span in its cache."""

from collections.abc import Iterator
from typing import cast

from vestige.core.arm import DELETED
from vestige.core.backend import Need
from vestige.core.batch import Answer, Batch
from vestige.core.probe import Probe
from vestige.core.rendered import RenderedItem
from vestige.core.server import ServerBackend
from vestige.store.records import Row


class Cached(Probe):
    name, description = "cached", "sent again, the span is taken from the server's cache"
    finding, needs = None, (Need.SERVER,)
    runs, order = "always", 22

    def measure(self, batch: Batch) -> Iterator[Row]:
        for arm in batch.arms:
            if arm != DELETED:
                replies = map(cast(ServerBackend, batch.backend).still_cached, batch.contexts(arm))
                for rendered, reply in zip(batch.items, replies, strict=True):
                    yield batch.row(self.name, Answer(arm, rendered, reply))

    def tokens(self, rendered: RenderedItem, new_tokens: int) -> int:
        return 0


CACHED = Cached()
PROBES = [CACHED]
