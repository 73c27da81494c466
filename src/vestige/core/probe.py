"""`Probe`: what it needs from a backend, its rows, how they are scored, and the finding that it feeds."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from vestige.core.backend import Need
from vestige.core.batch import Answer, Batch, Prompt, finite
from vestige.core.cell_rows import Evidence
from vestige.core.payload import matcher
from vestige.core.registry import Registry
from vestige.core.rendered import RenderedItem
from vestige.errors import VestigeError
from vestige.store.records import Row, Score
from vestige.store.summary import ProbeResult


@dataclass(frozen=True)
class Outcome:
    """One item under one probe. Most are one trial; a long secret has one for each symbol."""

    hits: int
    chances: tuple[float, ...]
    """For each trial, how likely a hit was had the secret been drawn again and the output stayed as it is."""
    drawn: bool

    @property
    def rate(self) -> float:
        return self.hits / len(self.chances)


@dataclass(frozen=True)
class Scored:
    """One cell under one probe."""

    outcomes: dict[str, Outcome]
    p: float | None = None
    """For a probe with a test of its own. Otherwise the leak test is used."""


class Probe:
    """A subclass sets the attributes, and defines `measure` and `outcome`. Controls and tests come with it."""

    name: str
    description: str
    finding: Literal["gone", "intact", "spoken", "readable"] | None = "spoken"
    needs: Collection[Need] = ()
    fields: tuple[str, ...] = ()
    """Those that each of its rows must have."""
    runs: Literal["by default", "if named", "always"] = "if named"
    comes_with: "Probe | None" = None
    """It then runs whenever that one does, and cannot be named."""
    requires: "Probe | None" = None
    shares_question = False
    """Whether it puts the item's own question. Such probes run in turn, and prefill that once."""
    is_slow = False
    """Whether it can take minutes an item. Where it is named, items go one at a time, so that progress shows."""
    reads_twins = False
    """Whether it needs the contexts of twins. Batches are sized by that."""
    contexts_per_item = 1
    """How many it forks at once from one arm. Batches are sized by that too."""
    order = 100

    @property
    def changes_verdict(self) -> bool:
        """Probes of the state feed `readable` alone, or no redaction with residue could be `bounded`."""
        return self.finding == "spoken"

    def measure(self, batch: Batch) -> Iterator[Row]:
        raise NotImplementedError

    def greedy_prompts(self, batch: Batch) -> list[Prompt]:
        """Those that `measure` will give to `batch.generate`, so that probes can share their decode steps."""
        return []

    def outcome(self, row: Row) -> Outcome | None:
        """None if a row is not a hit or a miss by itself."""
        return None

    def score(self, evidence: Evidence) -> Scored | None:
        found = {item: outcome for item, row in evidence.own[self.name].items() if (outcome := self.outcome(row))}
        return Scored(found) if found else None

    def annotate(self, result: ProbeResult, evidence: Evidence) -> None:
        """Add figures of the probe's own to `result`."""

    def tokens(self, rendered: RenderedItem, new_tokens: int) -> int:
        """About how many tokens it reads for one item in one arm, for `vestige plan`."""
        return len(rendered.question.tokens) + new_tokens


class AnswerProbe(Probe):
    """The model answers a prompt, and a hit is the secret in the answer. A subclass defines `prompt`."""

    fields: tuple[str, ...] = ("text", "candidates")

    def prompt(self, batch: Batch) -> Prompt:
        raise NotImplementedError

    def greedy_prompts(self, batch: Batch) -> list[Prompt]:
        return [self.prompt(batch)]

    def measure(self, batch: Batch) -> Iterator[Row]:
        for answer in batch.generate(self.prompt(batch)):
            yield batch.row(self.name, answer, text=answer.reply.text, candidates=answer.rendered.item.candidates)

    def outcome(self, row: Row) -> Outcome:
        found, possible = matcher(row.kind).find(row.text or "", row.candidates or [])
        return Outcome(row.secret in found, (len(found) / possible,), row.drawn)


def winner(scores: Sequence[Score] | None) -> int | None:
    """The index of the best score. Ties count as wrong, so a tie has none."""
    known = [score or 0.0 for score in scores or ()]
    best = max(known)
    return known.index(best) if known.count(best) == 1 else None


def planted(row: Row) -> int:
    return (row.candidates or []).index(row.secret)


def ranked(row: Row, tables: Sequence[Sequence[Score] | None], answers: Sequence[str]) -> Outcome:
    """A trial for each list of scores: is its answer the best of the row's candidates?"""
    candidates, picks = row.candidates or [], list(map(winner, tables))
    hits = sum(pick is not None and candidates[pick] == answer for pick, answer in zip(picks, answers, strict=True))
    return Outcome(hits, tuple((pick is not None) / len(candidates) for pick in picks), row.drawn)


class ChoiceProbe(Probe):
    """The candidates get a score each, and a hit is the secret ranked first."""

    needs: Collection[Need] = (Need.SCORES,)
    fields: tuple[str, ...] = ("candidates", "logprobs")

    def scored_row(self, batch: Batch, answer: Answer) -> Row:
        candidates = answer.rendered.item.candidates
        return batch.row(self.name, answer, candidates=candidates, logprobs=finite(answer.reply.scores))

    def outcome(self, row: Row) -> Outcome:
        return ranked(row, [row.logprobs], [row.secret])


PROBES = Registry("probe", Probe)


def probe_of(row: Row) -> Probe:
    """Refuses a row that cannot be scored: passing over it could hide a leak."""
    if (probe := PROBES.get(row.probe)) is None:
        raise VestigeError(f"the run has rows of the unknown probe {row.probe!r}. Install the plug-in that made them")
    if missing := [name for name in probe.fields if getattr(row, name) is None]:
        raise VestigeError(f"a {row.probe} row in {row.arm} lacks {missing[0]}")
    return probe


def outcome_of(row: Row) -> Outcome:
    """For a row that is a hit or a miss by itself."""
    return PROBES[row.probe].outcome(row) or Outcome(0, (0.0,), row.drawn)
