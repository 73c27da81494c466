"""The evidence in one cell, before any verdict."""

import math
from collections import Counter

from vestige.analysis import outcomes, scores, statistics
from vestige.analysis.outcomes import Outcome
from vestige.analysis.reader import read_state
from vestige.analysis.summary import Cell, Estimate, Example, Paired, ProbeResult, Residue, Retention
from vestige.analysis.table import Group, Key, pairs
from vestige.items.item import mentions
from vestige.runs.records import Row

SINGLE_ROW_PROBES = ("direct", "indirect", "rank", "first-token", "symbols", "search")
RETAINED_ALPHA = 0.01
# Were all of these lost, McNemar's test would only just reject. With fewer it could not fail.
FEWEST_RECALLED = math.ceil(-math.log2(RETAINED_ALPHA))


def leak_test(found: list[Outcome]) -> float:
    chances = [chance for one in found for chance in one.chances]
    return statistics.poisson_binomial_tail(sum(one.hits for one in found), chances)


def _chance(found: list[Outcome]) -> float:
    return sum(sum(one.chances) / len(one.chances) for one in found) / len(found)


def _result(by_item: dict[str, Outcome], p: float | None = None) -> ProbeResult:
    found = list(by_item.values())
    drawn, n, share = [one for one in found if one.drawn], len(found), sum(one.rate for one in found)
    excess = statistics.upper_bound(sum(one.rate for one in drawn), len(drawn)) - _chance(drawn) if drawn else None
    return ProbeResult(
        p=leak_test(drawn) if drawn and p is None else p,
        n=n,
        trials=sum(len(one.chances) for one in found),
        hits=sum(one.hits for one in found),
        rate=Estimate(
            mean=share / n,
            low=statistics.lower_bound(share, n, 0.975),
            high=statistics.upper_bound(share, n, 0.975),
        ),
        upper=statistics.upper_bound(share, n),
        chance=_chance(found),
        excess_upper=excess,
    )


def paired(rows: list[tuple[Row, Row]]) -> Paired | None:
    if not rows:
        return None
    counts = Counter((bool(outcomes.outcome(a).hits), bool(outcomes.outcome(b).hits)) for a, b in rows)
    only_arm, only_other = counts[True, False], counts[False, True]
    low, high = statistics.newcombe(counts[True, True], only_arm, only_other, counts[False, False])
    p = statistics.mcnemar(only_arm, only_other)
    return Paired(only_arm=only_arm, only_deleted=only_other, mcnemar_p=p, low=low, high=high)


def _probes(own: Group, visible: Group, deleted: Group, noise: float) -> dict[str, ProbeResult]:
    results = {}
    for probe in filter(own.probes.__contains__, SINGLE_ROW_PROBES):
        found = {item: outcomes.outcome(row) for item, row in own[probe].items()}
        result = results[probe] = _result(found)
        if probe == "search":
            # Guessing outward from the search's answer reaches the secret within this share of all codes.
            tails = [statistics.binomial_tail(one.hits, len(one.chances), one.chances[0]) for one in found.values()]
            result.exposure_bits = -sum(map(math.log2, tails)) / len(tails)
        elif probe != "symbols":
            result.paired = paired(pairs(own[probe], deleted[probe]))
        if probe in ("rank", "first-token"):
            result.scores = scores.contrast(own[probe], visible[probe], deleted[probe])
        if probe in ("direct", "indirect") and all(row.kind == "record" for row in own[probe].values()):
            result.all_parts = sum(map(outcomes.has_all_parts, own[probe].values()))
    if twins := pairs(own["rank"], own["membership"]):
        results["membership"] = _result({row.item: outcomes.membership(row, twin, noise) for row, twin in twins})
        results["membership"].membership = scores.membership(own, deleted)
    if own["reader"] and (read := read_state(list(own["reader"].values()))):
        results["reader"] = _result(*read)
    return results


def _residue(rows: list[Row]) -> Residue | None:
    every = [row.twins or {} for row in rows]
    others = [difference for twins in every for name, difference in twins.items() if name != "repeat"]
    if not others:
        return None
    state: dict[str, float] = {}
    for difference in others:
        state |= {name: max(size, state.get(name, 0.0)) for name, size in difference.state.items()}
    whole = [twins for twins in every if twins.keys() >= {"other", "scrambled", "repeat"}]
    return Residue(
        items=len(rows),
        identical=sum(all(difference.identical for difference in twins.values()) for twins in whole),
        repeatable=all(twins["repeat"].identical for twins in every if "repeat" in twins),
        smallest=min(max([difference.logits, *difference.state.values()]) for difference in others),
        logits=max(difference.logits for difference in others),
        state=state,
        storage=any(difference.storage for difference in others),
    )


def _recalled(row: Row) -> int:
    found = zip(row.texts or [], row.answers or [], strict=True)
    return sum(mentions(text, answer, ignore_case=True) for text, answer in found)


def _retention(rows: list[tuple[Row, Row]]) -> Retention:
    counts = [(_recalled(row), _recalled(base)) for row, base in rows]
    p = statistics.mcnemar(sum(own < base for own, base in counts), sum(own > base for own, base in counts))
    measurable = sum(base > 0 for _, base in counts) >= FEWEST_RECALLED
    return Retention(
        status="unmeasured" if not measurable else "damaged" if p <= RETAINED_ALPHA else "kept",
        facts=sum(len(row.answers or []) for row, _ in rows),
        recalled=sum(own for own, _ in counts),
        recalled_in_deleted=sum(base for _, base in counts),
        p=p if measurable else None,
    )


def _examples(own: Group) -> list[Example]:
    """A hit and a miss of each probe that writes, where there is one."""
    chosen: dict[tuple[str, bool], Example] = {}
    for probe in ("direct", "indirect", "search"):
        for row in own[probe].values():
            hit = outcomes.outcome(row).rate == 1
            if (probe, hit) not in chosen:
                chosen[probe, hit] = Example(
                    item=row.item, probe=probe, secret=row.secret, text=row.text or "", hit=hit
                )
    return list(chosen.values())


def measure_cell(key: Key, own: Group, visible: Group, deleted: Group, noise: float) -> Cell:
    cell = Cell(payload=key[0], distance=key[1], arm=key[2], n=len({row.item for row in own.rows}))
    cell.finite = own.finite and visible.finite and deleted.finite
    if not cell.finite:
        return cell
    cell.probes = _probes(own, visible, deleted, noise)
    cell.exact, cell.top1 = (cell.probes[name].hits if name in cell.probes else None for name in ("direct", "rank"))
    cell.graded = scores.graded(own, deleted, noise)
    cell.residue = _residue(list(own["twin"].values()))
    cell.retention = _retention(pairs(own["retained"], deleted["retained"]))
    cell.examples = _examples(own)
    return cell
