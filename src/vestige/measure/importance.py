"""Which attention layers matter most, for the `mask-top` arms."""

from vestige.arms.builtin import mask
from vestige.engine.reader import Reader
from vestige.items.payloads import generate
from vestige.items.trials import TrialMaker
from vestige.measure.batch import read
from vestige.probes.answers import rank_scores
from vestige.probes.panel import Panel
from vestige.study.study import Study

_ITEMS = 8


def rank_layers(study: Study, reader: Reader, maker: TrialMaker) -> list[int]:
    """By how well the secret is read through each layer alone, on items that the audit never uses."""
    seed, layers = max(study.all_seeds) + 1_000_003, reader.host.layout.attention_layers
    margins = dict.fromkeys(layers, 0.0)
    for payload in study.payloads or ("code", "label"):
        trials = [maker.make(item) for item in generate(payload, _ITEMS, seed)]
        reading = read(reader, trials)
        for layer in layers:
            panel = Panel(reader, maker.prompter, trials, 0, {"one open": mask(reading, {*layers} - {layer})})
            asked = panel.ask(lambda trial: trial.question.tokens)
            for trial, scores in zip(trials, rank_scores(panel, asked) if asked else [], strict=True):
                known = [score or 0.0 for score in scores]
                margins[layer] += known[trial.item.planted] - sum(known) / len(known)
    return sorted(layers, key=lambda layer: -margins[layer])
