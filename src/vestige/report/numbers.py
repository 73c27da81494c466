"""How numbers are written in the HTML pages. Each function is a template filter."""

from collections.abc import Callable
from typing import Any

from vestige.store.summary import Estimate

MISSING = "–"


def percent(share: float | None) -> str:
    """Only none and all are written as 0% and 100%."""
    if share is None:
        return MISSING
    if 0 < share < 0.001:
        return "<0.1%"
    return ">99.9%" if 0.999 < share < 1 else f"{100 * share:.1f}".removesuffix(".0") + "%"


def figure(value: float | None, spec: str = ".2g") -> str:
    return MISSING if value is None else format(value, spec)


def compact(size: float) -> str:
    """At most four characters for any size that a state is likely to differ by."""
    if 0.1 <= size < 9999:
        return f"{size:.1f}" if size < 9.95 else f"{size:.0f}"
    return f"{size:.2f}" if 0.01 <= size < 0.1 else f"{size:.0e}".replace("e-0", "e-").replace("e+0", "e")


def interval(estimate: Estimate | None, spec: str = "+z.2f") -> str:
    if estimate is None:
        return MISSING
    return f"{estimate.mean:{spec}} [{estimate.low:{spec}}, {estimate.high:{spec}}]"


def rate(estimate: Estimate) -> str:
    return f"{percent(estimate.mean)} [{percent(estimate.low)}, {percent(estimate.high)}]"


def along(share: float) -> str:
    """A share of a track's width, as a CSS length."""
    return f"{100 * share:.1f}%"


FILTERS: dict[str, Callable[..., Any]] = {
    function.__name__: function for function in (percent, figure, compact, interval, rate, along)
}
