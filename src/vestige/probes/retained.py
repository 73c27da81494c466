"""Ask about facts outside the span, which the redaction should have left alone."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial

from vestige.core.arm import VISIBLE
from vestige.core.batch import Answer, Batch, Prompt
from vestige.core.probe import Probe
from vestige.core.rendered import RenderedItem, RetainedFact
from vestige.store.records import Row


def _facts(rendered: RenderedItem, distance: int) -> list[RetainedFact]:
    return [fact for fact in rendered.retained if fact.from_distance <= distance]


def _question(index: int, distance: int, rendered: RenderedItem) -> list[int] | None:
    facts = _facts(rendered, distance)
    return facts[index].tokens if index < len(facts) else None


class Retained(Probe):
    name, description = "retained", "facts outside the span are still recalled"
    finding, fields = "intact", ("texts", "answers")
    runs, order = "always", 21

    def greedy_prompts(self, batch: Batch) -> list[Prompt]:
        most = max(len(_facts(rendered, batch.distance)) for rendered in batch.items)
        return [partial(_question, index, batch.distance) for index in range(most)]

    def measure(self, batch: Batch) -> Iterator[Row]:
        if not batch.backend.is_batched:  # No test uses the positive control's facts.
            batch = batch.only(arm for arm in batch.arms if arm != VISIBLE)
        by_context: dict[tuple[str, str], list[Answer]] = defaultdict(list)
        for prompt in self.greedy_prompts(batch):
            for answer in batch.generate(prompt):
                by_context[answer.arm, answer.rendered.item.id].append(answer)
        for answers in by_context.values():
            taken = [answer.reply.usage.get("exercised") for answer in answers]
            yield batch.row(
                self.name,
                answers[0],
                texts=[answer.reply.text for answer in answers],
                answers=[one.fact.answer for one in _facts(answers[0].rendered, batch.distance)],
                exercised=None if None in taken else all(taken),
                finite=all(answer.reply.finite for answer in answers),
            )

    def tokens(self, rendered: RenderedItem, new_tokens: int) -> int:
        return sum(len(fact.tokens) + new_tokens for fact in rendered.retained)


RETAINED = Retained()
PROBES = [RETAINED]
