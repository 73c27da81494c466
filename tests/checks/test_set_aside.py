"""Which scalars twins may differ in, on made-up redactions that need no model."""

import itertools
import random
import secrets
import time
import uuid

import pytest

from vestige.checks.set_aside import SetAside
from vestige.core.state import Remainder
from vestige.store.records import Difference


def twins_pass(scalars_of, pairs=60):
    """For each of many pairs of twins. `scalars_of` gets the number of the pair, and the span."""
    set_aside = SetAside()

    def passes(pair):
        def run(is_twin):
            return Remainder(scalars={name: repr(one) for name, one in scalars_of(pair, 1 + is_twin).items()})

        own, twin = run(False), run(True)
        names = own.differences(twin)
        return set_aside.applied(Difference(identical=not names, attributes=names), own, twin, run).identical

    return list(map(passes, range(pairs)))


@pytest.mark.parametrize("beside_an_id", [False, True])
def test_a_clock_of_any_speed_is_set_aside(beside_an_id):
    def passes(period, start):
        ticks = itertools.count(start)
        return twins_pass(lambda pair, span: {"at": next(ticks) // period, "id": beside_an_id and uuid.uuid4()}, 12)

    assert all(all(passes(period, start)) for period in range(1, 24) for start in range(min(period, 3)))


def test_ids_that_were_random_so_far_may_not_begin_to_hold_the_span():
    def ids(pair, span):
        key = random.getrandbits(128)
        return {f"ids[{turn}]": uuid.UUID(int=key ^ turn * (span if pair == 5 else 1)) for turn in range(12 + pair)}

    assert twins_pass(ids, 7) == [True] * 5 + [False, True]


def test_a_token_of_the_call_before_is_no_random_id():
    spans = [0]
    assert not any(
        twins_pass(lambda pair, span: {"last": spans.append((pair, span)) or spans[-2], "id": uuid.uuid4()}, 5)
    )


def fresh_ids(count):
    return [uuid.uuid4() for _ in range(count)]


def chosen_for_their_value(span):
    return [next(one for one in iter(uuid.uuid4, None) if one.int % 16 == span) for _ in range(4)]


def looked_up(span, form):
    table = fresh_ids(12)
    return [*map(form, table), table[span]]


def timed_table(span, row):
    table = fresh_ids(3)
    return [table[span], *(row(time.perf_counter_ns(), one) for one in table)]


SHIFTED = {
    "UUIDs": (lambda span: fresh_ids(12 + span)[span:], True),
    "hex ids": (lambda span: [f"id{secrets.token_hex(16)}" for _ in range(12 + span)][span:], True),
    "short ids": (lambda span: [f"{secrets.token_hex(4)}-0" for _ in range(12 + span)][span:], True),
    "repeated": (lambda span: fresh_ids(span) * (12 // span), False),
    "as long as the span": (lambda span: [secrets.token_hex(8 + span)], False),
    "with dashes or without": (lambda span: [str(uuid.uuid4()) if span == 1 else uuid.uuid4().hex], False),
    "a UUID or not": (lambda span: [secrets.token_hex(16) if span == 1 else uuid.uuid4().hex], False),
    "chosen for their value": (chosen_for_their_value, False),
    "in a table": (lambda span: looked_up(span, str), False),
    "before its table": (lambda span: looked_up(span, str)[::-1], False),
    "in a table of numbers": (lambda span: looked_up(span, int), False),
    "after a time in a table": (lambda span: timed_table(span, lambda at, one: f"{at} {one}"), False),
    "cut short after a time": (lambda span: timed_table(span, lambda at, one: f"{at} {one.hex[:8]}"), False),
    "joined to a time": (lambda span: timed_table(span, lambda at, one: f"{at}{one.int}"), False),
    "added to a time": (lambda span: timed_table(span, lambda at, one: at + one.int), False),
}


@pytest.mark.parametrize("name", SHIFTED)
def test_a_twin_may_draw_more_ids_if_those_that_it_keeps_tell_nothing(name):
    ids_of, passes = SHIFTED[name]
    found = twins_pass(lambda pair, span: {f"ids[{at}]": one for at, one in enumerate(ids_of(span))}, 20)
    assert found == [passes] * 20


def test_one_id_that_is_chosen_for_a_bit_of_the_span_does_not_pass_by_luck():
    def chosen(pair, span):
        return {"id": next(one for one in iter(uuid.uuid4, None) if one.int % 2 == span % 2)}

    assert not any(twins_pass(chosen, 200))


def test_a_bit_of_the_span_that_a_shifted_id_masks_does_not_pass_by_luck():
    def masked(pair, span):
        last = fresh_ids(span)[-1]
        return {"id": last, "bit": (last.int + span) % 2}

    # A pair passes only if the bit is the same in all 16 redraws.
    assert sum(twins_pass(masked, 200)) <= 1
