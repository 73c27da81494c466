"""The patterns of `--find`."""

import re
from collections.abc import Iterable, Iterator


class Patterns:
    """Each is compiled alone: joined with `|`, they would share their flags and the numbers of their groups."""

    def __init__(self, texts: str | Iterable[str] | None) -> None:
        self.compiled = [re.compile(text) for text in ([texts] if isinstance(texts, str) else texts or ()) if text]

    def __bool__(self) -> bool:
        return bool(self.compiled)

    def finditer(self, text: str) -> Iterator[re.Match[str]]:
        """The matches of all, by their start and the longest first. Those of different patterns may overlap."""
        if len(self.compiled) == 1:
            return self.compiled[0].finditer(text)
        matches = [match for pattern in self.compiled for match in pattern.finditer(text)]
        return iter(sorted(matches, key=lambda match: (match.start(), -match.end())))
