"""Kinds of value that scrubbers check for more than their layout. A valid one needs a valid stand-in."""

import re
from collections.abc import Callable
from datetime import date
from functools import partial

_OCTET = r"(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = re.compile(rf"{_OCTET}(?:\.{_OCTET}){{3}}")
_SOCIAL_SECURITY_NUMBER = re.compile(r"(?!000|666|9)\d{3}([ .-])(?!00)\d\d\1(?!0000)\d{4}")
_THREE_NUMBERS = re.compile(r"(\d{1,4})([./-])(\d\d?)\2(\d{1,4})")
_ORDERS = ((0, 1, 2), (2, 0, 1), (2, 1, 0))
"""The places of the year, the month and the day."""


def _is_date(order: tuple[int, ...], text: str) -> bool:
    if not (match := _THREE_NUMBERS.fullmatch(text)):
        return False
    year, month, day = (match.group(1, 3, 4)[at] for at in order)
    try:
        return len(day) <= 2 and 1900 <= date(int(year) + 2000 * (len(year) == 2), int(month), int(day)).year < 2100
    except ValueError:
        return False


_TESTS: list[Callable[[str], bool]] = [
    lambda text: bool(_IPV4.fullmatch(text)),
    lambda text: bool(_SOCIAL_SECURITY_NUMBER.fullmatch(text)),
    *(partial(_is_date, order) for order in _ORDERS),
]


def validities_of(text: str) -> list[Callable[[str], bool]]:
    """The tests that this value passes."""
    return [test for test in _TESTS if test(text)]
