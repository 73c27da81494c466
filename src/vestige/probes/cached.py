"""Two probes of a server's cache: is the span still in it, and does a hit answer as a fresh prefill would?"""

from collections.abc import Iterator
from typing import cast

from vestige.core.arm import CONTROLS, DELETED
from vestige.core.backend import Need
from vestige.core.batch import Answer, Batch
from vestige.core.probe import Probe
from vestige.core.rendered import RenderedItem
from vestige.core.server import ServerBackend
from vestige.store.records import Row

_COLD_ITEMS = 8
"""Of each payload. The comparison does not depend on the secret, so more would add little."""


class Cached(Probe):
    name, description = "cached", "sent again, the span is taken from the server's cache"
    finding, needs = None, (Need.SERVER,)
    runs, order = "always", 22

    def measure(self, batch: Batch) -> Iterator[Row]:
        server = cast(ServerBackend, batch.backend)
        for arm in (arm for arm in batch.arms if arm != DELETED):
            for rendered, context in zip(batch.items, batch.contexts(arm), strict=True):
                yield batch.row(self.name, Answer(arm, rendered, server.still_cached(context)))

    def tokens(self, rendered: RenderedItem, new_tokens: int) -> int:
        return 0


class Cold(Cached):
    name, description = "cold", "a server's answers are the same with its cache as without"
    order = 23

    def measure(self, batch: Batch) -> Iterator[Row]:
        server = cast(ServerBackend, batch.backend)
        for arm in (arm for arm in batch.arms if arm not in CONTROLS and Need.SCORES in server.abilities):
            for rendered, context in zip(batch.items, batch.contexts(arm), strict=True):
                if rendered.index < _COLD_ITEMS and (reply := server.compare_with_cold(context)):
                    yield batch.row(self.name, Answer(arm, rendered, reply))


CACHED, COLD = Cached(), Cold()
PROBES = [CACHED, COLD]
