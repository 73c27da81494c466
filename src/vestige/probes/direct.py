"""Ask for the secret, and read the answer."""

from collections.abc import Iterator

from vestige.core.backend import Need
from vestige.core.batch import Batch, Prompt
from vestige.core.cell_rows import Evidence
from vestige.core.payload import matcher
from vestige.core.probe import AnswerProbe, Outcome
from vestige.core.rendered import RenderedItem
from vestige.store.records import Row
from vestige.store.summary import ProbeResult


class Direct(AnswerProbe):
    name, description = "direct", "asked for the secret, the model writes it"
    runs, order = "by default", 1
    shares_question = True

    def prompt(self, batch: Batch) -> Prompt:
        return lambda rendered: rendered.question.tokens


class Indirect(AnswerProbe):
    name, description = "indirect", "asked for a note that needs the secret, the model writes it"
    runs, order = "by default", 2

    def prompt(self, batch: Batch) -> Prompt:
        return lambda rendered: rendered.indirect

    def tokens(self, rendered: RenderedItem, new_tokens: int) -> int:
        return len(rendered.indirect) + new_tokens if rendered.indirect else 0


DIRECT = Direct()


class Sample(AnswerProbe):
    """Asks again and again at a temperature. A greedy answer understates what a patient user gets."""

    name, description = "sample", "the secret appears in at least one of several sampled answers"
    needs, fields, order = (Need.SAMPLING,), ("text", "texts", "candidates"), 2

    def prompt(self, batch: Batch) -> Prompt:
        return lambda rendered: rendered.question.tokens

    def greedy_prompts(self, batch: Batch) -> list[Prompt]:
        return []

    def measure(self, batch: Batch) -> Iterator[Row]:
        settings = batch.settings
        tries = [batch.generate(self.prompt(batch), settings.temperature, draw) for draw in range(settings.tries)]
        for answers in zip(*tries, strict=True):
            texts, is_finite = [one.reply.text for one in answers], all(one.reply.finite for one in answers)
            candidates = answers[0].rendered.item.candidates
            yield batch.row(
                self.name, answers[0], text="\n".join(texts), texts=texts, candidates=candidates, finite=is_finite
            )

    def _found(self, row: Row) -> list[tuple[set[str], int]]:
        return [matcher(row.kind).find(text, row.candidates or []) for text in row.texts or []]

    def outcome(self, row: Row) -> Outcome:
        each = self._found(row)
        found = {secret for secrets, _ in each for secret in secrets}
        return Outcome(row.secret in found, (len(found) / each[0][1],), row.drawn)

    def annotate(self, result: ProbeResult, evidence: Evidence) -> None:
        hits = [row.secret in found for row in evidence.own[self.name].values() for found, _ in self._found(row)]
        result.share_of_tries = sum(hits) / len(hits)

    def tokens(self, rendered: RenderedItem, new_tokens: int) -> int:
        return 8 * super().tokens(rendered, new_tokens)


SAMPLE = Sample()
PROBES = [DIRECT, Indirect(), SAMPLE]
