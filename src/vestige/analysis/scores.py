"""Analyses of candidates' log-probabilities."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from vestige.core.cell_rows import Evidence, pairs
from vestige.core.probe import planted, winner
from vestige.probes.rank import RANK
from vestige.stats import anytime, exact
from vestige.stats.exact import Floats
from vestige.store.records import Row, Score
from vestige.store.summary import Estimate, Graded, Scores


def as_array(scores: Sequence[Score] | None) -> Floats:
    return np.array(scores, dtype=np.float64)


def estimate(values: ArrayLike) -> Estimate:
    low, high = exact.bootstrap(values)
    return Estimate(mean=float(np.mean(np.asarray(values, dtype=np.float64))), low=low, high=high)


def _over_mean_decoy(scores: Floats) -> Floats:
    """For each candidate as the secret: its score minus the mean of the others'."""
    return np.asarray((scores - scores.mean()) * len(scores) / (len(scores) - 1))


def measures(row: Row) -> Floats:
    """The secret's log-probability: raw, normalised, over the best decoy, and over the mean decoy."""
    scores, index = as_array(row.logprobs), planted(row)
    decoys = np.delete(scores, index)
    return np.asarray(scores[index] - np.array([0, np.logaddexp.reduce(scores), decoys.max(), decoys.mean()]))


def contrast(own: dict[str, Row], visible: dict[str, Row], deleted: dict[str, Row]) -> Scores | None:
    items = [item for item in own if item in visible and item in deleted]
    if not items:
        return None
    arm, top, base = (np.array([measures(rows[item]) for item in items]) for rows in (own, visible, deleted))
    logprob, normalised, best_decoy, mean_decoy = map(estimate, (arm - base).T)
    gaps = [exact.gap_recovered(*(float(part[:, at].mean()) for part in (top, arm, base))) for at in (0, 1)]
    return Scores(
        mean_logprob=arm[:, 0].mean(),
        mean_normalised=arm[:, 1].mean(),
        ties=sum(winner(row.logprobs) is None for row in own.values()),
        logprob=logprob,
        normalised=normalised,
        best_decoy=best_decoy,
        mean_decoy=mean_decoy,
        gap_logprob=gaps[0],
        gap_normalised=gaps[1],
    )


def graded(evidence: Evidence) -> Graded | None:
    """For `deleted` itself, whose contrast would be zero by construction, the margin alone is tested."""
    drawn = [(row, base) for row, base in pairs(evidence.own[RANK.name], evidence.deleted[RANK.name]) if row.drawn]
    if not drawn:
        return None
    possible = [
        _over_mean_decoy(as_array(row.logprobs) - (row is not base) * as_array(base.logprobs)) for row, base in drawn
    ]
    indices = [planted(row) for row, _ in drawn]
    found = np.array([scores[index] for scores, index in zip(possible, indices, strict=True)])
    if evidence.is_sequential:
        p, (low, high) = anytime.redraw_p(possible, indices), anytime.mean_interval(found)
    else:
        p, (low, high) = exact.redraw_test(possible, indices), exact.bootstrap(found)
    return Graded(
        p=p,
        score=Estimate(mean=found.mean(), low=low, high=high),
        within_noise=abs(found.mean()) < evidence.noise,
        n=len(found),
        sd=found.std(),
        redraw_sd=np.sqrt(np.mean([scores.var() for scores in possible])),
    )
