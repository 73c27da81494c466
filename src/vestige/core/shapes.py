"""Shapes: where the spans lie in a context, and which shapes the sweep tries."""

import random
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate, cycle

from vestige.store.records import Shape

DEFAULT_MAX_CONTEXT = 8200
EVERY_EDGE_UP_TO = 2200
"""By default, a longer context is tried at a few shapes only."""
ROOM_FOR_A_NEW_TURN = 12

_EVERY_VALUE_UP_TO = 17
_RANDOM_SHAPES = 6
_SHRINK_ATTEMPTS = 48


def parse(given: object) -> Shape:
    """From `START,LENGTH,TAIL`, or from a list of those numbers."""
    parts = given if isinstance(given, list | tuple) else str(given).split(",")
    texts = [str(part).strip() for part in parts]
    if len(texts) < 3 or len(texts) % 2 == 0 or not all(text.isascii() and text.isdigit() for text in texts):
        raise ValueError("write START,LENGTH,TAIL as whole numbers of tokens, such as 64,1,0")
    shape = tuple(map(int, texts))
    if not all(shape[1::2]):
        raise ValueError("in START,LENGTH,TAIL each LENGTH must be at least 1")
    return shape


def written(shape: Shape) -> str:
    return ",".join(map(str, shape))


def spans_of(shape: Shape) -> tuple[range, ...]:
    edges = list(accumulate(shape))
    return tuple(range(start, stop) for start, stop in zip(edges[:-1:2], edges[1::2], strict=True))


def shape_of(spans: Iterable[range], total: int) -> Shape:
    edges = [0, *(edge for span in spans for edge in (span.start, span.stop)), total]
    return tuple(stop - start for start, stop in zip(edges, edges[1:], strict=False))


def smallest_like(shape: Shape) -> Shape:
    """One token in each span and before it, and none after the last. Where there is none before a span, none."""
    return (*(min(1, size) for size in shape[:-1]), 0)


def keeps_nothing(shape: Shape) -> bool:
    return not any(shape[::2])


def _edges(limit: int) -> list[int]:
    """Each power of two up to `limit`, and the numbers just before and after it."""
    near = {2**exponent + offset for exponent in range(limit.bit_length()) for offset in (-1, 0, 1)}
    return sorted(edge for edge in near if 1 <= edge <= limit)


def _at_edges(limit: int, chosen: list[Shape], rng: random.Random) -> Iterator[Shape]:
    """Each edge as the span's start, its end and the context's end, where no shape in `chosen` has it already.

    Lengths and tails take the edges of the power of two below.
    """
    starts, ends, totals = ({sum(shape[:parts]) for shape in chosen} for parts in (1, 2, 3))
    short_tails = cycle((0, 1, 2, 3))
    for edge in _edges(limit):
        # 63, 64 and 65 give 31, 32 and 33.
        power = 2 ** ((edge + 1).bit_length() - 1)
        half, room = max(1, power // 2 + edge - power), limit - edge
        is_small = half <= _EVERY_VALUE_UP_TO
        if edge not in starts:
            length = min(rng.randint(1, 20), room)
            yield edge, length, min(next(short_tails), room - length)
        if edge not in ends or not is_small:
            yield edge - half, half, min(rng.choice((0, 1, 2, 3, 7)), room)
        if edge not in totals or not is_small:
            start = rng.randint(1, max(1, edge - half - 1))
            yield start, edge - half - start, half


def _on_whole_blocks() -> Iterator[Shape]:
    """Code that pages its cache has a path of its own for spans that begin and end with a block."""
    for block in (16, 64, 256):
        yield block, block, 0
        yield 2 * block, block, block
    yield 512, 512, 5
    # Not every block is a power of two: vLLM's are 528 tokens or more on hybrid models.
    yield from ((48, 48, 48), (100, 100, 100), (528, 528, 0), (1000, 1000, 0))


def _small(rng: random.Random) -> Iterator[Shape]:
    """Around a convolution window, and every remainder of a 16-token block."""
    yield from ((1, 1, tail) for tail in range(4))
    yield from ((1, 40, 0), (1, 40, 40), (70, 1, 0), (70, 2, 70))
    yield from ((0, 3, 0), (0, 1, 2), (0, 5, 4), (0, 64, 70))
    values = range(1, _EVERY_VALUE_UP_TO + 1)
    yield from zip(*(rng.sample(values, len(values)) for _ in range(3)), strict=True)


def _longest(limit: int) -> Iterator[Shape]:
    """Fallbacks for too long a span or replay."""
    yield 1, 2, limit - 3
    yield limit // 7, limit * 5 // 7, limit // 7


def _few_long(limit: int) -> Iterator[Shape]:
    """A tail, a span and a start past 4,096 tokens, and the latest start that fits."""
    long = min(4097, limit - 5)
    yield from ((3, 2, long), (2, long, 3), (4090, 3, 2, 3, 2), (limit - 5, 3, 2))


def _random(limit: int, rng: random.Random) -> Iterator[Shape]:
    for _ in range(_RANDOM_SHAPES):
        yield tuple(round((limit / 3) ** rng.uniform(0.4, 1)) for _ in range(3))


def _several_spans(limit: int, most: int, rng: random.Random) -> Iterator[Shape]:
    """Code that removes one span can forget that the next has moved, or merge spans that are close together."""
    yield from ((1, 1, 1, 1, 0), (1, 1, 1, 1, 1), (2, 3, 1, 2, 3), (16, 16, 16, 16, 16), (3, 2, 4, 1, 2, 5, 0))
    yield from ((2, 1, 0, 1, 2), (3, 4, 0, 2, 0, 3, 1), (0, 2, 3, 2, 1), (4, 2, 90, 3, 200, 2, 5))
    yield from ((3, *(2, 1) * 9), (3, *(1, 2) * 33))
    yield from ((63, 2, 62, 2, 3), (5, 130, 1, 1, 70), (5, 1, 257, 40, 1), (9, 3, limit // 2, 3, 9))
    for count in (2, 3, 3, 4, *([min(most, 12), min(most + 1, 12)] if most > 1 else [])):
        yield tuple(round(min(64, limit // (2 * count + 1)) ** rng.random()) for _ in range(2 * count + 1))


def _fitting(proposed: Iterable[Shape], limit: int) -> list[Shape]:
    return [shape for shape in proposed if min(shape) >= 0 and all(shape[1::2]) and sum(shape) <= limit]


def plan(max_context: int, seed: int, most_spans: int = 1, every_edge_up_to: int | None = None) -> list[Shape]:
    """The shapes to sweep. Short ones come first, so that most faults are met early and are nearly shrunk."""
    rng, limit = random.Random(f"{seed}/shapes"), min(max_context, every_edge_up_to or max_context)
    chosen = _fitting([*_small(rng), *_on_whole_blocks(), *_longest(limit), *_random(limit, rng)], limit)
    chosen += _fitting(_at_edges(limit, chosen, rng), limit)
    chosen += _fitting(_several_spans(limit, most_spans, rng), limit)
    if max_context > EVERY_EDGE_UP_TO:
        chosen += _fitting(_few_long(max_context), max_context)
    return sorted(set(chosen), key=lambda shape: (sum(shape), len(shape), not shape[0], shape))


def for_repeated_calls(max_context: int) -> list[Shape]:
    """With nothing after the span, so that a checkpoint itself may be returned; with a tail; with a long opening."""
    room = max_context - ROOM_FOR_A_NEW_TURN
    short: list[Shape] = [(min(20, room - 1), 1, 0), (min(150, room // 2), 2, min(70, room // 2 - 2))]
    return short + [(min(2100, room - 5), 3, 2)] * (room > 200)


def for_another_dtype(max_context: int) -> list[Shape]:
    """No opening is so short that another dtype's has had the same tokens, for a redaction that caches openings."""
    wanted = [(5, 1, 0), (9, 3, 1), (6, 2, 1, 2, 3), (16, 16, 16), (70, 2, 70), (33, 130, 2), (520, 5, 130)]
    return _fitting(wanted, max_context)


def _with(shape: Shape, index: int, size: int) -> Shape:
    return (*shape[:index], size, *shape[index + 1 :])


class Shrinker:
    """Looks for the smallest shape that fails, and for passing shapes beside it, in a limited number of tries."""

    def __init__(self, failing: Shape, fails: Callable[[Shape], bool]) -> None:
        self.shape, self._test = failing, fails
        self._known = {failing: True}

    def _fails(self, shape: Shape) -> bool:
        if shape not in self._known and len(self._known) <= _SHRINK_ATTEMPTS:
            self._known[shape] = self._test(shape)
        return self._known.get(shape, False)

    def _boundary(self, index: int, passing: int, failing: int) -> int:
        """A failing size of one part of the shape whose neighbour, towards `passing`, passes."""
        while abs(passing - failing) > 1:
            middle = (passing + failing) // 2
            if self._fails(_with(self.shape, index, middle)):
                failing = middle
            else:
                passing = middle
        return failing

    def shrink(self) -> Shape:
        smallest = smallest_like(self.shape)
        while True:
            before = self.shape
            for index, least in enumerate(smallest):
                if self._fails(_with(self.shape, index, least)):
                    self.shape = _with(self.shape, index, least)
            # A fault may depend on where the span or the context ends. These keep that, and simplify the rest.
            start, length, *rest = self.shape
            moves = [(1, 1, *rest[:-1], rest[-1] + start + length - 2), (start + length - 1, 1, *rest)]
            if length > 1 and len(rest) == 1:
                self.shape = next(filter(self._fails, moves), self.shape)
            for index, least in enumerate(smallest):
                size = self.shape[index]
                # Most faults sit at an edge, where one try shows that nothing smaller nearby fails.
                if size > least and (self._fails(_with(self.shape, index, size - 1)) or size not in _edges(size + 1)):
                    self.shape = _with(self.shape, index, self._boundary(index, least, size))
            if self.shape == before:
                return self.shape

    def passing_neighbours(self, max_context: int) -> list[Shape]:
        """For each part of the shape, the nearest size that was seen to pass. They show where the fault begins."""
        found = []
        for index, least in enumerate(smallest_like(self.shape)):
            size = self.shape[index]
            if size > least:
                neighbour = _with(self.shape, index, size - 1)
            else:
                larger = size + min(100, max_context - sum(self.shape))
                if self._fails(_with(self.shape, index, larger)):
                    continue
                neighbour = _with(self.shape, index, self._boundary(index, larger, size) + 1)
            if sum(neighbour) <= max_context and not self._fails(neighbour) and neighbour in self._known:
                found.append(neighbour)
        return found
