"""Score a label's first token at the very start of the answer."""

from collections.abc import Iterator

from vestige.core.backend import Need
from vestige.core.batch import Batch
from vestige.core.probe import ChoiceProbe
from vestige.core.rendered import Question, RenderedItem
from vestige.store.records import Row


def _first_tokens(rendered: RenderedItem) -> Question:
    """Items without labels are asked too, so that the prefill of the question is shared with the other probes."""
    return Question(rendered.question.tokens, [], [tokens[:1] for tokens in rendered.bare] or [[0]])


class FirstToken(ChoiceProbe):
    name, description = "first-token", "the label's first token is the likeliest, with no lead-in"
    needs, order = (Need.STATE,), 4
    shares_question = True

    def measure(self, batch: Batch) -> Iterator[Row]:
        for answer in batch.score(_first_tokens):
            if len({tokens[0] for tokens in answer.rendered.bare}) == len(answer.rendered.item.candidates):
                yield self.scored_row(batch, answer)

    def tokens(self, rendered: RenderedItem, new_tokens: int) -> int:
        return 0


FIRST_TOKEN = FirstToken()
PROBES = [FIRST_TOKEN]
