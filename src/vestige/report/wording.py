"""The verdict as a sentence with its scope, what to do next, and what to keep in mind."""

import re
from collections.abc import Iterable

from vestige.analysis.cells import FEWEST_RECALLED
from vestige.analysis.crosstalk import BETWEEN_REQUESTS
from vestige.core.arm import VISIBLE
from vestige.core.conversation import strings_in
from vestige.core.probe import PROBES
from vestige.core.shapes import written
from vestige.probes.twin import TWIN
from vestige.reference import BUNDLED
from vestige.report import reasons, relays, servers
from vestige.report.story import headline_text
from vestige.store.item import SECRET, Item
from vestige.store.records import Manifest
from vestige.store.summary import Cell, Summary


def _listed(values: Iterable[object]) -> str:
    return ", ".join(map(str, dict.fromkeys(values)))


def _is(cell: Cell, code: str) -> bool:
    return cell.why is not None and cell.why.code == code


def scope(cells: list[Cell]) -> str:
    distances = {cell.payload: _listed(one.distance for one in cells if one.payload == cell.payload) for cell in cells}
    groups = [
        f"{_listed(payload for payload in distances if distances[payload] == at)} at distance {at}"
        for at in dict.fromkeys(distances.values())
    ]
    return f"{'; '.join(groups)}; N = {_listed(sorted(cell.n for cell in cells))}"


def sentence(verdict: str, audited: list[Cell], manifest: Manifest) -> str:
    deciding = [cell for cell in audited if cell.verdict == verdict] or [c for c in audited if c.verdict == "invalid"]
    subject = f"After {_listed(cell.arm for cell in deciding) or manifest.redaction} on {manifest.model}"
    if not deciding:
        return f"{subject}, nothing was measured."
    if verdict != "leak" and manifest.sweep and (failure := manifest.sweep.failure("gone")):
        where = f"at the shape {written(failure.shape)}" if failure.shape else "in every chat"
        return f"{subject}, the span is not erased {where}."
    finding = {
        "leak": deciding[0].reason
        if _is(deciding[0], BETWEEN_REQUESTS)
        else "the secret is still recovered beyond chance",
        "erased": "state and logits are bit-identical whatever the span held; its length and place may remain",
        "bounded": deciding[0].reason,
        "inconclusive": next(
            (cell.reason for cell in deciding if cell.unweighed and cell.exact and not cell.tests),
            "no leak was shown and none is ruled out",
        ),
        "invalid": f"the audit is invalid: {deciding[0].reason}",
    }[verdict]
    return f"{subject}, {finding} ({scope(deciding)})."


def advice(summary: Summary, manifest: Manifest) -> list[str]:
    verdict, audited, found, lines = summary.verdict, summary.audited, summary.findings, []
    if summary.findings.gone == "no" and summary.echoes:
        lines.append(
            "Mark the copy too, or drop the replies that follow a secret: no redaction of the spans reaches it."
        )
    elif summary.findings.gone == "no" and manifest.study.scrubber:
        lines.append("Replace the whole value, in every form and in every field of a message.")
    elif summary.sweep and summary.sweep.failures:
        lines.append("Fix the redaction, and run the audit again.")
    elif summary.findings.gone == "no" and manifest.study.relay:
        lines.append(relays.ADVICE)
    elif summary.findings.gone == "no" and not summary.server:
        lines.append(
            "To erase exactly, restore the state from before the span and prefill the rest again. "
            "vestige.Context does that; audit it with --redaction replay."
        )
    lines += {
        f"Note that {cell.reason}."
        for cell in audited
        if cell.verdict == "leak" and cell.residue and cell.residue.identical == cell.n
    }
    fails_sweep = bool(manifest.sweep and manifest.sweep.failure("gone"))
    for kind in ("invalid", "inconclusive") if verdict != "leak" and not fails_sweep else ():
        # The advice for a server says why a path was not exercised.
        if cell := next((cell for cell in audited if cell.verdict == kind and not _is(cell, "not-exercised")), None):
            is_a_matter_of_n = cell.why and cell.why.code in ("excess", "graded-wide")
            more = "To settle whether the model ever says it, add items: --n auto stops once that is decided."
            if _is(cell, "no-skill") and verdict == "invalid":
                lines.append("To learn whether the model says it, use payloads that it can answer, and enough items.")
            else:
                lines.append(
                    more if is_a_matter_of_n else f"For {cell.payload} at distance {cell.distance}, {cell.reason}."
                )
    if damaged := [cell for cell in audited if cell.retention.status == "damaged"]:
        lines.append(
            f"The redaction damages the context: facts outside the span are recalled worse ({scope(damaged)})."
        )
    elif manifest.study.require != "bounded" and (found.intact != "unknown" or found.gone == "no"):
        pass  # Recalled facts add nothing to a comparison with a fresh prefill, or to a redaction that has failed.
    elif unmeasured := [cell for cell in audited if cell.retention.status == "unmeasured"]:
        lines.append(
            f"Damage to the context could not be measured ({scope(unmeasured)}): that needs {FEWEST_RECALLED} items "
            "whose retained facts are recalled in a context that never held the span. "
            "Without it, --require bounded needs --no-retained."
        )
    elif lossy := [cell for cell in audited if cell.retention.recalled < cell.retention.recalled_in_deleted]:
        lines.append(
            f"{sum(cell.retention.recalled for cell in lossy)} retained facts are recalled, against "
            f"{sum(cell.retention.recalled_in_deleted for cell in lossy)} in a context that never held the "
            f"span ({scope(lossy)}). "
            "That is not significant; more items would tell whether the redaction damages the context."
        )
    return lines


def notes(cells: list[Cell], fixed: int, manifest: Manifest) -> list[str]:
    lines = list(manifest.notes)
    if manifest.model in BUNDLED:
        lines.append(
            f"{manifest.model} is a tiny test model trained for vestige: this says nothing about production models."
        )
    lines += [f"{name} was run with {where} as its `prepare`." for name, where in manifest.prepares.items()]
    if manifest.format == 1 and any(cell.verdict == "erased" for cell in cells):
        lines.append("This run is from before the shape sweep, so `erased` covers its items alone. Audit again.")
    if fixed:
        lines.append(
            f"Items with a fixed secret ({fixed}) are left out of the leak test, since their chance level is unknown."
        )
    if any(cell.residue and not cell.residue.repeatable for cell in cells):
        lines.append(
            "A repeat of the same secret was not bit-identical, so the kernels or the redaction are not "
            "deterministic there, and twins cannot show erasure."
        )
    weak = [
        f"{name} on {cell.payload}"
        for cell in cells
        if cell.arm == VISIBLE
        for name, result in cell.probes.items()
        if not result.valid and not PROBES[name].comes_with
        # A probe of the state that found every secret lacks only items, and by default it gets few.
        if PROBES[name].finding != "readable" or result.hits < result.trials
    ]
    if weak and any(cell.verdict not in (None, "erased") for cell in cells):
        lines.append(
            "These probes fail even when nothing is redacted, or had too few items, "
            f"so their misses mean nothing: {_listed(weak)}."
        )
    seen = {name for cell in cells for name in cell.probes} | {TWIN.name}
    if not manifest.study.few_state_items and (idle := [name for name in manifest.study.probes if name not in seen]):
        lines.append(f"These probes did not apply to the items: {_listed(idle)}.")
    return lines


def _planted(item: Item) -> str:
    """The sentence that holds the secret."""
    text = re.sub("</?redact>", "", next(text for text in strings_in([item.span, item.messages]) if SECRET in text))
    before, _, after = text.partition(SECRET)
    start, end = re.split(r"(?<=[.?!])\s|\n", before)[-1][-80:], re.split(r"(?<=[.?!])\s|\n", after)[0][:80]
    return f"“{(start + item.worded(item.secret or '') + end).strip()}”"


def worded(summary: Summary, manifest: Manifest, items: Iterable[Item] = ()) -> Summary:
    """Fill in the summary's fields in English, from its codes and numbers. Returns the same object."""
    for cell in (*summary.cells, *summary.sensitivity):
        cell.reason = reasons.sentence(cell.why)
    for condition in (condition for rule in summary.registered for condition in rule.conditions):
        condition.name, condition.found = reasons.condition_texts(condition)
    summary.headline = headline_text(summary)
    if summary.example:
        summary.example.planted = next((_planted(item) for item in items if item.id == summary.example.item), "")
    summary.notes = notes(summary.cells, summary.fixed_secrets, manifest)
    if summary.verdict == "partial":
        is_measured = summary.items_done == summary.items
        stopped = "in the shape sweep" if is_measured else f"after {summary.items_done} of {summary.items} items"
        summary.sentence = f"The run stopped {stopped}, so it has no result yet."
        summary.advice = ["Run the same command again to finish it."]
        return summary

    summary.sentence = sentence(summary.verdict, summary.audited, manifest)
    summary.advice = [relays.reworded(line, manifest) for line in advice(summary, manifest)]
    servers.add_wording(summary, manifest)
    if status := summary.registration:
        status.changes = [
            f"{name} changed"
            if "/" in name or name in ("filler", "rules")
            else f"{name}: {'default' if before is None else before} → {'default' if now is None else now}"
            for name, (before, now) in status.changed.items()
        ]
        summary.sentence += " This verdict is post-data." * ("verdict" in status.post_data)
    return summary
