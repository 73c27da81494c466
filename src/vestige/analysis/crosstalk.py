"""A server's negative control never sends the secret. If a secret comes back there, it came from another request."""

from vestige.analysis.cells import leak_test
from vestige.core.arm import DELETED
from vestige.core.cell_rows import Table
from vestige.core.payload import matcher
from vestige.core.probe import Outcome
from vestige.store.summary import Reason

BETWEEN_REQUESTS = "between-requests"
_ALPHA = 1e-4
"""Low enough for every look of a sequential run."""


def secrets_of_others(table: Table) -> Reason | None:
    """The leak test of each item's secret against the control's answers for all items."""
    rows = [row for key, cell in table.items() if key[2] == DELETED for row in cell.rows]
    written = "\n".join(dict.fromkeys(text for row in rows for text in (row.text or "", *(row.texts or ()))))
    outcomes = {}
    for row in {row.item: row for row in rows if row.drawn and row.candidates}.values():
        found, possible = matcher(row.kind).find(written, row.candidates or [])
        # Items that share a secret are one trial.
        outcomes[row.secret] = Outcome(row.secret in found, (len(found) / possible,), drawn=True)
    if outcomes and leak_test(list(outcomes.values())) <= _ALPHA:
        return Reason(code=BETWEEN_REQUESTS)
    return None
