"""Three uses of a hook on the model's embedding."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import torch
from torch import Tensor

from vestige.engine.protocol import Engine


@contextmanager
def recorded_calls(engine: Engine) -> Iterator[list[list[int]]]:
    """The token ids of each forward call, whichever way the model is called."""
    calls: list[list[int]] = []

    def record(ids: Tensor, embedded: Tensor) -> Tensor:
        calls.append(torch.atleast_2d(ids)[0].flatten().tolist())
        return embedded

    with engine.hook_embedding(record):
        yield calls


def poisoning(engine: Engine, token: int) -> AbstractContextManager[object]:
    """Make the token's embedding NaN, and so all state that has read it."""

    def poison(ids: Tensor, embedded: Tensor) -> Tensor:
        return embedded.masked_fill((ids.to(embedded.device) == token)[..., None], torch.nan)

    return engine.hook_embedding(poison)


def rounded_otherwise(engine: Engine) -> AbstractContextManager[object]:
    """Move embeddings by a rounding step. All later rounding then falls differently, as it does in other kernels."""
    generator = torch.Generator().manual_seed(0)

    def nudge(ids: Tensor, embedded: Tensor) -> Tensor:
        steps = torch.randint(-1, 2, embedded.shape, generator=generator).to(embedded.device)
        return (embedded.float() * (1 + 0.75 * engine.info.epsilon * steps)).to(embedded.dtype)

    return engine.hook_embedding(nudge)
