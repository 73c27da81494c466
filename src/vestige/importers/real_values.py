"""Values that `--find` or a label points at may be real. They are replaced before anything else sees them."""

import random
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from vestige.core.conversation import REDACT_START, REDACT_STOP
from vestige.payloads.forms import payload_for
from vestige.store.item import SECRET

_RUN = re.compile(r"\d+|[^\W\d_\u2e80-\U0010ffff]+|[^\W\d_]")
"""Digits, letters, or one character of a script without spaces."""
_MARK = re.compile(f"({re.escape(REDACT_START)}|{re.escape(REDACT_STOP)}|{re.escape(SECRET)})")
_STRUCTURE = ("role", "type")
_SHORTEST_ANYWHERE = 6
"""A shorter value is looked for in its own record alone, and only as it was written."""
_WIDEST_SEPARATOR = 3
_START, _STOP, _LABEL = (
    ("start", "start_position", "begin"),
    ("end", "end_position", "stop"),
    ("label", "entity_type", "type", "tag", "entity"),
)
_VALUE = ("value", "entity_value", "text")


class Found(NamedTuple):
    value: str
    label: str = ""


def bare(value: str) -> str:
    return "".join(_RUN.findall(value.casefold())) or value


def change_texts(value: Any, change: Callable[[str], str], *, keys: bool = False) -> Any:
    """A copy with each text and each number changed. A number that changes becomes text."""
    if isinstance(value, Mapping):
        return {
            change(key) if keys else key: one
            if key in _STRUCTURE and not keys
            else change_texts(one, change, keys=keys or key == "arguments")
            for key, one in value.items()
        }
    if isinstance(value, list):
        return [change_texts(one, change, keys=keys) for one in value]
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        return value
    return value if (changed := change(str(value))) == str(value) else changed


def matches(value: Any, pattern: re.Pattern[str]) -> list[Found]:
    found: list[Found] = []

    def note(text: str) -> str:
        for part in _MARK.split(text)[::2]:
            found.extend(Found(match[0].strip()) for match in pattern.finditer(part) if match[0].strip())
        return text

    change_texts(value, note)
    return found


def labelled(text: str, ranges: Any) -> Iterator[Found]:
    """From objects with a start, an end and a label under the usual names, or from [start, end, label]."""
    for number, given in enumerate(ranges, 1):
        fields = dict(zip(("start", "end", "label"), given, strict=False)) if isinstance(given, list) else given
        if not isinstance(fields, dict):
            raise ValueError(f"label {number} is not a range of characters")
        lowered = {key.lower(): one for key, one in fields.items()}
        start, stop, label, value = (
            next((lowered[name] for name in names if lowered.get(name) is not None), None)
            for names in (_START, _STOP, _LABEL, _VALUE)
        )
        if value is None:
            if not (str(start).isdigit() and str(stop).isdigit() and int(str(start)) < int(str(stop)) <= len(text)):
                raise ValueError(f"label {number} has no start and end inside the text")
            value = text[int(str(start)) : int(str(stop))]
        # Tools count offsets in different units, so the value counts where there is one.
        if str(value).strip() not in text or not str(value).strip():
            raise ValueError(f"the value of label {number} is not in the text")
        yield Found(str(value).strip(), str(label or ""))


class RealValues:
    """All that were found in a file. Each is replaced wherever it stands, whatever its separators and letter case."""

    def __init__(self, found: list[Found]) -> None:
        self._stand_ins: dict[str, str] = {}
        self._starts: set[str] = set()
        real = {one.value for one in found}
        for one in found:
            if (key := bare(one.value)) not in self._stand_ins:
                # Seeded by its place in the file, so that nothing can be learnt of it from its stand-in.
                rng, payload = random.Random(f"stand-in/{len(self._stand_ins)}"), payload_for(one.label, one.value)
                draws = [payload.draw(rng, one.value) for _ in range(4)]
                self._stand_ins[key] = next((draw for draw in draws if draw not in real), draws[0])
                self._starts.update(key[:length] for length in range(1, len(key)))

    def __len__(self) -> int:
        return len(self._stand_ins)

    def stand_in(self, value: str) -> str:
        return self._stand_ins[bare(value)]

    def _copies(self, text: str) -> Iterator[tuple[int, int]]:
        runs, at = list(_RUN.finditer(text)), 0
        while at < len(runs):
            joined, last = "", None
            for index in range(at, len(runs)):
                joined += runs[index][0].casefold()
                last = index if joined in self._stand_ins and len(joined) >= _SHORTEST_ANYWHERE else last
                following = runs[index + 1].start() if index + 1 < len(runs) else len(text)
                if joined not in self._starts or following - runs[index].end() > _WIDEST_SEPARATOR:
                    break
            if last is not None:
                yield runs[at].start(), runs[last].end()
            at = (at if last is None else last) + 1

    def replace(self, text: str, own: Callable[[str], Iterator[tuple[int, int, bool]]], secret: str | None) -> str:
        """`own` gives the places of a record's own values, and whether each is to be redacted.

        The value `secret` becomes the item's secret and the others their stand-ins. A copy that was not pointed at
        stays unmarked, and so is an echo. With no `secret`, nothing is marked.
        """
        parts, is_marked = _MARK.split(text), False
        for index, part in enumerate(parts):
            if index % 2:
                is_marked = part == REDACT_START or (is_marked and part == SECRET)
                continue
            places = [*own(part), *((start, stop, False) for start, stop in self._copies(part))]
            written, done = [], 0
            for start, stop, redact in sorted(places, key=lambda place: (place[0], -place[1], not place[2])):
                if start >= done:
                    value = part[start:stop]
                    new = SECRET if secret and bare(value) == bare(secret) else self.stand_in(value)
                    written += [
                        part[done:start],
                        f"{REDACT_START}{new}{REDACT_STOP}" if redact and secret and not is_marked else new,
                    ]
                done = max(done, stop)
            parts[index] = "".join(written) + part[done:]
        return "".join(parts)
