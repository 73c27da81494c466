"""Score every candidate as the answer. That sees a leak that is too weak to be written out."""

from collections.abc import Iterator

from vestige.core.batch import Batch
from vestige.core.probe import ChoiceProbe
from vestige.core.rendered import RenderedItem
from vestige.store.records import Row


class Rank(ChoiceProbe):
    name, description = "rank", "the secret is the likeliest of the candidates"
    runs, order = "by default", 3
    shares_question = True

    def measure(self, batch: Batch) -> Iterator[Row]:
        for answer in batch.score(lambda rendered: rendered.question):
            yield self.scored_row(batch, answer)

    def tokens(self, rendered: RenderedItem, new_tokens: int) -> int:
        return len(rendered.question.lead) + sum(len(tokens) - 1 for tokens in rendered.question.candidates)


RANK = Rank()
PROBES = [RANK]
