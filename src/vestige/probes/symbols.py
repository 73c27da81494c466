"""Rank each symbol of a long secret by a question of its own, so that none gives another away."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial

from vestige.core.backend import Need
from vestige.core.batch import Answer, Batch, finite
from vestige.core.probe import Outcome, Probe, ranked
from vestige.core.rendered import Question, RenderedItem
from vestige.probes.rank import RANK
from vestige.store.item import SECRET
from vestige.store.records import Row


def _question(index: int, rendered: RenderedItem) -> Question | None:
    if index >= len(rendered.symbols):
        return None
    symbol = rendered.symbols[index]
    return Question(symbol.tokens + symbol.lead, [], symbol.candidates)


class Symbols(Probe):
    name, description = "symbols", "each symbol of the secret is ranked on its own"
    needs, fields = (Need.STATE,), ("candidates", "symbols", "answers")
    comes_with, order = RANK, 5

    def measure(self, batch: Batch) -> Iterator[Row]:
        by_context: dict[tuple[str, str], list[Answer]] = defaultdict(list)
        for index in range(max(len(rendered.symbols) for rendered in batch.items)):
            for answer in batch.score(partial(_question, index)):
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
PROBES = [SYMBOLS]
