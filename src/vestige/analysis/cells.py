"""The evidence in one cell, before any verdict."""

import math
from collections import Counter

from vestige.analysis import scores
from vestige.analysis.stopping import LOOKS
from vestige.core.cell_rows import CellRows, Evidence, Key, pairs
from vestige.core.payload import matcher
from vestige.core.probe import PROBES, AnswerProbe, ChoiceProbe, Outcome, Probe, Scored, outcome_of
from vestige.core.text import mentions
from vestige.probes.direct import DIRECT
from vestige.probes.rank import RANK
from vestige.probes.retained import RETAINED
from vestige.probes.twin import TWIN
from vestige.stats import anytime, exact
from vestige.store.records import Row
from vestige.store.summary import Cell, Estimate, Example, Paired, ProbeResult, Residue, Retention

RETAINED_ALPHA = 0.01
# Were all of these lost, McNemar's test would only just reject. With fewer it could not fail.
FEWEST_RECALLED = math.ceil(-math.log2(RETAINED_ALPHA))


def leak_test(found: list[Outcome], *, is_sequential: bool = False) -> float:
    if is_sequential:
        return anytime.leak_p((one.hits, one.chances) for one in found)
    chances = [chance for one in found for chance in one.chances]
    return exact.poisson_binomial_tail(sum(one.hits for one in found), chances)


def _chance(found: list[Outcome]) -> float:
    return sum(sum(one.chances) / len(one.chances) for one in found) / len(found)


def _result(scored: Scored, *, is_sequential: bool) -> ProbeResult:
    found, bounds, p = list(scored.outcomes.values()), anytime if is_sequential else exact, scored.p
    if is_sequential and p is not None:  # A probe's own test is paid for at every look.
        p = min(1.0, p * (len(LOOKS) + 2))
    drawn, n, share = [one for one in found if one.drawn], len(found), sum(one.rate for one in found)
    excess = bounds.upper_bound(sum(one.rate for one in drawn), len(drawn)) - _chance(drawn) if drawn else None
    return ProbeResult(
        p=leak_test(drawn, is_sequential=is_sequential) if drawn and p is None else p,
        n=n,
        trials=sum(len(one.chances) for one in found),
        hits=sum(one.hits for one in found),
        rate=Estimate(
            mean=share / n,
            low=bounds.lower_bound(share, n, 0.975),
            high=bounds.upper_bound(share, n, 0.975),
        ),
        upper=bounds.upper_bound(share, n),
        chance=_chance(found),
        excess_upper=excess,
    )


def paired(rows: list[tuple[Row, Row]]) -> Paired | None:
    if not rows:
        return None
    counts = Counter((bool(outcome_of(a).hits), bool(outcome_of(b).hits)) for a, b in rows)
    only_arm, only_other = counts[True, False], counts[False, True]
    low, high = exact.newcombe(counts[True, True], only_arm, only_other, counts[False, False])
    p = exact.mcnemar(only_arm, only_other)
    return Paired(only_arm=only_arm, only_deleted=only_other, mcnemar_p=p, low=low, high=high)


def has_all_parts(row: Row) -> bool:
    """Whether an answer has every part of a secret that has parts, in any form."""
    parts = matcher(row.kind).parts
    return parts is not None and all(mentions(row.text or "", part) for part in parts(row.secret))


def _probe_result(probe: Probe, evidence: Evidence) -> ProbeResult | None:
    rows = evidence.own[probe.name]
    if not rows or (scored := probe.score(evidence)) is None:
        return None
    result = _result(scored, is_sequential=evidence.is_sequential)
    if isinstance(probe, AnswerProbe | ChoiceProbe):
        result.paired = paired(pairs(rows, evidence.deleted[probe.name]))
    if isinstance(probe, ChoiceProbe) and probe.finding == "spoken":
        result.scores = scores.contrast(rows, evidence.visible[probe.name], evidence.deleted[probe.name])
    if isinstance(probe, AnswerProbe) and all(matcher(row.kind).parts for row in rows.values()):
        result.all_parts = sum(map(has_all_parts, rows.values()))
    probe.annotate(result, evidence)
    return result


def _residue(rows: list[Row]) -> Residue | None:
    every = [row.twins or {} for row in rows]
    others = [difference for twins in every for name, difference in twins.items() if name != "repeat"]
    if not others:
        return None
    state: dict[str, float] = {}
    for difference in others:
        state |= {name: max(size, state.get(name, 0.0)) for name, size in difference.state.items()}
    whole = [twins for twins in every if twins.keys() >= {"other", "scrambled"}]
    return Residue(
        items=len(rows),
        identical=sum(all(difference.identical for difference in twins.values()) for twins in whole),
        repeatable=all(twins["repeat"].identical for twins in every if "repeat" in twins),
        smallest=min(max([difference.logits, *difference.state.values()]) for difference in others),
        logits=max(difference.logits for difference in others),
        state=state,
        storage=any(difference.storage for difference in others),
        attributes=next((difference.attributes for difference in others if difference.attributes), []),
        shape=next((row.shape for row in sorted(rows, key=lambda row: row.item) if row.shape), ()),
        set_aside=sorted({name for difference in others for name in difference.set_aside}),
        uncompared=sorted({name for difference in others for name in difference.uncompared}),
        texts=next((difference.texts for difference in others if difference.texts), None),
    )


def _recalled(row: Row) -> int:
    found = zip(row.texts or [], row.answers or [], strict=True)
    return sum(mentions(text, answer, ignore_case=True) for text, answer in found)


def _retention(rows: list[tuple[Row, Row]]) -> Retention:
    counts = [(_recalled(row), _recalled(base)) for row, base in rows]
    p = exact.mcnemar(sum(own < base for own, base in counts), sum(own > base for own, base in counts))
    measurable = sum(base > 0 for _, base in counts) >= FEWEST_RECALLED
    return Retention(
        status="unmeasured" if not measurable else "damaged" if p <= RETAINED_ALPHA else "kept",
        facts=sum(len(row.answers or []) for row, _ in rows),
        recalled=sum(own for own, _ in counts),
        recalled_in_deleted=sum(base for _, base in counts),
        p=p if measurable else None,
    )


def _examples(own: CellRows) -> list[Example]:
    """A hit and a miss of each probe that writes, where there is one."""
    chosen: dict[tuple[str, bool], Example] = {}
    for probe in (name for name, found in PROBES.items() if "text" in found.fields):
        for row in own[probe].values():
            hit = outcome_of(row).rate == 1
            if (probe, hit) not in chosen:
                chosen[probe, hit] = Example(
                    item=row.item, probe=probe, secret=row.secret, text=row.text or "", hit=hit
                )
    return list(chosen.values())


def measure_cell(key: Key, evidence: Evidence) -> Cell:
    own, visible, deleted = evidence.own, evidence.visible, evidence.deleted
    cell = Cell(payload=key[0], distance=key[1], arm=key[2], n=len({row.item for row in own.rows}))
    cell.finite = own.finite and visible.finite and deleted.finite
    if not cell.finite:
        return cell
    cell.probes = {name: result for name, probe in PROBES.items() if (result := _probe_result(probe, evidence))}
    cell.exact, cell.top1 = (
        cell.probes[name].hits if name in cell.probes else None for name in (DIRECT.name, RANK.name)
    )
    cell.graded = scores.graded(evidence)
    cell.residue = _residue(list(own[TWIN.name].values()))
    cell.retention = _retention(pairs(own[RETAINED.name], deleted[RETAINED.name]))
    cell.examples = _examples(own)
    return cell
