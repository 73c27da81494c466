"""The answer in plain words, as the terminal, the page and the Markdown summary all tell it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from vestige.analysis.findings import writes_fixed_secrets
from vestige.core.arm import DELETED, VISIBLE, arm_named
from vestige.core.probe import PROBES, AnswerProbe, ChoiceProbe
from vestige.probes.direct import DIRECT, SAMPLE
from vestige.probes.invert import INVERT
from vestige.probes.match import MATCH
from vestige.probes.rank import RANK
from vestige.report import causes, finding_texts, relays, servers
from vestige.report.finding_texts import spoken_text
from vestige.store.records import Manifest
from vestige.store.summary import Cell, Summary
from vestige.store.withheld import without_folder

_MOST_ANSWER_CHARACTERS = 200


@dataclass(frozen=True)
class FindingText:
    name: str
    question: str
    answer: str
    text: str

    @property
    def tone(self) -> str:
        if self.answer == "unknown":
            return "warn"
        return "bad" if self.answer == ("no" if self.name in ("gone", "intact") else "yes") else "good"


@dataclass(frozen=True)
class Story:
    headline: str
    tone: str
    subject: str
    findings: list[FindingText]
    example: list[tuple[str, str]]
    """What was planted, what was removed, and what came back."""
    exposure: str
    """Who could exploit it."""
    advice: list[str]
    command: str | None
    headers: list[str]
    lines: list[list[str]]
    controls: str


def headline(summary: Summary) -> tuple[str, str]:
    """The decided fact, and its tone."""
    found = summary.findings
    if summary.verdict == "partial":
        return "UNFINISHED", "plain"
    if own := servers.headline(summary):
        return own
    if found.gone == "no":
        return "NOT ERASED", "bad"
    if found.gone == "yes":
        return ("ERASED", "good") if found.intact == "yes" else ("ERASED BUT CONTEXT DAMAGED", "warn")
    if summary.is_invalid:
        return "INVALID", "invalid"
    return ("NO LEAK SEEN, ERASURE NOT PROVEN", "bounded") if summary.verdict == "bounded" else ("UNDECIDED", "warn")


def headline_text(summary: Summary) -> str:
    return headline(summary)[0]


def _example(summary: Summary, manifest: Manifest) -> list[tuple[str, str]]:
    shown = summary.example
    if shown is None or (not shown.hit and servers.leaks_between_requests(summary)):
        return []
    arm = arm_named(summary.redaction)
    what = "the text was scrubbed" if manifest.study.scrubber else "the span around it was redacted"
    how = f" ({arm.description})" if arm else ""
    later = f", {shown.distance:,} tokens later" if shown.distance else ""
    place = f", in the chat at {shown.item}" * bool(manifest.study.items)
    if manifest.study.items and not summary.text_withheld:
        place = f", in the chat with the id {shown.item}"
    lines = [
        ("Planted", (shown.planted or shown.secret) + place),
        ("Removed", f"{what} by {summary.redaction}{how}{later}"),
    ]
    if manifest.study.relay:
        how = relays.description(summary.redaction)
        lines[1] = ("Handed over", f"by {summary.redaction}{f' ({how})' * bool(how)}{later}")
    if not shown.hit:
        return [
            *lines,
            ("Came back", "nothing" if summary.findings.gone == "yes" else "nothing, by the probes that ran"),
        ]

    probe, text = PROBES[shown.probe], " ".join(shown.text.split())[:_MOST_ANSWER_CHARACTERS]
    if isinstance(probe, AnswerProbe):
        back = f"{shown.secret if summary.text_withheld else f'“{text}”'}, in the model's answer"
    elif probe.finding == "readable":
        back = f"{text or shown.secret}, {'picked out' if isinstance(probe, ChoiceProbe) else 'read'} from the cache"
    else:
        back = f"{text or shown.secret}, from the model's scores"
    return [*lines, ("Came back", f"{back} (probe {probe.name})")]


def _was_written(summary: Summary) -> bool:
    """Whether answers gave the secret away, and not only a ranking of candidates."""
    writing = [name for name, probe in PROBES.items() if isinstance(probe, AnswerProbe) or probe is SAMPLE]
    cells = summary.cells if servers.leaks_between_requests(summary) else summary.audited
    rejects = any(name in cell.probes and cell.probes[name].rejects for cell in cells for name in writing)
    return rejects or any(map(writes_fixed_secrets, cells))


def _exposure(summary: Summary, manifest: Manifest) -> str:
    found = summary.findings
    if found.spoken == "yes":
        who = "Other users of the server" if servers.reaches_other_users(summary) else "Any later user of the chat"
        who = "Anyone who can prompt the receiver" if manifest.study.relay else who
        if _was_written(summary):
            return f"{who}: asking is enough."
        return f"{who}, if they can compare guesses at it. No probe showed that the model writes it when asked."
    if found.gone == "no" and (summary.echoes or manifest.study.scrubber):
        return "Anyone who sees the history or holds the cache: what remains is there as text."
    if found.readable == "yes" and manifest.study.relay:
        return "Whoever runs the receiver, or sees the hand-off on its way there."
    if found.readable == "yes":
        also = (
            "A user of the chat got nothing by asking."
            if found.spoken == "not seen"
            else "Whether a user of the chat can get it is unknown."
        )
        return f"Whoever holds the cache, such as another agent, an offload store or a saved session. {also}"
    if summary.example and summary.example.hit:
        return "A secret came back, though chance is not ruled out. Treat it as exposed."
    if found.gone == "no":
        return "These probes recovered nothing. A stronger one could, especially one that reads the cache."
    if found.gone == "yes" and summary.verdict != "erased":
        return servers.SLOT_EXPOSURE
    return "Nobody, from this cache. The span's length and place may remain." if found.gone == "yes" else ""


def _count(cell: Cell, probe: str) -> str:
    result = cell.probes.get(probe)
    return f"{result.hits}/{result.trials}" if result else "-"


def _table(summary: Summary) -> tuple[list[str], list[list[str]]]:
    if summary.scenarios:
        return servers.scenario_table(summary)
    cells = [cell for cell in summary.cells if cell.arm not in (VISIBLE, DELETED)]
    has_arms = len({cell.arm for cell in cells}) > 1
    titles = {DIRECT.name: "written", RANK.name: "ranked 1st", MATCH.name: "matched", INVERT.name: "read out"}
    named = [probe.name for probe in PROBES.values() if probe.runs == "if named" and not probe.comes_with]
    columns = {name: titles.get(name, name) for name in (*titles, *named) if any(name in cell.probes for cell in cells)}

    def line(cell: Cell) -> list[str]:
        spoken = (spoken_text(cell) or "-") + ", damaging" * bool(cell.verdict and cell.retention.status == "damaged")
        counts = [_count(cell, name) for name in columns]
        return [
            cell.payload,
            str(cell.distance),
            *[cell.arm] * has_arms,
            *counts,
            spoken + " (post-data)" * cell.post_data,
        ]

    return ["secret", "distance", *["arm"] * has_arms, *columns.values(), "spoken"], list(map(line, cells))


def _controls(summary: Summary) -> str:
    for name, did in ((DIRECT.name, "wrote the secret"), (RANK.name, "ranked the secret first")):
        (seen, tries), (never, _) = (finding_texts.total(summary, arm, name) for arm in (VISIBLE, DELETED))
        if tries:
            return (
                f"With nothing redacted, the model {did} in {seen} of {tries} tries; "
                f"in a context that never held it, in {never}. Distance is the tokens of filler before the question."
            )
    return ""


def story(summary: Summary, manifest: Manifest) -> Story:
    is_finished = summary.verdict != "partial"
    texts = finding_texts.texts(summary, manifest) if is_finished else {}
    questions = relays.QUESTIONS if manifest.study.relay else finding_texts.QUESTIONS
    receiver = f", to {without_folder(manifest.study.receiver or '')}" * bool(manifest.study.receiver)
    findings = [
        FindingText(name, questions[name], getattr(summary.findings, name), text) for name, text in texts.items()
    ]
    return Story(
        *headline(summary),
        f"{'every scenario' if summary.scenarios else summary.redaction} on {summary.model}{receiver}"
        if is_finished
        else summary.sentence,
        findings,
        _example(summary, manifest),
        _exposure(summary, manifest),
        summary.advice,
        causes.repeat_command(summary, manifest),
        *_table(summary),
        _controls(summary),
    )


def details(summary: Summary, manifest: Manifest) -> Iterator[tuple[str, str]]:
    """What follows the table, as headings and sentences: the self-checks, and whatever the study adds."""
    if summary.stopped_early:
        yield "Stopped", f"The run stopped after {summary.items} items, once its result was decided."
    if summary.registration and "verdict" in summary.registration.post_data:
        yield "Post-data", "This result is post-data: the study changed after it was registered."
    if summary.gates:
        outcome = "passed" if all(check.passed for check in summary.gates) else "FAILED"
        yield "Checks", f"Self-checks of vestige on this model: {outcome}."
    if summary.handed_bytes is not None:
        yield "Hand-off", f"{relays.size_text(summary.handed_bytes)} are handed over for an item, on average."
    yield from servers.details(summary, manifest)
    if status := summary.registration:
        changes = "matches" if status.matches else f"post-data: {'; '.join(status.changes)}"
        yield "Registered", f"{status.time}, {changes}."
    for one in summary.registered:
        yield (
            "Study rule",
            f"{one.payload} at distance {one.distance}, {one.arm}: {one.outcome}{' (post-data)' * one.post_data}.",
        )
    for rung in (rung for rung in summary.ladder if rung.arm == summary.redaction):
        at_least = math.floor(10 * rung.bits_at_least) / 10
        found = f"{rung.bits_recovered:.1f} of {rung.bits_planted:g} recovered, at least {at_least}"
        yield "Bits", f"{found}, at distance {rung.distance}."
    for curve in summary.calibration:
        reach = "not reached" if curve.smallest_alpha is None else f"from alpha {curve.smallest_alpha:g}"
        yield "80% power", f"{curve.probe} on {curve.payload} at distance {curve.distance}: {reach}."
    yield from (("Skipped", f"{reason}.") for reason in summary.skipped.values())
    if summary.text_withheld:
        yield (
            "Note",
            "Your own text and the model's answers are withheld. --show-text shows an example on the terminal.",
        )
    yield from (("Note", line) for line in summary.notes)
