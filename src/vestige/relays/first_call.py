"""Refuses a relay that keeps something of the first span that it meets, and hands that over ever after.

Twins would both get it, and the comparison with a fresh prefill would take it for a prompt or a latent step.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import torch
from torch import Tensor

from vestige.checks.subject import Subject
from vestige.core.rendered import Passage
from vestige.core.state import Redacted
from vestige.errors import RedactionError, VestigeError


@contextmanager
def _poisoning(subject: Subject, run: list[int]) -> Iterator[None]:
    """Embeds these tokens as NaN where they stand together. A prompt may well hold one of them."""

    def poison(ids: Tensor, embedded: Tensor) -> Tensor:
        tokens, is_hit = ids.flatten().tolist(), torch.zeros(ids.numel(), dtype=torch.bool)
        for at in range(len(tokens)):
            is_hit[at : at + len(run)] |= tokens[at : at + len(run)] == run
        return embedded.masked_fill(is_hit.to(embedded.device).view(*ids.shape, 1), torch.nan)

    with ExitStack() as stack:
        for engine in (subject.runner.engine, *subject.other_engines):
            stack.enter_context(engine.hook_embedding(poison))
            # Sampling from NaN would end the whole process's use of a GPU.
            if hasattr(engine.model, "get_output_embeddings") and (head := engine.model.get_output_embeddings()):
                stack.enter_context(head.register_forward_hook(lambda module, args, logits: logits.nan_to_num()))
        yield


def first_calls(subject: Subject, first: Passage, later: Passage) -> list[tuple[Passage, Redacted]]:
    """What the relay leaves of two passages of one shape, the later one first. The other's span is read as NaN."""
    (span,), found = first.spans, []
    with _poisoning(subject, first.tokens[span.start : span.stop]):
        with suppress(RedactionError):  # A relay is free to refuse NaN.
            found.append((first, subject.redact(first)))
        left = subject.redact(later)
    if left.trace.remainder.has_nan or any(tensor.isnan().any() for tensor in left.snapshot.tensors.values()):
        raise VestigeError(
            f"the relay {subject.arm.name} hands over something from an earlier chat's private span: a span that was "
            "read as NaN in one call came out in the next. Keep nothing between calls that has read a span"
        )
    return [(later, left), *found]
