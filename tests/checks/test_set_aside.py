"""Which scalars twins may differ in, on made-up redactions that need no model."""

import itertools
import random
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
