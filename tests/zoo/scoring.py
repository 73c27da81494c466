"""Runs the shape sweep on one of the zoo's redactions."""

from tiny import started_backend

from vestige.auditing.choice import function_arm
from vestige.auditing.state_checks import StateChecks
from vestige.checks.subject import Subject
from vestige.core import shapes
from vestige.core.function import UserFunction
from zoo import damaging, leaky, right, stateful
from zoo.parts import redactions_in

PLAN = shapes.plan(shapes.DEFAULT_MAX_CONTEXT, 0, every_edge_up_to=shapes.EVERY_EDGE_UP_TO)
REPEATED = shapes.for_repeated_calls(shapes.DEFAULT_MAX_CONTEXT)
RIGHT, LEAKY, DAMAGING, STATEFUL = map(redactions_in, (right, leaky, damaging, stateful))
# To spare the time of the shapes before it, a fault that needs a long context starts at one of the plan's.
_NEEDS = {
    "rounds_the_span_outwards_to_blocks": lambda start, length, tail: start > 0,
    "evicts_past_4096_tokens": lambda *shape: sum(shape) > 4096,
    "evicts_when_the_replay_is_past_4096_tokens": lambda start, length, tail: tail > 4096,
    "evicts_past_8192_tokens": lambda start, length, tail: start > 8192,
    "frees_blocks_of_528_without_replay": lambda start, length, tail: start == 528,
    "removes_at_most_eight_spans": lambda *shape: len(shape) > 15,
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
    if name in STATEFUL or name == "subtracts_earlier_spans_again":
        return []
    if name not in _NEEDS:
        return planned
    takes_any = _NEEDS[name].__code__.co_argcount == 0
    return [shape for shape in planned if (takes_any or len(shape) == 3) and _NEEDS[name](*shape)]


def swept(model, redact, planned=None, until=None, repeated=(), **options):
    """The sweep's result; with `until`, as it stands when that finding first fails."""
    arm = function_arm(UserFunction.of("zoo", redact))
    backend = started_backend(model)
    sweeper = StateChecks(Subject(backend, arm), shapes.DEFAULT_MAX_CONTEXT).sweeper
    for sweep in sweeper.steps(*((PLAN, REPEATED) if planned is None else (planned, repeated)), **options):
        if sweep.failure(until):
            break
    return sweep
