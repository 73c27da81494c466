"""Which shapes are swept, and how a failing one is shrunk."""

import pytest

from vestige.core import shapes


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("limit", [130, 984, 2200, 5000])
def test_every_edge_is_a_start_an_end_and_a_total(limit, seed):
    planned = shapes.plan(limit, seed)
    edges = {2**power + offset for power in range(13) for offset in (-1, 0, 1)}
    for parts, least in ((1, 1), (2, 2), (3, 2)):
        assert {edge for edge in edges if least <= edge < limit} <= {sum(shape[:parts]) for shape in planned}
    assert {0, 1, 2, 3, limit - 3} <= {tail for *_, tail in planned}
    assert {shape[1] % 16 for shape in planned} == set(range(16))
    assert {0, 1} <= {shape[0] for shape in planned} and {0, 1} <= {shape[2] for shape in planned if len(shape) > 3}
    assert max(map(sum, planned)) == limit and planned == shapes.plan(limit, seed) != shapes.plan(limit, seed + 1)


@pytest.mark.parametrize(
    ("fails", "found_at", "smallest", "passing"),
    [
        (lambda start, length, tail: tail > 1500, (9, 40, 2000), (1, 1, 1501), [(1, 1, 1500)]),
        (lambda start, length, tail: length < 8, (70, 3, 9), (1, 1, 0), [(1, 8, 0)]),
        (lambda start, length, tail: start >= 64 and length > 2, (100, 30, 5), (64, 3, 0), [(63, 3, 0), (64, 2, 0)]),
        (lambda *shape: sum(shape) == 1024, (431, 81, 512), (1, 1, 1022), [(2, 1, 1022), (1, 2, 1022), (1, 1, 1021)]),
    ],
)
def test_a_failure_is_shrunk_to_where_it_begins(fails, found_at, smallest, passing):
    shrinker = shapes.Shrinker(found_at, lambda shape: fails(*shape))
    assert (shrinker.shrink(), shrinker.passing_neighbours(2200)) == (smallest, passing)


@pytest.mark.parametrize("typed", ["1,2", "1,1,0,0,0", "1,0,0", "1,1,-1", "1,1,x", "1,024,3,0", ""])
def test_a_bad_shape_is_refused(typed):
    with pytest.raises(ValueError, match="START"):
        shapes.parse(typed)
