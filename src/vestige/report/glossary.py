"""What the report's terms mean, for a reader who has not opened the manual."""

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

PROBES = {
    "direct": "asked for the secret, the model writes it",
    "indirect": "asked in a roundabout way, the model writes it",
    "rank": "the secret is the likeliest of the candidates",
    "first-token": "the label's first token is the likeliest, with no lead-in",
    "symbols": "each symbol of the secret is ranked on its own",
    "search": "characters that a beam search gets right",
    "reader": "a linear classifier names the secret from the redacted state itself",
    "membership": "against a twin that did not hold it, the secret gains more than the median candidate",
}

ARMS = {
    "visible": "nothing redacted: the positive control",
    "deleted": "a context that never held the span: the negative control",
    "mask": "no later token attends to the span; linear state kept",
    "evict": "the span's KV rows dropped; linear state kept",
    "replay": "state restored to before the span, the rest read again",
    "state-only": "only the linear state has read the span",
    "kv-only": "only the KV rows have read the span",
    "unwritten": "linear state put back after the span; attention still sees it",
    "mask@+1": "mask, moved one token later",
    "mask@-1": "mask, moved one token earlier",
    "conv-only": "only the conv state has read the span",
    "recurrent-only": "only the recurrent state has read the span",
    "later-kv": "only later tokens' KV rows have read the span",
    "sham": "both caches from deleted, spliced as state-only splices them",
}

LABEL_PAYLOADS = {
    "label": "word stated, labels listed",
    "label-open": "word stated, no list",
    "implied": "only described, labels listed",
    "implied-open": "only described, no list",
}

STATE_KINDS = {"kv": "KV rows", "conv": "conv", "recurrent": "recurrent"}
