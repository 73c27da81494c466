"""What the probes of the state itself have in common."""

from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING, cast

from vestige.core.arm import CONTROLS
from vestige.core.backend import Need
from vestige.core.batch import Batch
from vestige.core.probe import Probe
from vestige.core.rendered import RenderedItem

if TYPE_CHECKING:
    from vestige.engine.runner import Runner


class StateProbe(Probe):
    """Runs on the audited redaction and its controls, and only on secrets that the audit drew."""

    finding = "readable"
    needs: Collection[Need] = (Need.STATE, Need.TENSORS)
    holder_knows: str
    """What whoever holds the cache is assumed to know, beside the model's weights."""

    def is_among_few(self, batch: Batch, rendered: RenderedItem) -> bool:
        """Whether the item is one of the few that are enough to decide."""
        raise NotImplementedError

    def chosen(self, batch: Batch) -> Iterator[tuple[int, RenderedItem]]:
        """Every item if the probe was asked for by name. By default a few, and only where twins have differed."""
        if batch.audited not in batch.arms or batch.text_twins:
            return
        for index, rendered in enumerate(batch.items):
            is_needed = batch.has_residue(batch.audited, rendered) and self.is_among_few(batch, rendered)
            if rendered.item.drawn and (is_needed or not batch.settings.few_state_items):
                yield index, rendered

    @staticmethod
    def arms(batch: Batch) -> list[str]:
        return [batch.audited, *CONTROLS]

    def tokens(self, rendered: RenderedItem, new_tokens: int) -> int:
        return 0


def runner_of(batch: Batch) -> "Runner":
    """For a probe that needs STATE, which only an engine's runner has."""
    return cast("Runner", batch.sender or batch.backend)


def first_mixing_depth(backend: "Runner") -> int | None:
    """How many layers it takes for later tokens' state to have read the span. None for all of them."""
    recurrent, attention = backend.recurrent_layers, backend.attention_layers
    depths = [layer + 1 for layer in (*recurrent[:1], *attention[1:2])]
    return min(depths, default=None)
