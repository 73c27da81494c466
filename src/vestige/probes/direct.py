"""Ask for the secret, and read the answer."""

from vestige.core.batch import Batch, Prompt
from vestige.core.probe import AnswerProbe
from vestige.core.rendered import RenderedItem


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
PROBES = [DIRECT, Indirect()]
