"""Faults to plant in the engine. Each is a context manager, and each must fail a self-check in any dtype."""

from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from unittest.mock import patch

from vestige.backends.transformers.batched import calls
from vestige.backends.transformers.batched.state import State


def _planted(owner, name, fault):
    """`fault` is given the real function first."""
    real = getattr(owner, name)
    return patch.object(owner, name, lambda *arguments, **options: fault(real, *arguments, **options))


def _lose_state(kind, extend, fusion, state, *rest):
    for slot, tensor in state.linear.items():
        tensor *= slot.kind != kind
    return extend(fusion, state, *rest)


def _score_without_state(branch, fusion, state, *rest, **options):
    lost = replace(state, linear={slot: 0 * tensor for slot, tensor in state.linear.items()})
    return branch(fusion, lost, *rest, **options)


def _hide_nothing(visibility, positions, hidden, *rest):
    return visibility(positions, 0 * hidden, *rest)


def _see_ahead(visibility, positions, hidden, queries, *rest):
    return visibility(positions, hidden, queries + 1, *rest)


def _miss_a_token(method, state, ranges, *rest):
    return method(state, [[span[1:] for span in own] for own in ranges], *rest)


@contextmanager
def _in_both_attentions(in_masks, in_entries):
    """The fused kernel is given entries, and no mask."""
    with _planted(calls, "visibility", in_masks), _planted(calls, "_entries", in_entries):
        yield


FAULTS = {
    "recurrent state lost": partial(_planted, calls, "extend", partial(_lose_state, "recurrent")),
    "conv state lost": partial(_planted, calls, "extend", partial(_lose_state, "conv")),
    "candidates scored from a lost state": partial(_planted, calls, "branch", _score_without_state),
    "the mask hides nothing": partial(
        _in_both_attentions,
        _hide_nothing,
        lambda entries, kv, window: entries(replace(kv, hidden=0 * kv.hidden), window),
    ),
    "the mask misses one token": partial(_planted, State, "hide", _miss_a_token),
    "eviction misses one token": partial(_planted, State, "drop", _miss_a_token),
    "attention sees one token ahead": partial(
        _in_both_attentions,
        _see_ahead,
        lambda entries, kv, window: entries(replace(kv, positions=kv.positions - 1), window),
    ),
}
