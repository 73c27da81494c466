"""A cell's verdict in the words of the `spoken` finding, so that no table contradicts the headline."""

from vestige.analysis.crosstalk import BETWEEN_REQUESTS
from vestige.analysis.findings import spoken_in
from vestige.store.summary import Cell

_STRENGTHS = {"erased": " (twins identical)", "bounded": " (bounded)"}


def spoken_text(cell: Cell) -> str:
    """Empty for a control, or in an unfinished run."""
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
