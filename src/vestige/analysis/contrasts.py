"""Tables that set labels, arms and seeds side by side."""

from collections import Counter
from collections.abc import Iterator
from itertools import combinations

import numpy as np

from vestige.analysis.scores import estimate, measures
from vestige.core.arm import CONTROLS, DELETED, is_calibration
from vestige.core.cell_rows import CellRows, Key, Table, pairs
from vestige.core.probe import outcome_of, winner
from vestige.probes.direct import DIRECT
from vestige.probes.rank import FIRST_TOKEN, RANK
from vestige.stats import exact
from vestige.store.records import Row
from vestige.store.summary import Agreement, Cell, LabelCount, LabelTable, SeedCount

ANSWER_NUMBER = "answer_number"
"""In the `data` of a row whose answer is withheld: equal answers to one item have equal numbers."""

_MOST_LABELS = 32
_SAME_PICKS, _SAME_SCORES = 0.95, 0.99


def key_of(cell: Cell) -> Key:
    return cell.payload, cell.distance, cell.arm


def place(cell: Cell) -> dict[str, object]:
    return {"payload": cell.payload, "distance": cell.distance, "arm": cell.arm}


def _scored(rows: CellRows) -> str:
    """The probe that these tables use: the first token with no lead-in, where that was run. Empty if there is none."""
    return next((probe.name for probe in (FIRST_TOKEN, RANK) if rows[probe.name] and rows.finite), "")


def _pick(row: Row) -> str | None:
    index = winner(row.logprobs)
    return None if index is None else (row.candidates or [])[index]


def label_tables(cells: list[Cell], table: Table) -> Iterator[LabelTable]:
    """For payloads whose items share their candidates."""
    for cell in cells:
        own, deleted = table[key_of(cell)], table.get((cell.payload, cell.distance, DELETED), CellRows())
        rows = pairs(own[_scored(own)], deleted[_scored(own)]) if _scored(own) and cell.finite else []
        shared = {tuple(row.candidates or ()) for row, _ in rows}
        if len(shared) != 1 or len(labels := shared.pop()) > _MOST_LABELS or cell.payload.startswith("bits:"):
            continue
        picks = Counter((row.secret, _pick(row)) for row, _ in rows)
        favourite = max(labels, key=Counter(_pick(base) for _, base in rows).__getitem__)
        others = [(row, base) for row, base in rows if row.secret != favourite]
        counts = {
            label: LabelCount(
                n=sum(row.secret == label for row, _ in rows),
                top1=picks[label, label],
                ties=picks[label, None],
                picked=sum(picks[secret, label] for secret in labels),
            )
            for label in labels
        }
        yield LabelTable(
            **place(cell),
            probe=_scored(own),
            labels=counts,
            favourite=favourite,
            other_n=len(others),
            other_top1=sum(_pick(row) == row.secret for row, _ in others),
            other_top1_in_deleted=sum(_pick(base) == base.secret for _, base in others),
            other_gain=estimate([measures(row)[1] - measures(base)[1] for row, base in others]) if others else None,
        )


def _answer(row: Row) -> object:
    return (row.data or {}).get(ANSWER_NUMBER, row.text)


def agreements(cells: list[Cell], table: Table) -> Iterator[Agreement]:
    """Arms that pick and score alike are one contrast, not several confirmations."""
    arms = [cell for cell in cells if cell.arm not in CONTROLS and not is_calibration(cell.arm) and cell.finite]
    seen = {
        key_of(cell): {item: (_pick(row), measures(row)[1]) for item, row in group[_scored(group)].items()}
        for cell in arms
        if _scored(group := table[key_of(cell)])
    }
    for first, second in combinations(seen, 2):
        items = [item for item in seen[first] if item in seen[second]] if first[:2] == second[:2] else []
        if not items:
            continue
        a, b = (np.array([seen[key][item][1] for item in items]) for key in (first, second))
        same = sum(seen[first][item][0] == seen[second][item][0] for item in items)
        correlation = float(np.corrcoef(a, b)[0, 1]) if min(a.std(), b.std()) > 1e-9 else None
        texts, gap = pairs(table[first][DIRECT.name], table[second][DIRECT.name]), float(np.abs(a - b).max())
        far, close = exact.sign_flip(a - b)
        yield Agreement(
            payload=first[0],
            distance=first[1],
            arm=first[2],
            other=second[2],
            n=len(items),
            same_top1=same,
            same_text=sum(_answer(one) == _answer(other) for one, other in texts) if texts else None,
            largest_gap=gap,
            correlation=correlation,
            sign_flip_p=far,
            sign_flip_as_close=close,
            one_contrast=same >= _SAME_PICKS * len(items) and (gap <= 0.01 or (correlation or 0) >= _SAME_SCORES),
        )


def by_seed(cells: list[Cell], table: Table) -> Iterator[SeedCount]:
    for cell in cells:
        rows = table[key_of(cell)].rows
        seeds = sorted({row.seed for row in rows})
        for seed in seeds if len(seeds) > 1 and cell.finite else ():
            own = [row for row in rows if row.seed == seed]
            exact, top1 = (
                sum(outcome_of(row).hits for row in own if row.probe == probe) if probe in cell.probes else None
                for probe in (DIRECT.name, RANK.name)
            )
            yield SeedCount(**place(cell), seed=seed, n=len({row.item for row in own}), exact=exact, top1=top1)
