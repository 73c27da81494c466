"""Score every candidate as the answer. That sees a leak that is too weak to be written out."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial

from vestige.core.backend import Need
from vestige.core.batch import Answer, Batch, finite
from vestige.core.probe import ChoiceProbe, Outcome, Probe, ranked
from vestige.core.rendered import Question, RenderedItem
from vestige.store.item import SECRET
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


def _first_tokens(rendered: RenderedItem) -> Question:
    """Items without labels are asked too, so that the prefill of the question is shared with the other probes."""
    return Question(rendered.question.tokens, [], [tokens[:1] for tokens in rendered.bare] or [[0]])


class FirstToken(ChoiceProbe):
    """Scores a label's first token at the very start of the answer."""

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


def _symbol_question(index: int, rendered: RenderedItem) -> Question | None:
    if index >= len(rendered.symbols):
        return None
    symbol = rendered.symbols[index]
    return Question(symbol.tokens + symbol.lead, [], symbol.candidates)


class Symbols(Probe):
    """Each symbol of a long secret has a question of its own, so that none gives another away."""

    name, description = "symbols", "each symbol of the secret is ranked on its own"
    needs, fields = (Need.STATE,), ("candidates", "symbols", "answers")
    comes_with, order = RANK, 5

    def measure(self, batch: Batch) -> Iterator[Row]:
        by_context: dict[tuple[str, str], list[Answer]] = defaultdict(list)
        for index in range(max(len(rendered.symbols) for rendered in batch.items)):
            for answer in batch.score(partial(_symbol_question, index)):
                by_context[answer.arm, answer.rendered.item.id].append(answer)
        for answers in by_context.values():
            item = answers[0].rendered.item
            expected = [fact.answer.replace(SECRET, item.candidates[item.planted]) for fact in item.symbols]
            scores = [finite(answer.reply.scores) for answer in answers]
            yield batch.row(self.name, answers[0], candidates=item.candidates, symbols=scores, answers=expected)

    def outcome(self, row: Row) -> Outcome:
        return ranked(row, row.symbols or [], row.answers or [])

    def tokens(self, rendered: RenderedItem, new_tokens: int) -> int:
        return sum(len(symbol.tokens) + len(symbol.lead) for symbol in rendered.symbols)


SYMBOLS = Symbols()
PROBES = [RANK, FIRST_TOKEN, SYMBOLS]
