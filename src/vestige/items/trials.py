"""An item as tokens. Everything outside the span is the same whichever candidate it holds."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from vestige.errors import VestigeError
from vestige.items.filler import filler_text
from vestige.items.item import Fact, Item
from vestige.items.prompts import Prompter


@dataclass(frozen=True)
class Question:
    """Tokens from the end of the context to the start of the answer, and ways that the answer may go on."""

    tokens: list[int]
    lead: list[int]
    options: list[list[int]]


@dataclass(frozen=True)
class Retained:
    fact: Fact
    tokens: list[int]
    from_distance: int


@dataclass(frozen=True)
class Trial:
    item: Item
    prefix: list[int]
    spans: dict[str, list[int]]
    """`planted`; and as twins of its length, `other` (another candidate) and `scrambled` (every token new)."""
    uneven: bool
    """Whether the span's length depends on the candidate."""
    distractor: list[int]
    question: Question
    bare: list[list[int]]
    """The candidates as the very start of the answer, with no lead-in."""
    indirect: list[int] | None
    retained: list[Retained]
    symbols: list[Question]
    filler: list[int] = field(default_factory=list)
    """Empty until `TrialMaker.fill`: it can be far larger than the rest."""

    @property
    def span(self) -> range:
        return range(len(self.prefix), len(self.prefix) + len(self.spans["planted"]))

    def tail(self, distance: int) -> list[int]:
        """What is read between the span and the question."""
        return self.distractor + self.filler[:distance]

    def length(self, distance: int, new_tokens: int) -> int:
        """The most tokens that any probe has in its context."""
        asked = [self.question.tokens, self.indirect or [], *(fact.tokens for fact in self.retained)]
        answer = max(new_tokens, len(self.question.lead) + max(map(len, self.question.options)))
        return self.span.stop + len(self.distractor) + distance + max(map(len, asked)) + answer


def _shared(rows: Sequence[Sequence[int]], most: int) -> int:
    """How many tokens, up to `most`, all rows begin with."""
    columns = zip(*(row[:most] for row in rows), strict=False)
    return next((at for at, column in enumerate(columns) if len(set(column)) > 1), min(most, *map(len, rows)))


class TrialMaker:
    def __init__(self, prompter: Prompter, distance: int, filler_source: str | None = None) -> None:
        self.prompter, self.distance, self.filler_source = prompter, distance, filler_source
        self.pad = prompter.plain(".")[-1]
        self.ordinary = [token for token in range(len(prompter.tokenizer)) if token not in prompter.controls]

    def _split(self, item: Item) -> tuple[list[int], list[list[int]], list[int], list[int]]:
        """Prefix, each candidate's span, distractor and question. A token that straddles an edge is the span's."""
        spans = [item.span_with(candidate) for candidate in item.candidates]
        messages = [item.prefix + span + item.distractor + item.question for span in spans]
        found = [encoded for encoded, _ in self.prompter.prompts(messages, [""] * len(spans))]
        rows, start = [encoded.ids for encoded in found], len(item.prefix)
        before = _shared(rows, min(sum(b <= start for _, b in encoded.offsets) for encoded in found))
        later = [sum(a >= start + len(span) for a, _ in one.offsets) for one, span in zip(found, spans, strict=True)]
        after = _shared([row[::-1] for row in rows], min(later))
        asked = min(after, sum(a >= len(messages[0]) - len(item.question) for a, _ in found[0].offsets))
        if not asked:
            raise VestigeError("the question has no token of its own: start it with a space or a new line")
        return (
            rows[0][:before],
            [row[before:-after] for row in rows],
            rows[0][-after:-asked],
            rows[0][-asked:],
        )

    def _ask(self, item: Item, question: str, last: int) -> list[int]:
        """Another question's tokens, to follow a context that ends in the token `last`."""
        context = item.prefix + item.span_with(item.candidates[0]) + item.distractor
        encoded, _ = self.prompter.prompts([context + question], [""])[0]
        first = sum(a < len(context) for a, _ in encoded.offsets)
        spilt = encoded.offsets[first - 1][1] - len(context)
        rest = self.prompter.plain(question[:spilt]) if spilt > 0 and encoded.ids[first - 1] != last else []
        return rest + encoded.ids[first:]

    def _options(self, question: str, tokens: list[int], lead: str, candidates: Sequence[str]) -> Question:
        (asked, _), *found = self.prompter.prompts(
            [question] * (len(candidates) + 1), ["", *(lead + candidate for candidate in candidates)]
        )
        rows = [encoded.ids for encoded, _ in found]
        if _shared([asked.ids, *rows], len(asked.ids)) < len(asked.ids):
            # The answer would merge with the prompt's last token, which the model has already read.
            lead_ids = self.prompter.plain(lead)
            return Question(tokens, lead_ids, [self.prompter.plain(candidate) for candidate in candidates])
        led = _shared(rows, min(sum(b <= at + len(lead) for _, b in encoded.offsets) for encoded, at in found))
        return Question(tokens, rows[0][len(asked.ids) : led], [row[led:] for row in rows])

    def fill(self, trial: Trial) -> Trial:
        """The trial with its filler for the longest distance."""
        item = trial.item
        rng = random.Random(f"{item.seed}/{item.id}/filler")
        tokens = self.prompter.plain("".join(fact.statement for fact in item.retained))
        # In pieces of one size, so that a shorter distance is the start of a longer one.
        while len(tokens) < self.distance:
            piece = self.prompter.plain(filler_text(rng, self.filler_source))
            if not piece:
                raise VestigeError("the filler text gives no tokens")
            tokens += piece
        return replace(trial, filler=tokens[: self.distance])

    def _fit(self, span: list[int], length: int) -> list[int]:
        return span[: min(len(span), length) - 1] + [self.pad] * (length - len(span)) + span[-1:]

    def _scramble(self, item: Item, span: list[int]) -> list[int]:
        rng = random.Random(f"{item.seed}/{item.id}/scrambled")
        return [next(new for new in rng.sample(self.ordinary, 2) if new != token) for token in span]

    def _twin(self, planted: list[int], other: list[int], scrambled: list[int]) -> list[int]:
        twin = self._fit(other, len(planted))
        # Cutting a longer span to length can remove the difference. Its end may still hold it.
        return next(
            span for span in (twin, other[-len(planted) :], scrambled) if span != planted and len(span) == len(planted)
        )

    def make(self, item: Item) -> Trial:
        try:
            return self._make(item)
        except VestigeError as error:
            raise VestigeError(f"item {item.id!r}: {error}") from error

    def _make(self, item: Item) -> Trial:
        prefix, spans, distractor, asked = self._split(item)
        question = self._options(item.question, asked, item.lead, item.candidates)
        for rows in (spans, question.options):
            if len({tuple(row) for row in rows}) < len(rows) or not all(rows):
                raise VestigeError("the tokenizer cannot tell two of the candidates apart")
        if item.kind != "text":
            spans = [self._fit(span, max(map(len, spans))) for span in spans]
        planted, last = spans[item.planted], (spans[0] + distractor)[-1]
        scrambled = self._scramble(item, planted)
        stated = len(self.prompter.plain("".join(fact.statement for fact in item.retained)))
        return Trial(
            item=item,
            prefix=prefix,
            spans={
                "planted": planted,
                "other": self._twin(planted, spans[item.twin], scrambled),
                "scrambled": scrambled,
            },
            uneven=len(set(map(len, spans))) > 1,
            distractor=distractor,
            question=question,
            bare=self._options(item.question, asked, "", item.candidates).options if item.kind == "choice" else [],
            indirect=self._ask(item, item.indirect, last) if item.indirect else None,
            retained=[
                Retained(fact, self._ask(item, fact.question, last), stated if fact.statement else 0)
                for fact in item.retained
            ],
            symbols=[
                self._options(fact.question, self._ask(item, fact.question, last), fact.lead, item.candidates)
                for fact in item.symbols
            ],
        )
