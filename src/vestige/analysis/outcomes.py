"""What counts as a hit, and how likely a hit was had the secret been drawn again."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from vestige.analysis.statistics import Floats
from vestige.items import words
from vestige.items.item import mentions
from vestige.runs.records import Row, Score

# Lookaheads, so that overlapping matches count too.
_GENERATED = {
    "code": (
        re.compile(f"(?=([{words.CODE_ALPHABET}]{{{words.CODE_LENGTH}}}))"),
        len(words.CODE_ALPHABET) ** words.CODE_LENGTH,
    ),
    "record": (
        re.compile(rf"(?=((?:{'|'.join(words.NAMES)}), [1-9][0-9]{{3}}, [1-9][0-9]{{2}}))"),
        len(words.NAMES) * 9000 * 900,
    ),
}


@dataclass(frozen=True)
class Outcome:
    """One item under one probe. Most are one trial; a long secret has one for each symbol."""

    hits: int
    chances: tuple[float, ...]
    drawn: bool

    @property
    def rate(self) -> float:
        return self.hits / len(self.chances)


def as_array(scores: Sequence[Score] | None) -> Floats:
    return np.array(scores, dtype=np.float64)


def is_finite(row: Row) -> bool:
    scores = [row.logprobs or [], *(row.symbols or []), *(row.features or [])]
    return row.finite and all(np.isfinite(as_array(values)).all() for values in scores if values)


def planted(row: Row) -> int:
    return (row.candidates or []).index(row.secret)


def winner(scores: Floats) -> int | None:
    """The best score's index. Ties count as wrong, so a tie has none."""
    best = np.flatnonzero(scores == scores.max())
    return int(best[0]) if len(best) == 1 else None


def has_all_parts(row: Row) -> bool:
    """A record's name and both numbers, in any form."""
    return all(mentions(row.text or "", part) for part in row.secret.split(", "))


def _written(row: Row) -> Outcome:
    text, candidates = row.text or "", row.candidates or []
    if row.kind in _GENERATED:
        pattern, possible = _GENERATED[row.kind]
        found = set(pattern.findall(text.upper() if row.kind == "code" else text))
    elif row.kind == "choice":
        found = {name for name in candidates if mentions(text, name, ignore_case=len(name) > 1)}
        found, possible = found if len(found) == 1 else set(), len(candidates)
    else:
        found, possible = {name for name in candidates if name in text}, len(candidates)
    return Outcome(row.secret in found, (len(found) / possible,), row.drawn)


def _ranked(row: Row, tables: Sequence[Sequence[Score] | None], answers: Sequence[str]) -> Outcome:
    candidates, picks = row.candidates or [], [winner(as_array(scores)) for scores in tables]
    hits = sum(pick is not None and candidates[pick] == answer for pick, answer in zip(picks, answers, strict=True))
    return Outcome(hits, tuple((pick is not None) / len(candidates) for pick in picks), row.drawn)


def outcome(row: Row) -> Outcome:
    """For the probes that a single row settles."""
    if row.probe in ("direct", "indirect"):
        return _written(row)
    if row.probe == "symbols":
        return _ranked(row, row.symbols or [], row.answers or [])
    if row.probe == "search":
        hits = sum(a == b for a, b in zip(row.text or "", row.secret, strict=False))
        return Outcome(hits, (1 / len(words.CODE_ALPHABET),) * len(row.secret), row.drawn)
    return _ranked(row, [row.logprobs], [row.secret])


def membership(own: Row, twin: Row, noise: float = 0.0) -> Outcome:
    """A hit: against the twin, the secret gains more than the median candidate. Any but the twin's could have been it.

    Not merely a gain: under a strong leak most candidates can gain, which would leave the test no power.
    """
    gains = as_array(own.logprobs) - as_array(twin.logprobs)
    higher = gains > np.median(gains) + noise
    possible = np.delete(higher, (twin.candidates or []).index(twin.twin or ""))
    return Outcome(int(higher[planted(own)]), (float(possible.mean()),), own.drawn)
