"""Finding words in text, in any script."""

import re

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
