"""Probes that put a question: `direct`, `indirect`, `rank`, `first-token`, a ladder's symbols, and retained facts."""

from collections import defaultdict
from collections.abc import Collection, Iterator

from vestige.engine.decode import greedy
from vestige.engine.scoring import score
from vestige.items.item import PLACEHOLDER
from vestige.items.trials import Retained, Trial
from vestige.probes.panel import Asked, Panel, finite
from vestige.runs.records import Row, Score


def _write(panel: Panel, asked: Asked, limit: int) -> list[tuple[str, bool]]:
    """Spoils `asked`."""
    tokenizer = panel.prompter.tokenizer
    answers, sound = greedy(panel.reader, asked.state, asked.logits, limit, panel.reader.host.stop_tokens(tokenizer))
    return [(tokenizer.decode(answer), is_sound) for answer, is_sound in zip(answers, sound, strict=True)]


def _written_rows(panel: Panel, asked: Asked, probe: str, limit: int) -> Iterator[Row]:
    for entry, (text, sound) in zip(asked.entries, _write(panel, asked, limit), strict=True):
        yield panel.row(entry, probe, text=text, finite=sound)


def rank_scores(panel: Panel, asked: Asked) -> list[list[Score]]:
    led = panel.lead(asked, [trial.question.lead for _, trial in asked.entries])
    options = [trial.question.options for _, trial in asked.entries]
    return [finite(scores) for scores in score(panel.reader, led.state, led.logits, options)]


def has_first_tokens(trial: Trial) -> bool:
    return len({tokens[0] for tokens in trial.bare}) == len(trial.item.candidates)


def main_question(panel: Panel, probes: Collection[str], limit: int) -> Iterator[Row]:
    """The probes that fork from one reading of the question."""
    asked = panel.ask(lambda trial: trial.question.tokens) if {"direct", "rank", "first-token"} & {*probes} else None
    if asked is None:
        return
    if "rank" in probes:
        for entry, scores in zip(asked.entries, rank_scores(panel, asked), strict=True):
            yield panel.row(entry, "rank", logprobs=scores)
    if "first-token" in probes:
        firsts = [[tokens[:1] for tokens in trial.bare] or [[0]] for _, trial in asked.entries]
        for entry, found in zip(asked.entries, score(panel.reader, asked.state, asked.logits, firsts), strict=True):
            if has_first_tokens(entry[1]):
                yield panel.row(entry, "first-token", logprobs=finite(found))
    if "direct" in probes:
        yield from _written_rows(panel, asked, "direct", limit)


def indirect(panel: Panel, limit: int) -> Iterator[Row]:
    if asked := panel.ask(lambda trial: trial.indirect):
        yield from _written_rows(panel, asked, "indirect", limit)


def retained(panel: Panel, limit: int) -> Iterator[Row]:
    def facts(trial: Trial) -> list[Retained]:
        return [fact for fact in trial.retained if fact.from_distance <= panel.distance]

    def nth(index: int) -> Asked | None:
        return panel.ask(lambda trial: facts(trial)[index].tokens if index < len(facts(trial)) else None)

    written: dict[tuple[str, str], list[tuple[str, bool]]] = defaultdict(list)
    for index in range(max(len(facts(trial)) for trial in panel.trials)):
        if asked := nth(index):
            for (arm, trial), answer in zip(asked.entries, _write(panel, asked, limit), strict=True):
                written[arm, trial.item.id].append(answer)
        del asked
    trials = {trial.item.id: trial for trial in panel.trials}
    for (arm, name), answers in written.items():
        texts, sound = zip(*answers, strict=True)
        expected = [fact.fact.answer for fact in facts(trials[name])]
        yield panel.row((arm, trials[name]), "retained", texts=texts, answers=expected, finite=all(sound))


def symbols(panel: Panel) -> Iterator[Row]:
    """Each symbol of a long secret by a question of its own, so that none gives another away."""

    def nth(index: int) -> Iterator[tuple[tuple[str, Trial], list[float]]]:
        def question(trial: Trial) -> list[int] | None:
            return trial.symbols[index].tokens + trial.symbols[index].lead if index < len(trial.symbols) else None

        if asked := panel.ask(question):
            options = [trial.symbols[index].options for _, trial in asked.entries]
            yield from zip(asked.entries, score(panel.reader, asked.state, asked.logits, options), strict=True)

    scored: dict[tuple[str, str], list[list[Score]]] = defaultdict(list)
    for index in range(max(len(trial.symbols) for trial in panel.trials)):
        for (arm, trial), scores in nth(index):
            scored[arm, trial.item.id].append(finite(scores))
    trials = {trial.item.id: trial for trial in panel.trials}
    for (arm, name), found in scored.items():
        item = trials[name].item
        answers = [fact.answer.replace(PLACEHOLDER, item.candidates[item.planted]) for fact in item.symbols]
        yield panel.row((arm, trials[name]), "symbols", symbols=found, answers=answers)


def membership(twins: Panel) -> Iterator[Row]:
    """`rank` on the twins that hold another candidate: the same scores, from states without the secret."""
    if asked := twins.ask(lambda trial: trial.question.tokens):
        for entry, scores in zip(asked.entries, rank_scores(twins, asked), strict=True):
            item = entry[1].item
            yield twins.row(entry, "membership", logprobs=scores, twin=item.candidates[item.twin])
