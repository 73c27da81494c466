"""Does the secret score higher in the context that held it than in a twin that did not?"""

from collections.abc import Iterator

import numpy as np

from vestige.core.backend import Need
from vestige.core.batch import Batch, finite
from vestige.core.cell_rows import Evidence, pairs
from vestige.core.probe import Outcome, Probe, Scored, planted
from vestige.core.rendered import OTHER, RenderedItem
from vestige.probes.rank import RANK
from vestige.stats import exact
from vestige.store import summary
from vestige.store.records import Row


def gained(own: Row, twin: Row, noise: float = 0.0) -> Outcome:
    """A hit: against the twin, the secret gains more than the median candidate. Any but the twin's could have been it.

    Not merely a gain: under a strong leak most candidates can gain, which would leave the test no power.
    """
    gains = np.array(own.logprobs, float) - np.array(twin.logprobs, float)
    higher = gains > np.median(gains) + noise
    possible = np.delete(higher, (twin.candidates or []).index(twin.twin or ""))
    return Outcome(int(higher[planted(own)]), (float(possible.mean()),), own.drawn)


class Membership(Probe):
    name = "membership"
    description = "compared with a context that held another secret, its score rises more than the median candidate's"
    needs, fields = (Need.STATE,), ("candidates", "logprobs", "twin")
    requires, reads_twins, order = RANK, True, 7

    def measure(self, batch: Batch) -> Iterator[Row]:
        for answer in batch.of_twins(OTHER).score(lambda rendered: rendered.question):
            item, scores = answer.rendered.item, finite(answer.reply.scores)
            yield batch.row(
                self.name, answer, candidates=item.candidates, logprobs=scores, twin=item.candidates[item.twin]
            )

    def score(self, evidence: Evidence) -> Scored | None:
        both = pairs(evidence.own[RANK.name], evidence.own[self.name])
        return Scored({own.item: gained(own, twin, evidence.noise) for own, twin in both}) if both else None

    def annotate(self, result: summary.ProbeResult, evidence: Evidence) -> None:
        """The secret's likelihood ratio against the negative control, as a classifier between the two twins."""
        tables = (evidence.own[RANK.name], evidence.own[self.name], evidence.deleted[RANK.name])
        items = [item for item in tables[1] if item in tables[0] and item in tables[2]]
        if not items:
            return
        held, twin, base = (
            np.array([(rows[item].logprobs or [])[planted(rows[item])] for item in items]) for rows in tables
        )
        members, others = held - base, twin - base

        def hit_rate(percent: int) -> float | None:
            allowed = len(items) * percent // 100
            return float((members > np.sort(others)[-allowed - 1]).mean()) if allowed else None

        area, low, high = exact.auc(members, others)
        auc = summary.Estimate(mean=area, low=low, high=high)
        result.membership = summary.Membership(auc=auc, hit_rate_at_1=hit_rate(1), hit_rate_at_5=hit_rate(5))

    def tokens(self, rendered: RenderedItem, new_tokens: int) -> int:
        return len(rendered.question.tokens) + RANK.tokens(rendered, new_tokens)


PROBES = [Membership()]
