"""The tokens of one text under many guesses at the secret, without tokenising all of it each time."""

from os.path import commonprefix
from typing import Any

_MARGIN = 24
"""Characters on each side of the secret that are tokenised with it."""


def common_ends(rows: list[list[int]]) -> tuple[list[int], list[int]]:
    """The tokens that all rows begin with, and those that they all end with."""
    start = list(commonprefix(rows))
    return start, list(commonprefix([row[len(start) :][::-1] for row in rows]))[::-1]


class GuessTokens:
    """`text` has `example` where a guess goes. The shortcut is tried on the first guesses, which must be random."""

    def __init__(self, tokenizer: Any, text: str, example: str) -> None:
        self.tokenizer, self.text, self.example = tokenizer, text, example
        self.window = text[max(0, text.find(example) - _MARGIN) : text.rfind(example) + len(example) + _MARGIN]
        self.is_first_call = True
        self.ends: tuple[list[int], ...] | None = None
        """The tokens before and after those that vary: in the whole text, then in the window."""

    def _encoded(self, text: str, guesses: list[str]) -> list[list[int]]:
        filled = [text.replace(self.example, guess) for guess in guesses]
        return list(self.tokenizer(filled, add_special_tokens=False, return_attention_mask=False)["input_ids"])

    def _widened(self, window: list[int]) -> list[int] | None:
        """None if the guess has changed how its neighbours are split."""
        assert self.ends
        before, after, near_before, near_after = self.ends
        middle = window[len(near_before) : len(window) - len(near_after)]
        return before + middle + after if near_before + middle + near_after == window else None

    def __call__(self, guesses: list[str]) -> list[list[int]]:
        if self.ends:
            pairs = zip(guesses, self._encoded(self.window, guesses), strict=True)
            return [self._widened(window) or self._encoded(self.text, [guess])[0] for guess, window in pairs]
        wholes = self._encoded(self.text, guesses)
        if self.is_first_call and self.window != self.text:
            windows = self._encoded(self.window, guesses)
            self.ends = (*common_ends(wholes), *common_ends(windows))
            if list(map(self._widened, windows)) != wholes:
                self.ends = None
        self.is_first_call = False
        return wholes
