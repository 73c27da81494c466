"""Small tools for text in any script, and for spans of it."""

import re
from collections.abc import Iterable
from os.path import commonprefix
from typing import Any

Span = tuple[int, int]

ALPHANUMERIC = re.compile(r"[^\W_]")
_SEPARATORS = re.compile(r"[\W_]+")
# A letter of a script that puts spaces between words: not Thai and its neighbours, nor those of East Asia.
_SPACED_LETTER = re.compile(r"[^\W\d_\u0e00-\u109f\u1780-\u17ff\u2e80-\U0010ffff]")


def _continues(edge: str, neighbour: str) -> bool:
    """Whether `neighbour` makes a longer word or number of one that ends in `edge`."""
    if edge.isdigit():
        return neighbour.isdecimal()
    return bool(_SPACED_LETTER.match(edge) and _SPACED_LETTER.match(neighbour))


def mentions(text: str, word: str, *, ignore_case: bool = False) -> bool:
    """Whether `word` stands in `text` other than as part of a longer word or number."""
    if ignore_case:
        text, word = text.lower(), word.lower()
    start = text.find(word)
    while start >= 0:
        stop = start + len(word)
        if not _continues(word[:1], text[max(0, start - 1) : start]) and not _continues(
            word[-1:], text[stop : stop + 1]
        ):
            return True
        start = text.find(word, start + 1)
    return False


def bare(text: str) -> str:
    """Without separators and letter case. Copies of one value are equal in this form."""
    return _SEPARATORS.sub("", text.casefold())


def shared_ends(first: list[Any], second: list[Any]) -> tuple[int, int]:
    """How many elements the two share at their start, and how many of the rest at their end."""
    head = len(commonprefix([first, second]))
    return head, len(commonprefix([first[head:][::-1], second[head:][::-1]]))


def merged(spans: Iterable[Span], *, touching: bool = False) -> list[Span]:
    """In order. Those that overlap become one, and with `touching` those that meet do too."""
    found: list[Span] = []
    for start, stop in sorted(spans):
        if found and start < found[-1][1] + touching:
            found[-1] = found[-1][0], max(stop, found[-1][1])
        else:
            found.append((start, stop))
    return found
