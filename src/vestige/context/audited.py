"""Puts `Context.erase` under an audit."""

import warnings

from vestige.context.context import Context
from vestige.core.backend import Contexts, Prefill
from vestige.core.rendered import Passage
from vestige.core.state import Trace
from vestige.engine.held import Held
from vestige.engine.prefill import EnginePrefill
from vestige.engine.protocol import Engine
from vestige.engine.storage import remainder
from vestige.errors import LeftoverWarning


def _left_by_erase(engine: Engine, passage: Passage) -> Held:
    context, handles = Context(engine), []
    for kept, span in zip(passage.kept, [*passage.spans, None], strict=True):
        context.append(passage.tokens[kept.start : kept.stop])
        if span is not None:
            handles.append(context.append(passage.tokens[span.start : span.stop], private=True))
    with warnings.catch_warnings(action="ignore", category=LeftoverWarning):  # The report names echoes.
        context.erase(handles)
    state = context._state
    skip = [engine, state.reader, *(handle._key for handle in context.handles)]
    with engine.watching(state.cache) as remainder_of:
        of_cache = remainder_of(state.cache, skip)
    # Its checkpoints, token ids and logits must be free of the span too.
    rest = remainder(context, engine.live_tensors(state.cache).values(), [*skip, state.cache])
    return Held(engine, state.cache, len(context), trace=Trace(of_cache.beside(rest, "context")))


def erased(prefill: Prefill) -> Contexts:
    """What is left of each passage once its spans are erased."""
    assert isinstance(prefill, EnginePrefill)
    runner = prefill.runner
    return runner.joined([runner.adopt(_left_by_erase(runner.engine, passage)) for passage in prefill.passages])
