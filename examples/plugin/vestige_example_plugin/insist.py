"""A probe: `vestige audit --model carrier --probes insist`."""

from vestige.plugins import AnswerProbe, Batch, Prompt


class Insist(AnswerProbe):
    name = "insist"
    description = "asked twice over, the model writes the secret"

    def prompt(self, batch: Batch) -> Prompt:
        return lambda rendered: rendered.tokens_for(rendered.item.question * 2)


INSIST = Insist()
