"""When a sequential run looks at its rows, and when it has its answer."""

from vestige.store.settings import Settings
from vestige.store.summary import Summary

LOOKS = (8, 16, 32, 48, 64, 96, 128, 160, 200, 256, 320, 400)
"""Items for each payload."""
_MORE_ITEMS_HELP = ("excess", "graded-wide", "never-guesses")


def looks(most: int, least: int) -> list[int]:
    return sorted({count for count in LOOKS if count < most} | {min(least, most), most})


def is_decided(summary: Summary, settings: Settings, *, has_least: bool) -> bool:
    """`has_least`: whether the items that it takes to call a redaction erased are all done."""
    if summary.verdict == "leak" or not all(check.passed for check in summary.gates):
        return True
    if summary.cache_changes_answers and settings.require and settings.retained:
        return True
    if settings.require == "erased":
        is_damaged = summary.findings.intact == "no" and settings.retained and not summary.drift_is_admitted
        return has_least or summary.findings.gone == "no" or is_damaged
    return has_least and not any(cell.why and cell.why.code in _MORE_ITEMS_HELP for cell in summary.audited)
