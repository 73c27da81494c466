"""Puts `Context.erase` under an audit."""

import warnings
from weakref import WeakKeyDictionary

from vestige.context.context import Context
from vestige.core.backend import Contexts, Prefill
from vestige.core.rendered import Passage
from vestige.core.state import Trace
from vestige.engine.held import Held
from vestige.engine.prefill import EnginePrefill
from vestige.engine.storage import remainder
from vestige.errors import LeftoverWarning

_openings: WeakKeyDictionary[Prefill, dict[tuple[int, ...], Context]] = WeakKeyDictionary()


def _opened(prefill: EnginePrefill, passage: Passage) -> Context:
    """A context that has read the text before the first span. Twins and longer distances fork the same one."""
    known, tokens = _openings.setdefault(prefill.original or prefill, {}), passage.tokens[: passage.spans[0].start]
    if (key := tuple(tokens)) not in known:
        known[key] = Context(prefill.runner.engine)
        known[key].append(tokens)
    return known[key].fork()


def _left_by_erase(context: Context, passage: Passage) -> Held:
    engine, handles = context._engine, []
    for span, kept in zip(passage.spans, passage.kept[1:], strict=True):
        handles.append(context.append(passage.tokens[span.start : span.stop], private=True))
        context.append(passage.tokens[kept.start : kept.stop])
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
    return runner.joined([runner.adopt(_left_by_erase(_opened(prefill, one), one)) for one in prefill.passages])
