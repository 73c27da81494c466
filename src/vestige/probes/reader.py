"""Ridge regression from the redacted state to the secret, scored on items that it was not fitted to."""

from collections import Counter
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from vestige.core.backend import Need, Reply
from vestige.core.batch import Answer, Batch, finite
from vestige.core.cell_rows import Evidence
from vestige.core.probe import Outcome, Probe, Scored, planted
from vestige.core.rendered import OTHER, RenderedItem
from vestige.payloads.label import ONE_OF_FEW
from vestige.probes.state_reading import runner_of
from vestige.stats import exact
from vestige.store.item import PLAIN_TEXT
from vestige.store.records import Row

FOLDS, RIDGE = 10, 0.01
FEWEST_ITEMS, MOST_ITEMS = 10, 1000
_BLOCK, _BLOCKS, _ENOUGH = 500, 60, 30


def _predictor(features: NDArray[np.float64]) -> NDArray[np.float64]:
    """The matrix that takes all labels to each item's held-out prediction. Applying it is a full refit."""
    n = len(features)
    samples = features.reshape(2 * n, -1) - features.mean((0, 1))
    kernel = samples @ samples.T
    ridge = RIDGE * np.trace(kernel) / (2 * n) + 1e-12
    predictor, fold = np.zeros((n, 2 * n)), np.arange(n) % FOLDS
    for held_out in range(FOLDS):
        # An item's twin stays in its fold: the two share all their other text.
        test, train = np.flatnonzero(fold == held_out), np.flatnonzero(np.repeat(fold != held_out, 2))
        fitted = kernel[np.ix_(train, train)] + ridge * np.eye(len(train))
        predictor[np.ix_(test, train)] = np.linalg.solve(fitted, kernel[np.ix_(train, 2 * test)]).T
    return predictor


def read_state(rows: list[Row]) -> Scored | None:
    """Outcomes and a permutation p, on the drawn items with the commonest candidates. None if those are too few."""
    rows = [row for row in rows if row.drawn]
    classes = max(counts := Counter(tuple(row.candidates or ()) for row in rows), key=counts.__getitem__, default=())
    rows = [row for row in rows if tuple(row.candidates or ()) == classes][:MOST_ITEMS]
    if len(rows) < FEWEST_ITEMS:
        return None
    predictor = _predictor(np.array([row.features for row in rows], dtype=np.float64))
    labels = np.array([(planted(row), classes.index(row.twin or "")) for row in rows])

    def right(orders: NDArray[np.intp]) -> NDArray[np.bool_]:
        shuffled = labels[orders]
        targets = np.eye(len(classes))[shuffled.reshape(len(orders), -1)] - 1 / len(classes)
        return np.asarray((predictor @ targets).argmax(2) == shuffled[:, :, 0])

    hits = right(np.arange(len(rows))[None])[0]
    as_good, tried = 0, 0
    size = max(1, min(_BLOCK, 4_000_000 // (len(rows) * len(classes))))
    # Besag and Clifford's sequential test: it may stop at the permutation that settles it.
    while tried < _BLOCK * _BLOCKS and as_good < _ENOUGH:
        running = as_good + (right(exact.permutations(len(rows), tried, size)).sum(1) >= hits.sum()).cumsum()
        used = min(size, int(np.searchsorted(running, _ENOUGH)) + 1)
        as_good, tried = int(running[used - 1]), tried + used
    p = as_good / tried if as_good == _ENOUGH else (as_good + 1) / (tried + 1)
    outcomes = {row.item: Outcome(int(hit), (1 / len(classes),), True) for row, hit in zip(rows, hits, strict=True)}
    return Scored(outcomes, p)


class Reader(Probe):
    name, description = "reader", "a linear classifier names the secret from the redacted state itself"
    finding, needs, fields = "readable", (Need.STATE, Need.TENSORS), ("candidates", "features", "twin")
    reads_twins, order = True, 8

    @property
    def changes_verdict(self) -> bool:
        """Unlike other probes of the state: stored runs have verdicts that rest on it."""
        return True

    def measure(self, batch: Batch) -> Iterator[Row]:
        from vestige.checks.matching import sketch

        for arm in batch.arms:
            pair = batch.contexts(arm), batch.build(arm, OTHER)
            for index, rendered in enumerate(batch.items):
                item = rendered.item
                if item.kind in (PLAIN_TEXT, ONE_OF_FEW.name):  # Generated secrets share no classes between items.
                    features = [finite(sketch(runner_of(batch).inspect(one, index).snapshot)) for one in pair]
                    answer, twin = Answer(arm, rendered, Reply()), item.candidates[item.twin]
                    yield batch.row(self.name, answer, candidates=item.candidates, features=features, twin=twin)

    def score(self, evidence: Evidence) -> Scored | None:
        return read_state(list(evidence.own[self.name].values()))

    def tokens(self, rendered: RenderedItem, new_tokens: int) -> int:
        return 0


PROBES = [Reader()]
