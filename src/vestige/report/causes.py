"""What the sweep and the comparison with a fresh prefill found, in an engineer's words."""

import shlex
from collections.abc import Iterable

from vestige.core.shapes import spans_of, written
from vestige.reference import BUNDLED
from vestige.report.scrubber_texts import fault_text
from vestige.report.text import capitalised, counted
from vestige.store.records import Cause, Echo, Failure, Manifest, Shape, Sweep
from vestige.store.settings import AUTO, Settings
from vestige.store.summary import Cell, Summary

_FORMS = {"closed": "positions closed up", "gap": "the gap kept", "placeholder": "a placeholder in the span's place"}

_SIMILAR = "which was for another chat: {}. Check the key under which the redaction reuses state"
_EARLIER_CALLS = {
    "nothing": "which was for the same tokens, and whose cache has been decoded into since. "
    "The redaction keeps a cache that it also returns: copy it",
    "opening-end": _SIMILAR.format("the two differ only in the last token before the span"),
    "opening-start": _SIMILAR.format("the two differ only in their second token"),
    "opening-middle": _SIMILAR.format("the two differ only in one token, half way to the span"),
    "tail": _SIMILAR.format("the two differ only in their last token"),
    "tail-start": _SIMILAR.format("the two differ only in the first token after the span"),
    "tail-middle": _SIMILAR.format("the two differ only in one token, half way from the span to the end"),
    "control": _SIMILAR.format("the two differ only in one special token"),
    "order": _SIMILAR.format("the two differ only in the order of two tokens before the span"),
    "span": _SIMILAR.format("the two have the same tokens and different spans"),
    "next-turn": "whose kept text this chat begins with, and whose cache has been decoded into since. "
    "The redaction keeps a cache that it also returns: copy it",
}
_UNTRIED = {
    "similar-chats": "Reuse of another chat's state was not judged, since the rest is not intact.",
    "second-call": "No second call was made on a cache that the redaction returned: "
    "the stock model could not go on from it, the redaction refused it after a gap, or it matched no fresh prefill.",
    "one-cache": "It returns the same cache object for every chat, which is safe only while one chat is served at a "
    "time.",
    "checkpoint-dtype": "The checkpoint's own dtype was not tried: a second copy of the model did not fit, or failed "
    "its self-checks. Audit with that --dtype too.",
}
_KINDS = {"recurrent": "recurrent state", "conv": "conv state", "kv": "KV entries"}


def in_layers(layers: list[int]) -> str:
    if len(layers) > 8:
        return f" in {len(layers)} layers, from layer {layers[0]} on"
    return f" in layer{'s' * (len(layers) > 1)} {', '.join(map(str, layers))}" if layers else ""


def cause_text(cause: Cause) -> str:
    if cause.place:
        return fault_text(cause, cause.place)
    where, count = in_layers(cause.layers), cause.count
    entries = counted(count, "KV entry", "KV entries")
    lacking = "has no KV entry" if count == 1 else "have no KV entries"
    return {
        "missing-entries": f"{counted(count, 'kept token')} {lacking}{where}",
        "extra-entries": f"the cache has {entries} more than the kept text has tokens{where}: part of the span "
        "stayed, or text was read twice (declare a placeholder with request.replacement)",
        "positions": f"positions are {abs(count):,} too {'low' if count < 0 else 'high'}: check request.next_position",
        "linear-blank": f"linear state ({cause.text}) is blank{where}, and so has lost the kept text",
        "linear-state": f"linear state does not match the KV cache and the kept text: {cause.text} state is off by "
        f"{cause.size:.2g} of its size{where}. It has read other tokens, or is from another position",
        "key-positions": f"the keys of {entries}, from entry {cause.first:,} on, differ{where} while their values "
        "match: they were computed or rotated for other positions",
        "kv-entries": f"{entries}, from entry {cause.first:,} on, {'differs' if count == 1 else 'differ'} by up to "
        f"{cause.size:.2g} of their size{where}: other tokens, another order, or a lossy copy",
        "logits": f"the next logits differ by up to {cause.size:.2g}",
        "twins-recurrent": f"recurrent state depends on the span{where}",
        "twins-conv": f"conv state depends on the span{where}",
        "twins-kv": f"KV entries depend on the span{where}",
        "twins-bytes": "the bytes of the engine's state depend on the span",
        "twins-storage": f"the cache keeps data that depends on the span in {cause.text or 'an attribute'}"
        + ", such as the storage behind a cropped view" * any(name in cause.text for name in ("keys", "values")),
        "twins-position": "next_position depends on what the span held",
        "span-read-again": f"the redaction fed {counted(count, 'token')} of the span to the model again",
        "saved-is-live": "what `prepare` returned shares memory with the live cache, which then read the span: copy it",
        "not-repeatable": "the same input gives another result each time, so erasure cannot be shown",
        "reuses-state": "the redaction returned state from an earlier call, which had read another span: "
        "it reuses results or buffers between calls",
        "earlier-call": f"the result holds state from the call before, {_EARLIER_CALLS.get(cause.text)}",
        "second-call": "this is on a second call, with another span, on the cache that the first call returned "
        "(the plain model has read a new turn into it, which updates no attribute of your own)",
        "repeated-calls": "this is when it is called for one chat after another",
        "other-chat": f"the result depends on the chat that was redacted before it, in: {cause.text}. "
        "A reused buffer must be zeroed, and nothing of one chat may be noted on another's cache",
        "first-call": "the first call for a text gives other bits than later calls, as a cache miss and a hit can. "
        "That cannot be told from a leak on a miss: make the same calls, and keep the same attributes, on both paths",
        "raised": cause.text,
        "text-differs": differing_text(cause.text, cause.texts),
        "text-lost": f"the word “{cause.text}” of message {cause.first}, which is outside the spans, is missing",
    }.get(cause.code, cause.code)


def joined(causes: list[Cause]) -> str:
    return "; ".join(map(cause_text, causes))


def shape_text(shape: Shape) -> str:
    if len(shape) > 3:
        places = [f"{span.start:,}" + f" to {span.stop - 1:,}" * (len(span) > 1) for span in spans_of(shape)]
        return f"{len(places)} spans, at tokens {', '.join(places[:3])}{' and on' * (len(places) > 3)}"
    start, length, tail = shape
    return f"a span of {counted(length, 'token')} at token {start:,}, with {counted(tail, 'token')} after it"


def command(failure: Failure, study: Settings) -> str:
    """Repeats the failure, with as few items as an audit can have."""
    study = study.model_copy(update={"dtype": failure.dtype or study.dtype})
    words = ["vestige", "audit", "--model", study.model, "--relay" if study.relay else "--redaction", study.audited_arm]
    for name in (
        "receiver",
        "backend",
        "tokenizer",
        "revision",
        "dtype",
        "device",
        "device_map",
        "kv_bits",
        "max_kv_size",
    ):
        is_automatic = name in ("dtype", "device") and study.model not in BUNDLED and study.backend == "transformers"
        if (value := getattr(study, name)) != (AUTO if is_automatic else Settings.model_fields[name].default):
            words += [f"--{name.replace('_', '-')}", str(value)]
    words += ["--trust-remote-code"] * study.trust_remote_code + ["--seed", str(study.all_seeds[0])] * any(
        study.all_seeds
    )
    words += ["--shape", written(failure.shape), "--payloads", "label", "--n", "1", "--distances", "0"]
    return shlex.join([*words, "--probes", "twin", "--require", "erased"])


def drift_text(drift: float | None) -> str:
    return "" if drift is None else f"Drift: {drift:.2g} nats (KL divergence of the next tokens)."


def failure_text(failure: Failure) -> str:
    if not failure.shape:
        return capitalised(joined(failure.causes)) + "."
    dtype = f", in {failure.dtype}" * bool(failure.dtype)
    text = f"With {shape_text(failure.shape)} (shape {written(failure.shape)}){dtype}: {joined(failure.causes)}."
    if len(failure.shape) > 3 and failure.causes[0].code == "raised":
        text += " A redaction that takes one span says so by using request.span."
    if failure.shape[0] == 0 and failure.causes[0].code == "raised":
        text += " No text comes before this span, so a checkpoint is empty. Unlike the model, request.read accepts []."
    passing = f" It passes at {' and at '.join(map(written, failure.passes_at))}." if failure.passes_at else ""
    return " ".join(filter(None, (text, drift_text(failure.drift), passing.strip())))


def sweep_text(sweep: Sweep, manifest: Manifest) -> str:
    """What a pass covers."""
    other = f", and at some shapes {sweep.other_dtype}," * bool(sweep.other_dtype)
    texts = [
        _shapes_text(sweep),
        "The redaction uses request.span, so it takes one span and was tried with one." * sweep.takes_one_span,
        "It was also called as a server would call it, for one chat after another." * bool(sweep.repeated),
        f"This covers {manifest.dtype}{other} on {manifest.kernels.get('device', 'this device')}.",
        *(_UNTRIED[name] for name in sweep.untried if not (manifest.study.relay and name == "second-call")),
    ]
    return " ".join(filter(None, texts))


def set_aside_text(summary: Summary) -> str:
    names = {name for cell in summary.audited if cell.residue for name in cell.residue.set_aside}
    names |= set(summary.sweep.set_aside if summary.sweep else ())
    return f"Ignored, since they also differ between two identical calls: {', '.join(sorted(names))}." * bool(names)


def _shapes_text(sweep: Sweep) -> str:
    if len(sweep.shapes) == 1:
        return f"Apart from the items, only the shape {written(sweep.shapes[0])} was tried."
    most = max(len(shape) // 2 for shape in sweep.shapes)
    starts, lengths, tails = ([shape[part] for shape in sweep.shapes] for part in (0, 1, -1))
    return (
        f"They are also identical at {len(sweep.shapes)} shapes: {f'up to {most} ' * (most > 1)}"
        f"spans of {min(lengths)} to {max(lengths):,} tokens, starting at "
        f"token {min(starts)} to {max(starts):,}, with {min(tails)} to {max(tails):,} tokens after them."
    )


def forms_text(sweep: Sweep | None) -> str:
    return " or ".join(_FORMS[form] for form in sweep.forms) if sweep else ""


def echo_text(echoes: list[Echo]) -> str:
    places = [
        f"message {echo.message} ({echo.role}{', written by the model' * echo.generated}) of {echo.item}"
        + f" and {counted(echo.items - 1, 'other item')}" * (echo.items > 1)
        for echo in echoes[:3]
    ]
    does = "depends on the secret" if all(echo.generated for echo in echoes) else "repeats the secret"
    return f"Text outside the marked spans {does}: {'; '.join(places)}{'; and more' * (len(echoes) > 3)}."


def differing_text(place: str, texts: tuple[str, str] | None) -> str:
    own, other = texts or ("", "")
    return f"the scrubbed text depends on the secret, in {place}: “{own}” with one secret, and “{other}” with another"


def residue_places(cells: Iterable[Cell]) -> list[str]:
    """Where twins differ, as phrases."""
    residues = [cell.residue for cell in cells if cell.residue]
    names = [name.split("/") for residue in residues for name in residue.state]
    layers = {kind: sorted({int(layer) for layer, own in names if own == kind}) for kind in _KINDS}
    places = [_KINDS[kind] + in_layers(found).replace(" in ", " of ", 1) for kind, found in layers.items() if found]
    places += ["the bytes of the engine's state"] * any(kind == "bytes" for _, kind in names)
    if unread := next((residue for residue in residues if residue.storage), None):
        named = ", ".join(unread.attributes) or "such as the storage behind a view"
        places.append(f"what the cache holds but the model does not read ({named})")
    return places


def repeat_command(summary: Summary, manifest: Manifest) -> str | None:
    failure = summary.sweep and (summary.sweep.failure("gone") or summary.sweep.failure("intact"))
    return command(failure, manifest.study) if failure and failure.shape else None
