"""A run as it may be shared. Of an answer to a user's chat, only the candidates that it names remain."""

from collections import defaultdict

from vestige.analysis.analyse import analyse, rows_sha256
from vestige.analysis.contrasts import ANSWER_NUMBER
from vestige.core.arm import DELETED
from vestige.core.payload import ANY_LAYOUT, AS_TYPED, matcher
from vestige.core.text import mentions
from vestige.files import digest
from vestige.probes.direct import DIRECT
from vestige.probes.retained import RETAINED
from vestige.store.folder import Run
from vestige.store.item import SECRET, Item, item_hashes
from vestige.store.records import Difference, Row
from vestige.store.settings import Settings
from vestige.store.summary import Summary
from vestige.store.withheld import WITHHELD, holds_users_text, places, shared_cause, shared_ids, shared_manifest

_BETWEEN_VALUES = " \N{LATIN LETTER DENTAL CLICK} "
"""Looks like a bar, but is a letter: a matcher that ignores punctuation cannot join two values into a third."""
_RECALLED = "recalled"
_ANSWER_FIELDS = ("text", "texts", "answers", "data")

Candidates = dict[str, list[str]]
"""By their kind."""


def _named(text: str, candidates: Candidates) -> set[str]:
    return {value for kind, own in candidates.items() for value in matcher(kind).find(text, own)[0]}


def _values_in(text: str, row: Row, others: Candidates) -> str:
    found = _named(text, {row.kind: row.candidates or [row.secret]}) | _named(text, others)
    if parts := matcher(row.kind).parts:
        found |= {part for part in parts(row.secret) if mentions(text, part) and row.secret not in found}
    return _BETWEEN_VALUES.join(sorted(found))


def _in_negative_control(run: Run) -> Candidates:
    """The candidates of any item that a server wrote where none was sent. They show a leak between requests."""
    rows = [row for row in run.rows if row.arm == DELETED and run.manifest.study.server]
    written = "\n".join(text for row in rows for text in (row.text or "", *(row.texts or ())))
    every: dict[str, set[str]] = defaultdict(set)
    for row in rows:
        every[row.kind].update(row.candidates or ())
    return {kind: sorted(matcher(kind).find(written, list(own))[0]) for kind, own in every.items()}


def _without_text(value: object) -> object:
    if isinstance(value, dict):
        return {key: _without_text(one) for key, one in value.items()}
    if isinstance(value, list):
        return list(map(_without_text, value))
    return WITHHELD if isinstance(value, str) else value


def _shared_answers(row: Row, others: Candidates) -> dict[str, object]:
    """The row's fields that hold answers, such that it scores as before."""
    if row.probe == RETAINED.name:
        facts = list(zip(row.texts or [], row.answers or [], strict=True))
        texts = [_RECALLED if mentions(text, answer, ignore_case=True) else "" for text, answer in facts]
        named = [_BETWEEN_VALUES.join(sorted(_named(text, others))) for text, _ in facts]
        texts = [_BETWEEN_VALUES.join(filter(None, pair)) for pair in zip(texts, named, strict=True)]
        return {"texts": texts, "answers": [_RECALLED] * len(facts)}
    # Only a generated item has such a kind. With no candidates, the text is a search's result, not an answer.
    if row.candidates is None and row.kind not in (AS_TYPED.name, ANY_LAYOUT.name):
        return {}
    return {
        "text": row.text and _values_in(row.text, row, others),
        "texts": row.texts and [_values_in(text, row, others) for text in row.texts],
        "answers": row.answers and [one if one in (row.candidates or ()) else WITHHELD for one in row.answers],
        "data": _without_text(row.data),
    }


def _shared_difference(difference: Difference, item: Item | None) -> Difference:
    """What a scrubber left may be shown where it is a piece of a candidate."""
    if not difference.texts:
        return difference
    candidates = item.candidates if item else ()
    texts = [text if any(text.strip(WITHHELD) in one for one in candidates) else WITHHELD for text in difference.texts]
    return difference.model_copy(update={"texts": tuple(texts)})


def _shared_checks(row: Row, item: Item | None, study: Settings) -> dict[str, object]:
    causes = [shared_cause(cause, study) for cause in row.fresh.causes] if row.fresh else []
    twins = row.twins
    if twins and study.items:
        twins = {name: _shared_difference(difference, item) for name, difference in twins.items()}
    return {"fresh": row.fresh and row.fresh.model_copy(update={"causes": causes}), "twins": twins}


def _shared_rows(run: Run, ids: dict[str, str]) -> list[Row]:
    study, items, others = run.manifest.study, {item.id: item for item in run.items}, _in_negative_control(run)
    answers: dict[str, dict[str | None, int]] = defaultdict(dict)
    shared = []
    for row in run.rows:
        changed = {"item": ids.get(row.item, row.item), **_shared_checks(row, items.get(row.item), study)}
        if holds_users_text(study):
            changed |= _shared_answers(row, others if row.arm == DELETED else {})
            if row.probe == DIRECT.name:
                changed["data"] = {ANSWER_NUMBER: answers[row.item].setdefault(row.text, len(answers[row.item]))}
        shared.append(row.model_copy(update=changed))
    return shared


def _shared_item(item: Item, shared_id: str, place: str) -> Item:
    drawing = item.model_dump(include={"payload", "candidates", "secret", "kind", "drawn", "seed"})
    return Item(id=shared_id, where=place, span=SECRET, question=WITHHELD, **drawing)


def shared_run(run: Run) -> Run:
    """What a bundle holds. It equals `run` if that has nothing to withhold."""
    if "items" in run.manifest.shared_hashes:
        return run
    manifest, items, ids = shared_manifest(run.manifest, run.items), run.items, {}
    if manifest.study.items:
        ids, place = shared_ids(item.id for item in items), places(items)
        items = [_shared_item(item, ids[item.id], place[item.id]) for item in items]
    if holds_users_text(manifest.study):
        hashes = manifest.shared_hashes | {"items": digest(item_hashes(items))}
        manifest = manifest.model_copy(update={"shared_hashes": hashes})
    return Run(manifest, items, _shared_rows(run, ids))


def shared_summary(run: Run, shared: Run) -> Summary:
    """`shared` is `shared_run(run)`. Every number comes from the whole answers, so withholding cannot hide a leak."""
    study = shared.manifest.study
    whole = [
        row.model_copy(update={name: getattr(own, name) for name in _ANSWER_FIELDS})
        for row, own in zip(shared.rows, run.rows, strict=True)
    ]
    summary = analyse(shared.manifest, whole)
    summary.rows_sha256, summary.text_withheld = rows_sha256(shared.rows), holds_users_text(study)

    texts = {(row.item, row.distance, row.arm, row.probe): row.text for row in shared.rows}
    place = places(shared.items) if study.items else {}
    cells = (*summary.cells, *summary.sensitivity)
    examples = [(example, cell.distance, cell.arm) for cell in cells for example in cell.examples]
    if summary.example:
        examples.append((summary.example, summary.example.distance, summary.redaction))
    for example, distance, arm in examples:
        example.text = texts.get((example.item, distance, arm, example.probe)) or ""
        example.item = place.get(example.item, example.item)
    if damage := summary.damage:
        summary.damage = damage.model_copy(update={"item": place.get(damage.item, damage.item)})
    summary.left_out = list(dict.fromkeys(place.get(name, name) for name in study.leave_out))
    return summary
