"""What the report's terms mean, for a reader who has not opened the manual."""

from vestige.core.arm import ARMS
from vestige.core.probe import PROBES

LIMITS = {
    "leak": "A leak is shown for the payloads and distances named. Other secrets may leak more, or less.",
    "erased": "This holds for the items, dtype and kernels of this run. The span's length and place may "
    "remain, and copies outside the cache were not looked at.",
    "bounded": "This is a bound on these probes, not erasure. A stronger probe, or someone who holds the "
    "cache, may recover what they did not.",
    "inconclusive": "Finding no leak here is not evidence that the secret is gone.",
    "invalid": "The audit failed its own checks. Draw no conclusion from the numbers below.",
    "partial": "The numbers below cover only the finished items and will change. They support no conclusion.",
}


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
