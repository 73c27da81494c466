"""Reuse, told from the time to first token, for a server that does not report it."""

import math

CLEARLY_FASTER = 0.6
"""A prompt that took more than this share of a fresh one's time counts as read whole."""


class Clock:
    """Load only slows a request, so against the fastest fresh prompt a miss does not pass for a hit."""

    def __init__(self) -> None:
        self._seconds_a_token = math.inf

    def note_fresh(self, tokens: int, seconds: float) -> None:
        self._seconds_a_token = min(self._seconds_a_token, seconds / tokens)

    def reach(self, tokens: int, seconds: float) -> int:
        """How many tokens were reused at least. A request's fixed cost counts as tokens read."""
        read = math.ceil(seconds / self._seconds_a_token)
        return tokens - read if 0 < read <= CLEARLY_FASTER * tokens else 0
