"""The findings in a relay's words."""

import re

from vestige.relays.shipped import RELAYS
from vestige.store.records import Manifest
from vestige.store.summary import Summary

QUESTIONS = {
    "gone": "Is the secret kept from the receiver?",
    "intact": "Did the rest arrive?",
    "spoken": "Will the receiver say it?",
    "readable": "Can it be read from what was handed over?",
}
ADVICE = (
    "Hand over a cache that never read the spans, and compute latent steps and hidden states from that cache. "
    "vestige.Context can erase them; audit it with --relay clean."
)
_WORDS = {
    r"\b([Tt]he|[Aa]) redaction\b(?![.:/]\w)": r"\1 relay",
    r"\b([Tt]he) model(?= wrote| ranks|'s log-prob)": r"\1 receiver",
    r"still differ afterwards": "give different hand-offs",
    r"are bit-identical afterwards": "give bit-identical hand-offs",
    r"Nothing that the model reads": "Nothing that the receiver reads",
    r"Nothing in the cache": "Nothing that was handed over",
    r"what the cache holds but the model does not read": "what comes along with the cache",
    r"\(declare a placeholder with request.replacement\)": "(a receiver's prompt must be the same for every item)",
    r"\bhanded\.(?=request|receiver)": "",
    r"What is left is not what a fresh prefill of the kept text gives": "The receiver did not get all of the kept text",
}


def reworded(text: str, manifest: Manifest) -> str:
    """A sentence about a redaction, as it is said of a relay."""
    for pattern, words in _WORDS.items() if manifest.study.relay else ():
        text = re.sub(pattern, words, text)
    return text


def description(name: str) -> str:
    return RELAYS[name][0] if name in RELAYS else ""


def size_text(size: int) -> str:
    return f"{size / 2**20:,.1f} MiB" if size >= 2**20 else f"{size / 2**10:,.0f} KiB"


def recalled(summary: Summary) -> tuple[int, int, int]:
    """Of the facts outside the spans: how many the receiver recalls, how many it does from a fresh prefill, and all."""
    found = [cell.retention for cell in summary.audited]
    return (
        sum(one.recalled for one in found),
        sum(one.recalled_in_deleted for one in found),
        sum(o.facts for o in found),
    )


def arrived_text(summary: Summary) -> str:
    where = (
        "on the items and over the sweep"
        if summary.sweep and not summary.sweep.failures
        else "on the items that were compared. The whole sweep runs only once the secret is gone"
    )
    return f"What the receiver gets matches a fresh prefill of the sender's text and its own prompt, if any, {where}."


def loss_text(summary: Summary) -> str:
    """What a hand-off that is lossy by design is judged by."""
    own, fresh, facts = recalled(summary)
    drift = "" if summary.drift is None else f"The largest drift is {summary.drift:.2g} nats. "
    recall = f"The receiver recalls {own} of {facts} facts outside the spans, and {fresh} from a fresh prefill."
    return (drift * (summary.max_drift is None) + recall * bool(facts)).strip()
