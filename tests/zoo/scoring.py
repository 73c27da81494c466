"""Runs the shape sweep on one of the zoo's redactions."""

from tiny import started_backend

from vestige.auditing.choice import function_arm
from vestige.auditing.state_checks import StateChecks
from vestige.core import shapes
from vestige.core.function import UserFunction
from zoo import damaging, leaky, right
from zoo.parts import redactions_in

RIGHT, LEAKY, DAMAGING = map(redactions_in, (right, leaky, damaging))
# To spare the time of the shapes before it, a fault that needs a long context starts at one of the plan's.
_NEEDS = {
    "evicts_when_the_replay_is_long": lambda start, length, tail: tail > 1500,
    "evicts_past_the_last_checkpoint": lambda start, length, tail: start > 2048,
    "frees_whole_blocks_without_replay": lambda start, length, tail: start % 16 == 0,
    "gives_up_on_long_spans": lambda start, length, tail: length > 300,
    "misses_a_span_that_ends_a_chunk": lambda start, length, tail: start + length == 512,
    "misses_a_full_buffer": lambda *shape: sum(shape) == 1024,
    "counts_the_span_in_one_byte": lambda start, length, tail: length > 255,
    "stops_copying_when_the_budget_is_full": lambda start, length, tail: start > 512,
    "replays_only_64_tokens_of_the_tail": lambda start, length, tail: tail > 64,
    "memoises_an_eviction": lambda *shape: sum(shape) < 4,
    "memoises_only_the_last_eviction": lambda *shape: sum(shape) < 4,
    "memoises_a_cache_with_the_old_keys_in_it": lambda *shape: sum(shape) < 4,
    "raises_past_its_buffer": lambda *shape: sum(shape) > 2048,
    "replays_at_most_2048_tokens": lambda start, length, tail: tail > 2048,
    "drops_a_last_chunk_of_one_token": lambda start, length, tail: tail > 256,
    "overlaps_its_chunks": lambda start, length, tail: tail > 128,
    "replays_chunks_in_the_wrong_order": lambda start, length, tail: tail > 512,
    "restarts_positions_in_each_chunk": lambda start, length, tail: tail > 64,
    "repeats_a_token_at_a_block_boundary": lambda start, length, tail: start >= 64,
    "truncates_the_context_to_1024_tokens": lambda start, length, tail: start > 1024,
    "restores_the_linear_state_of_the_block_before": lambda start, length, tail: start > 64,
    "loses_one_entry_in_one_layer": lambda start, length, tail: start > 1000,
    "zeroes_one_entry_of_a_long_context": lambda start, length, tail: start > 700,
}


def showing(name, planned):
    return [shape for shape in planned if name not in _NEEDS or _NEEDS[name](*shape)]


def swept(model, redact, planned=None, until=None, **options):
    """The sweep's result; with `until`, as it stands when that finding first fails."""
    arm = function_arm(UserFunction.of("zoo", redact))
    sweeper = StateChecks(started_backend(model), arm, shapes.DEFAULT_MAX_CONTEXT).sweeper
    for sweep in sweeper.steps(planned or shapes.plan(shapes.DEFAULT_MAX_CONTEXT, 0), **options):
        if sweep.failure(until):
            break
    return sweep
