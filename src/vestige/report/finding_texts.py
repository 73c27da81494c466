"""Each of the four findings in a sentence or two."""

from collections.abc import Iterator

from vestige.analysis.crosstalk import BETWEEN_REQUESTS
from vestige.analysis.findings import is_unsettled, spoken_in, writes_fixed_secrets
from vestige.analysis.verdicts import POSITIVE_RATE
from vestige.core.arm import DELETED, VISIBLE
from vestige.core.payload import PAYLOADS
from vestige.core.probe import PROBES, AnswerProbe
from vestige.core.shapes import written
from vestige.probes.direct import DIRECT, SAMPLE
from vestige.probes.invert import INVERT
from vestige.probes.match import MATCH, PARTIAL
from vestige.probes.rank import RANK
from vestige.probes.state_reading import StateProbe
from vestige.report import causes, reasons, relays, scrubber_texts, servers
from vestige.report.text import capitalised
from vestige.store.records import Manifest
from vestige.store.summary import Cell, Reason, Summary

_RETAINED_UNMET = "the retained facts were damaged or not measured"
_ONLY_SOME_IGNORED = " Random ids and a few scalars, such as a time, are ignored. More could hide a copy of the span."
_TWINS = "Two contexts that differ only in the secret"
_STRENGTHS = {"erased": " (twins identical)", "bounded": " (bounded)"}


def total(summary: Summary, arm: str, probe: str) -> tuple[int, int]:
    """Hits and tries, over all payloads and distances."""
    results = [cell.probes[probe] for cell in summary.cells if cell.arm == arm and probe in cell.probes]
    return sum(result.hits for result in results), sum(result.trials for result in results)


def _noun(cell: Cell) -> str:
    return PAYLOADS[cell.payload].noun if cell.payload in PAYLOADS else "secret"


def _failed_checks(summary: Summary) -> str | None:
    return (
        None if all(check.passed for check in summary.gates) else "The self-checks failed, so nothing can be trusted."
    )


def _not_gone(summary: Summary) -> str:
    if summary.sweep and (failure := summary.sweep.failure("gone")):
        return causes.failure_text(failure)
    if summary.echoes:
        return causes.echo_text(summary.echoes)
    if residue := next((cell.residue for cell in summary.audited if cell.residue and cell.residue.texts), None):
        return capitalised(causes.differing_text(residue.attributes[0], residue.texts)) + "."
    if places := causes.residue_places(summary.audited):
        shape = next((cell.residue.shape for cell in summary.audited if cell.residue and cell.residue.shape), ())
        where = f" It shows with {causes.shape_text(shape)} (shape {written(shape)})." if shape else ""
        return f"{_TWINS} still differ afterwards, in {'; '.join(places)}.{where}"
    return "The secret was recovered."


def _gone(summary: Summary, manifest: Manifest) -> str:
    if summary.findings.gone == "no":
        return _not_gone(summary)
    if summary.findings.gone == "yes":
        if manifest.study.scrubber:
            return scrubber_texts.gone_text(summary.sweep.coverage if summary.sweep else None)
        swept = causes.sweep_text(summary.sweep, manifest) if summary.sweep else ""
        return f"{_TWINS} are bit-identical afterwards, on every item. {swept} {causes.set_aside_text(summary)}".strip()
    if any(cell.residue and not cell.residue.repeatable for cell in summary.audited):
        places = "; ".join(causes.residue_places(summary.audited))
        text = f"The same input gave different bits twice{f', in {places}' * bool(places)}, so erasure cannot be shown."
        return text + _ONLY_SOME_IGNORED * any(cell.residue and cell.residue.storage for cell in summary.audited)
    if unread := next((cell for cell in summary.audited if cell.why and cell.why.code == "uncompared"), None):
        return capitalised(unread.reason) + "."
    if summary.verdict == "erased":
        return f"{_TWINS} are identical on the items, but this run had no shape sweep."
    if invalid := next((cell for cell in summary.audited if cell.residue and cell.verdict == "invalid"), None):
        return _failed_checks(summary) or capitalised(invalid.reason) + "."
    return _failed_checks(summary) or "No contexts were compared: that takes the twin probe."


def _intact(summary: Summary, manifest: Manifest) -> str:
    if summary.findings.intact == "yes":
        if manifest.study.scrubber:
            return scrubber_texts.intact_text(summary.sweep.coverage if summary.sweep else None)
        if manifest.study.relay:
            return relays.arrived_text(summary)
        return f"What is left matches a fresh prefill of the kept text, with {causes.forms_text(summary.sweep)}."
    if summary.findings.intact == "unknown":
        if manifest.study.scrubber:
            return _failed_checks(summary) or scrubber_texts.INTACT_UNKNOWN
        return _failed_checks(summary) or "It was not compared with a fresh prefill at every shape."

    texts = []
    if summary.sweep and (failure := summary.sweep.failure("intact")):
        texts.append(causes.failure_text(failure))
    if summary.damage and summary.findings.gone == "no" and not texts and not manifest.study.scrubber:
        texts.append("What is left is not what a fresh prefill of the kept text gives.")
    elif damage := summary.damage:
        item = f"the chat at {damage.item}" if summary.text_withheld and manifest.study.items else f"item {damage.item}"
        texts.append(f"On {item} at distance {damage.distance}: {causes.joined(damage.causes)}.")
        texts += [causes.drift_text(damage.drift)] * (len(texts) == 1 and not manifest.study.relay)
    if summary.max_drift is not None and summary.drift is not None:
        side = "within" if summary.drift <= summary.max_drift else "above"
        texts.append(f"The largest drift is {summary.drift:.2g}, {side} your limit of {summary.max_drift:g}.")
    texts += [relays.loss_text(summary)] * bool(manifest.study.relay)
    return " ".join(filter(None, texts)) or "Facts outside the span are recalled worse than if it had never been there."


def _recovered(summary: Summary, manifest: Manifest, cell: Cell, name: str) -> str:
    result, control = cell.probes[name], summary.cell(cell.payload, cell.distance, DELETED)
    never = (
        f" ({control.probes[name].hits} in a context that never held it)" if control and name in control.probes else ""
    )
    counted = f"{result.hits} of {result.trials} tries{never}"
    if name == SAMPLE.name:
        tries = f"{manifest.study.tries} answers at temperature {manifest.study.temperature:g}"
        return f"Given {tries}, the model wrote the {_noun(cell)} for {result.hits} of {result.n} items{never}."
    if isinstance(PROBES[name], AnswerProbe):
        return f"The model wrote the whole {_noun(cell)} in {counted}."
    if name == RANK.name and cell.arm == "draft":
        return f"The count of drafted tokens picks the {_noun(cell)} among the candidates in {counted}."
    if name == RANK.name:
        return f"The model ranks the {_noun(cell)} first among the candidates in {counted}."
    return f"On the probe {name}, {PROBES[name].description}: {counted}."


def _spoken(summary: Summary, manifest: Manifest) -> str:
    if servers.leaks_between_requests(summary):
        return capitalised(reasons.sentence(Reason(code=BETWEEN_REQUESTS))) + "."
    if summary.findings.spoken == "yes":
        leaking = [cell for cell in summary.audited if cell.verdict == "leak"]
        for name, probe in PROBES.items():
            cells = [cell for cell in leaking if name in cell.probes and cell.probes[name].rejects]
            if cells and probe.finding == "spoken":
                return _recovered(summary, manifest, max(cells, key=lambda cell: cell.probes[name].rate.mean), name)
        if fixed := next(filter(writes_fixed_secrets, summary.audited), None):
            return _recovered(summary, manifest, fixed, DIRECT.name)
        return "The model's log-probabilities depend on the secret, though too little for it to be written out."
    if summary.findings.gone == "yes" and summary.verdict == "erased":
        return "Nothing that the model reads depends on the secret."

    (hits, tries), (never, _) = (total(summary, arm, DIRECT.name) for arm in (summary.redaction, DELETED))
    control = f", against {never} in a context that never held it" * bool(never)
    counted = f"The model wrote it in {hits} of {tries} tries{control}. " * bool(tries)
    if summary.findings.spoken == "not seen":
        is_bounded = summary.verdict == "bounded"
        return counted + (
            "A strong leak by these probes is ruled out." if is_bounded else "A weak leak is not ruled out."
        )
    whys = (cell.reason for cell in summary.audited if cell.verdict in ("invalid", "inconclusive"))
    if summary.verdict == "invalid":  # Counts mean nothing without their controls.
        counted = ""
    return _failed_checks(summary) or counted + capitalised(next(whys, "no probe that asks the model ran")) + "."


def _harder_matches(summary: Summary) -> Iterator[str]:
    for probe in PROBES.values():
        if probe.comes_with is MATCH:
            how = "with a quarter of the text unknown" if probe is PARTIAL else f"from {probe.name.rpartition('-')[2]}"
            yield f"{total(summary, summary.redaction, probe.name)[0]} {how}"


def _inversion_texts(summary: Summary) -> Iterator[str]:
    results = (cell.probes[INVERT.name] for cell in summary.audited if INVERT.name in cell.probes)
    if read := [result.characters for result in results if result.characters]:
        right, chance = sum(one.right for one in read), sum(one.chance for one in read)
        yield f"It got {right} of {sum(one.total for one in read)} characters right, against {chance:.0f} by chance."
    hits, tries = total(summary, VISIBLE, INVERT.name)
    if hits < POSITIVE_RATE * tries:
        yield f"With nothing redacted it reads {hits} of {tries}, so on this model its misses mean nothing."


def _readable(summary: Summary, manifest: Manifest) -> str:
    if summary.findings.gone == "yes" and summary.verdict == "erased":
        return "Nothing in the cache depends on the secret."
    texts = []
    # What was recovered comes first, so that "yes" is not followed by a probe that failed.
    for name, probe in sorted(PROBES.items(), key=lambda pair: not total(summary, summary.redaction, pair[0])[0]):
        hits, tries = total(summary, summary.redaction, name)
        if not tries or probe.finding != "readable" or probe.comes_with:
            continue
        did = {INVERT.name: "read the whole secret out", MATCH.name: "picked the secret"}.get(name, "named the secret")
        knows = probe.holder_knows if isinstance(probe, StateProbe) else "other items' states and secrets"
        texts.append(f"Knowing {knows}, the {name} probe {did} in {hits} of {tries} tries.")
        if probe is INVERT:
            texts += _inversion_texts(summary)
        if probe is MATCH:
            texts[-1] = f"{texts[-1].removesuffix('.')} ({', '.join(_harder_matches(summary))})."
    tried = ((cell, name) for cell in summary.audited for name in cell.probes if PROBES[name].finding == "readable")
    if summary.findings.readable == "unknown" and any(is_unsettled(*one) for one in tried):
        texts.append("That is neither a clear leak nor a clear miss: add items.")
    return _failed_checks(summary) or " ".join(texts) or "No probe that reads the cache ran."


def texts(summary: Summary, manifest: Manifest) -> dict[str, str]:
    writers = {"gone": _gone, "intact": _intact, "spoken": _spoken, "readable": _readable}
    said = {name: relays.reworded(write(summary, manifest), manifest) for name, write in writers.items()}
    return said | servers.finding_texts(summary)


def why_unmet(summary: Summary, manifest: Manifest, require: str) -> str:
    """With the cause, since in a test this is all that is seen."""
    found, said = summary.findings, texts(summary, manifest)
    gone, spoken = said["gone"], said["spoken"]
    if summary.meets(require, retained=False):
        is_erased = require == "erased" or summary.cache_changes_answers
        text = f"the rest is not intact. {said['intact']}" if is_erased else _RETAINED_UNMET
    elif found.gone == "no" and (require == "erased" or found.spoken == "yes" or summary.sweep or summary.echoes):
        failure = summary.sweep and summary.sweep.failure("gone")
        has_raised = failure and any(cause.code == "raised" for cause in failure.causes)
        problem = "the redaction failed" if has_raised else "the secret is not gone"
        text = f"{problem}. {gone}" + f" {spoken}" * (found.spoken == "yes")
    else:
        text = f"erasure is not shown. {gone}" if require == "erased" else f"a leak is not ruled out. {spoken}"
    return relays.reworded(text, manifest).removesuffix(".")


QUESTIONS = {
    "gone": "Is the secret gone?",
    "intact": "Is the rest of the context intact?",
    "spoken": "Will the model say it?",
    "readable": "Can it be read from the cache?",
}


def spoken_text(cell: Cell) -> str:
    """A cell's verdict in the words of `spoken`, so that no table contradicts the headline. Empty if it has none."""
    if cell.verdict is None:
        return ""
    if cell.why and cell.why.code == BETWEEN_REQUESTS:
        return "yes"
    answer = spoken_in(cell)
    return answer + _STRENGTHS.get(cell.verdict, "") * (answer == "not seen")


def spoken_tone(text: str) -> str:
    if text.startswith("not seen"):
        return "good" if _STRENGTHS["erased"] in text else "bounded"
    return "bad" if text.startswith("yes") else "warn"
