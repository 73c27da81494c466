"""What the report's terms mean, for a reader who has not opened the manual."""

from vestige.core.arm import ARMS
from vestige.core.probe import PROBES
from vestige.store.summary import Findings, Summary

TERMS = {
    "span": "the tokens that are redacted. The secret is inside them",
    "twins": "two contexts that differ in the secret alone. Whatever differs between them afterwards is residue",
    "linear state": "what recurrent layers keep instead of KV entries: conv state and recurrent state",
    "distance": "tokens of filler between the span and the question",
    "arm": "a redaction or a control. The controls are visible (nothing redacted) and deleted (never held the span)",
    "cell": "one payload, distance and arm",
    "shape": "a span's start, its length, and the number of tokens after it",
    "nats": "natural-log units of probability: 0.7 nats is a factor of two",
    "graded score": "how far the secret's log-probability rises over the other candidates'; zero when nothing leaks",
    "post-data": "changed or added after the study was registered",
}
"""`docs/reports.md` lists these too, and a test holds the two together."""


def limits(verdict: str, findings: Findings) -> str:
    """What the result does not cover."""
    if verdict == "partial":
        return "The numbers below cover only the finished items and will change. They support no conclusion."
    if verdict == "invalid" and findings == Findings():
        return "A self-check or a control failed. Draw no conclusion from the numbers below."
    if findings.gone == "yes":
        return (
            "This holds for the items, dtype and kernels of this run. The span's length and place may "
            "remain, and copies outside the cache were not looked at."
        )
    if findings.spoken == "yes":
        return "A leak is shown for the payloads and distances named. Other secrets may leak more, or less."
    return (
        "That the model's answers showed no leak is not evidence that the secret is gone. A stronger probe, or "
        "whoever holds the cache, may recover what they did not."
    )


def terms(summary: Summary) -> dict[str, str]:
    """Those that this run's report can use."""
    unused = ["post-data"] * (not summary.registration) + ["linear state", "shape"] * bool(summary.server)
    return {term: meaning for term, meaning in TERMS.items() if term not in unused}


def probes() -> dict[str, str]:
    return {name: probe.description for name, probe in PROBES.items() if probe.finding in ("spoken", "readable")}


def arms() -> dict[str, str]:
    return {name: arm.description for name, arm in ARMS.items()}


LABEL_PAYLOADS = {
    "label": "word stated, labels listed",
    "label-open": "word stated, no list",
    "implied": "only described, labels listed",
    "implied-open": "only described, no list",
}

STATE_KINDS = {"kv": "KV entries", "conv": "conv", "recurrent": "recurrent"}
