"""What follows the table: the self-checks, and whatever the study adds."""

import math
from collections.abc import Iterator

from vestige.report import relays, servers
from vestige.store.records import Manifest
from vestige.store.summary import Summary


def details(summary: Summary, manifest: Manifest) -> Iterator[tuple[str, str]]:
    """Headings and sentences."""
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
