"""Measures how far rounding moves a server's scores. A fault must not pass for rounding, so each kind has a ceiling."""

from collections import defaultdict
from dataclasses import dataclass, replace
from statistics import median_high

from vestige.fuzzing.server.playing import Call, Piece, Play
from vestige.servers.distance import between_steps, by_position

_MARGIN = 2.5
_LEAST, _LEAST_IN_BATCHES, _LEAST_FOR_TWINS = 0.05, 0.25, 0.005
"""In nats. Requests that were started together may by chance not have been batched while we measured."""
_CEILING, _BATCH_CEILING, _LOW_CEILING = 0.75, 0.4, 0.25
"""bfloat16 moves a score by up to about 0.5 nats. Less is believed of what is under test, unless it shows elsewhere."""


@dataclass(frozen=True)
class Noise:
    """The largest differences, in nats, that count as rounding."""

    alone: float = _CEILING
    in_batches: float = _CEILING
    twins: float = _CEILING
    """Between two plays whose requests have the same lengths and order."""
    signal: float = 0.0
    """How far scores move when all but the end of a prompt is other text."""
    of_hits_alone: float = 0.0
    """How far hits move scores, where nothing else rounds nearly as much. That may be a fault in every hit."""

    def is_gross(self, gap: float, tolerance: float) -> bool:
        """Whether no outlier of rounding could explain it."""
        return gap > max(1.0, 3 * tolerance, self.signal / 2)


def gap(one: Call, other: Call) -> float:
    return max(by_position(one.response.steps, other.response.steps), default=0.0)


def _level(samples: list[float], ceiling: float) -> float:
    """About the largest of the usual ones. If many are above the ceiling, they show a fault and not rounding."""
    plausible = sorted(sample for sample in samples if sample <= ceiling)
    rounded = [sample for sample in plausible if sample > 1e-4]
    # Requests that hit nothing differ by 0, and must not outvote those that show a fault.
    if not rounded or len(rounded) < 0.7 * sum(sample > 1e-4 for sample in samples):
        return 0.0
    return min(rounded[-2:][0], 3 * median_high(rounded))


def _with_other_start(play: Play, call: Call) -> Call:
    words, tokens = play.words, [token for piece in call.pieces for token in piece.tokens]
    other = words.fresh(len(tokens) - 4).tokens + tokens[-4:]
    return play.cold(replace(call, pieces=[Piece("other", 0, "user", other, words.text(other))]))


def _decoded(play: Play, cold: Call) -> list[float]:
    """The second token of an answer against a prefill, if it has one."""
    steps = cold.response.steps[1:2]
    return list(map(between_steps, steps, play.cold(cold, 1).response.steps)) if steps else []


def _samples(alone: Play, together: Play) -> dict[str, list[float]]:
    samples: dict[str, list[float]] = defaultdict(list)
    for number, call in enumerate(reversed(alone.calls)):
        first = alone.cold(call)
        samples["warm"].append(gap(call, first))
        if number % 2:
            samples["signal"].append(gap(first, _with_other_start(alone, call)))
            continue
        # These all follow a request for the same prompt, so what a request leaves behind is not taken for noise.
        second, third = alone.cold(call), alone.cold(call)
        samples["order"].append(gap(first, second))
        samples["repeat"].append(gap(second, third))
        samples["decoded"] += _decoded(alone, third) if alone.adapter.takes_tokens else []
    samples["unrelated"] = list(map(gap, alone.calls, alone.calls[1:]))
    samples["batch"] = [gap(call, together.cold(call)) for call in together.calls]
    return samples


def measured(alone: Play, together: Play) -> Noise:
    samples = _samples(alone, together)
    signal, order = (median_high(samples[kind] or [0.0]) for kind in ("signal", "order"))
    ceiling = min(_CEILING, max(signal / 2, 0.05))
    # Repeats that are as far apart as answers to different prompts are no noise.
    repeat = _level(samples["repeat"], max(0.75 * median_high(samples["unrelated"] or [0.0]), 0.05))
    ceiling = max(ceiling, 3 * repeat)
    found = {kind: _level(samples[kind], ceiling) for kind in ("warm", "decoded", "batch")}
    if order > 4 * repeat + 0.05:  # The request before matters, which spoils these two.
        found |= {"warm": 0.0, "batch": 0.0}

    def level(kind: str, own_ceiling: float) -> float:
        """All kinds of rounding have one cause, so the others vouch for about as much."""
        vouched = 3 * max(repeat, *(size for other, size in found.items() if other != kind))
        return _level(samples[kind], min(ceiling, max(own_ceiling, vouched)))

    warm = level("warm", _LOW_CEILING if samples["decoded"] or not found["warm"] else _CEILING)
    tolerance = max(_LEAST, _MARGIN * max(repeat, warm, found["decoded"]))
    batch = level("batch", _BATCH_CEILING if found["batch"] else _LOW_CEILING)
    in_batches = max(tolerance, _MARGIN * batch, min(_LEAST_IN_BATCHES, signal / 4))
    is_lone = warm > max(_LEAST if samples["decoded"] else _BATCH_CEILING, 10 * max(repeat, found["decoded"]))
    return Noise(tolerance, in_batches, min(tolerance, max(_LEAST_FOR_TWINS, 4 * repeat)), signal, warm * is_lone)


def tolerance_of(plays: list[Play]) -> float:
    """For prompts of about the length of these plain chats."""
    samples = []
    for play in plays:
        for call in play.calls[-1:]:
            cold = play.cold(call)
            samples += _decoded(play, cold) if play.adapter.takes_tokens else [gap(call, cold)]
    usual = sorted(samples or [0.0])[-2:][0]
    return (_MARGIN + 1) * usual if usual <= _LOW_CEILING else 0.0
