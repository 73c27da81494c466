"""What a user's redaction is given, as far as that is the same in every engine."""

import operator
from collections.abc import Sequence
from typing import Any

from vestige.errors import OneSpanError, VestigeError


def token_list(ids: Any) -> list[int]:
    """From a list, or from an array of any library, with or without a batch dimension."""
    listed = ids.tolist() if hasattr(ids, "tolist") else ids
    if isinstance(listed, int):
        return [listed]
    if isinstance(listed, str | bytes):
        raise TypeError("expected token ids, not text")
    return [token for one in listed for token in token_list(one)]


class BaseRequest:
    def __init__(self, tokens: list[int], spans: range | Sequence[range], saved: Any, tokenizer: Any) -> None:
        self.spans = [spans] if isinstance(spans, range) else list(spans)
        """The ranges of `input_ids` to remove, in order."""
        self.tokenizer = tokenizer
        self.next_position = len(tokens)
        """The position of the question's first token. Lower it if positions close up."""
        self.saved = saved
        """What `prepare` returned."""
        self.replacement: Any = None
        """Set this to the token ids that were prefilled in a span's place, or to a list of those for each span."""
        self._tokens, self._span_count = tokens, len(self.spans)

    @property
    def span(self) -> range:
        """The one range of `input_ids` to remove."""
        if len(self.spans) > 1:
            raise OneSpanError(f"this item has {len(self.spans)} spans: use request.spans, not request.span")
        return self.spans[0]

    @span.setter
    def span(self, span: range) -> None:
        self.spans = [span]

    def _declared(self) -> list[list[int]] | None:
        given = self.replacement
        if given is None:
            return None
        try:
            is_nested = isinstance(given, list | tuple) and len(given) == self._span_count
            if is_nested and all(hasattr(one, "__len__") and getattr(one, "ndim", 1) for one in given):
                return list(map(token_list, given))
            return [token_list(given)] * self._span_count
        except TypeError as error:
            raise VestigeError(f"replacement must be token ids, not {given!r:.60}") from error

    def _checked_position(self) -> int:
        try:
            position = operator.index(self.next_position)
        except TypeError:
            position = -1
        if not 0 <= position < 2**39:
            raise VestigeError(f"next_position is {self.next_position!r}, not a whole number from 0 up")
        return position
