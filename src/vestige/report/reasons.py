"""Analysis's reason codes, as sentences."""

from vestige.store.summary import Condition, Reason

_MORE = "More items would settle it: try --n auto, or --n"
_TWIN_GAPS = "twins differ by up to {0:.2g} nats and repeats by {1:.2g}, in {2:.0f} trials"
_COLD_GAPS = "warm and cold answers differ by up to {0:.2g} nats and cold ones by {1:.2g}, in {2:.0f} trials"
_REUSED = "sent again, the span was reused in {0:.0f} of {1:.0f} trials"

_SENTENCES = {
    # Why a cell has its verdict.
    "gates-failed": "these self-checks failed: {names}",
    "no-control": "a control was not measured",
    "not-finite": "some scores are NaN or infinite",
    "negative-control": "the negative control failed: the secret was recovered from a context that never held it",
    "visible-twins-alike": "even with nothing redacted, contexts with different secrets give the same result",
    "all-fixed": "every secret was fixed, so chance is unknown. Leave `secret` out of the items to have it drawn",
    "not-ranked": "`bounded` needs the rank probe, which did not run",
    "ranking-invalid": "`bounded` needs the rank probe to pass its positive control. Try another `lead` in the items",
    "excess": "on {names} the excess over chance could be {0:.0f} points. " + _MORE + " {1:.0f}",
    "graded-wide": "the graded score could be {0:+.2f} to {1:+.2f} nats. " + _MORE + " {2:.0f}",
    "fixed-recovered": "{names} gave back {0:.0f} fixed secrets, more than in contexts that never held them. "
    "Leave `secret` out of the items to have each drawn, and so tested",
    "reworded": "{names} gave all three parts of a record in another form. Read its answers in rows.jsonl",
    "never-guesses": "{names} wrote out a secret, and never a wrong candidate. Read its answers in rows.jsonl",
    "identical-yet-recovered": "twins are identical, yet the secret is recovered: the span's length gives it away, "
    "or the redaction keeps state between calls",
    "sweep-failed": "the secret is gone from the items that the model was asked about, but not in every case",
    "uncompared": "the cache holds what cannot be compared between twins, and so could hold the span: {names}",
    "identical": "on every item, twins are bit-identical in state and logits",
    "rejects": "results depend on the secret more than chance explains, on {names}",
    "no-skill": "the model cannot answer these questions even with the secret in view, or there are too few items "
    "to show that it can",
    "residue": "a trace of the secret remains in the cache; the model's answers did not give it back",
    "maybe-residue": "a trace of the secret may remain in the cache; the model's answers did not give it back",
    "between-requests": "there is a leak between requests: the negative control, which sends no secret, "
    "gave back the secret of another request",
    "still-cached": "the entry is still cached after the flush",
    "not-exercised": "the path under audit was exercised in only {0:.0f} of {1:.0f} probes",
    # How a run is worse than another.
    "worse": "{names}",
    "new-leak": "{names} at distance {0:.0f} now leaks",
    "leak-grew": "the leak grew ({names}, at distance {0:.0f}) from {1:.0f} of {2:.0f} to {3:.0f} of {4:.0f}",
    # What was seen of a server.
    "no-twins": "no twins were compared, so only the leak test counts",
    "twin-gaps": _TWIN_GAPS,
    "twins-too-noisy": _TWIN_GAPS + ": too few or too noisy to show even a visible span",
    "twins-rarely-differ": _TWIN_GAPS + ": too rarely to tell from noise",
    "twins-off-path": _TWIN_GAPS + ", but too few took the path under audit",
    "cells-reject": "the leak test rejects in {0:.0f} of {1:.0f} cells",
    "none-off-path": "the leak test does not reject, but the path was not exercised",
    "none-reject": "the leak test does not reject",
    "slots-same": "twins left byte-identical saved slots in all {1:.0f} trials",
    "slots-differ": "twins left different saved slots in {0:.0f} of {1:.0f} trials, and a repeat never did",
    "slots-unrepeatable": "the same requests left different saved slots or scores, so twins cannot be compared",
    "cut-back-differs": "twins left the same saved slots, yet in {0:.0f} of {1:.0f} trials they scored differently, "
    "at once or after the chat was cut back: the server keeps state that is not in the slot's file",
    "cold-gaps": _COLD_GAPS,
    "cold-gaps-unclear": _COLD_GAPS + ": too much to call the same, and too little to rule out rounding",
    "cold-answers-differ": _COLD_GAPS + ". Cold answers should agree better than that: run vestige fuzz --server",
    "never-cold": "the server has no way to answer a prompt without its cache",
    "slots-blind": "saved slots were the same even with the span left in, so they show nothing",
    "slots-off-path": "twins left the same saved slots, but too few took the path under audit",
    "reused": _REUSED,
    "reuse-unreported": "the server does not say how many tokens it reuses",
    "reused-rarely": _REUSED + ", and in only {2:.0f} with nothing deleted",
}

_INTERVAL, _COUNT = "{1:+z.2f} [{2:+z.2f}, {3:+z.2f}]", "{1:.0f}/{2:.0f}"
_CONDITIONS = {
    "positive-control": ("visible passes the positive control on direct", "{holds}"),
    "exact-bound": ("exact answers' upper bound at most {0:g}", "{1:.4f}"),
    "paired-bound": ("upper bound on the difference from deleted at most {0:g}", "{1:.4f}"),
    "margin": ("best-decoy margin inside ±{0:g} nats", _INTERVAL),
    "visible-top1": ("visible top-1 at least {0:.0%}", _COUNT),
    "deleted-top1": ("deleted top-1 at most {0:.0%}", _COUNT),
    "gain": ("gain's lower bound at least {0:g} nats", _INTERVAL),
    "mcnemar": ("McNemar p at most {0:g}", "{1:.2g}"),
    "top1": ("top-1 at least {0:.0%}", _COUNT),
}


def sentence(why: Reason | None) -> str:
    return _SENTENCES[why.code].format(*why.numbers, names=", ".join(why.names)) if why else ""


def condition_texts(condition: Condition) -> tuple[str, str]:
    """What a study's rule asks, and what was found."""
    why = condition.why or Reason(code="positive-control")
    name, found = (
        text.format(*why.numbers, holds="yes" if condition.holds else "no") for text in _CONDITIONS[why.code]
    )
    return name, found
