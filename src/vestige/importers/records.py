"""Streams a file as records: JSON Lines, a JSON array, CSV or TSV."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from vestige import limits
from vestige.errors import VestigeError

_WRAPPERS = ("data", "items", "examples", "records", "rows")
_BETWEEN_VALUES = re.compile(r"[\s\ufeff]*")
_DELIMITERS = ",\t;"
_MOST_TITLE_ROWS = 20
_CHUNK = 2**16


class Number(str):
    """A JSON number as it was typed: 1.50 and 1.5 are different secrets."""


class Record(NamedTuple):
    where: str
    """Such as "line 3"."""
    fields: Any


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    if len(fields := dict(pairs)) < len(pairs):
        raise ValueError("a key is given twice")
    return fields


def _missing_if_nan(constant: str) -> str | None:
    """A data frame's empty cell is written as NaN."""
    return None if constant == "NaN" else constant


DECODER = json.JSONDecoder(
    parse_int=Number, parse_float=Number, parse_constant=_missing_if_nan, object_pairs_hook=_without_repeats
)


def _is_message(value: object) -> bool:
    keys = {key.lower() for key in value} if isinstance(value, dict) else set()
    # LangChain and the Responses API give a `type` in place of a role.
    is_typed = "type" in keys and keys & {"content", "data", "kwargs", "call_id"}
    return bool(keys & {"role", "from", "parts"} or is_typed) and not keys & {"messages", "conversations", "span"}


def _unwrapped(value: Any, line: int) -> Iterator[Record]:
    if isinstance(value, dict) and (key := next((key for key in _WRAPPERS if isinstance(value.get(key), list)), None)):
        is_only_list = sum(isinstance(one, list) for one in value.values()) == 1
        if is_only_list and all(isinstance(one, dict) for one in value[key]):
            yield from _listed(iter(value[key]), line)
            return
    yield Record(f"line {line}", value)


def _listed(values: Iterator[Any], line: int) -> Iterator[Record]:
    """A list holds the messages of one chat, or records."""
    for number, value in enumerate(values, 1):
        if number == 1 and _is_message(value):
            yield Record(f"line {line}", {"messages": [value, *values]})
        else:
            yield Record(f"record {number}", {"messages": value} if isinstance(value, list) else value)


class _JsonStream:
    """Any number of values, one after another, on one line each or spread over many. One is held at a time."""

    def __init__(self, file: TextIO, start: str) -> None:
        self.file, self.text = file, start
        self.at, self.line, self.line_start = 0, 1, 0

    def _read_more(self) -> bool:
        more = self.file.read(max(_CHUNK, len(self.text) - self.at))
        if more:
            self.text, self.line_start, self.at = self.text[self.at :] + more, self.line_start - self.at, 0
        return bool(more)

    def _move_to(self, end: int) -> None:
        if breaks := self.text.count("\n", self.at, end):
            self.line, self.line_start = self.line + breaks, self.text.rindex("\n", self.at, end) + 1
        self.at = end

    def _peek(self) -> str:
        """The next character that is not white space. Empty at the end of the file."""
        while True:
            self._move_to(_BETWEEN_VALUES.match(self.text, self.at).end())  # type: ignore[union-attr]
            if self.at < len(self.text) or not self._read_more():
                return self.text[self.at : self.at + 1]

    def _not_json(self, cause: str) -> ValueError:
        return ValueError(f"not JSON: {cause}, at column {self.at - self.line_start + 1}")

    def _value(self) -> Any:
        self._peek()
        while True:
            try:
                value, end = DECODER.raw_decode(self.text, self.at)
            except json.JSONDecodeError as error:
                # No JSON token spans lines, so more text cannot mend a fault that a line end follows.
                may_be_cut = self.text.find("\n", error.pos) < 0
                if may_be_cut and len(self.text) - self.at > limits.FILE_BYTES:
                    raise ValueError(f"a record is larger than the limit of {limits.FILE_BYTES // 2**20} MiB") from None
                if not (may_be_cut and self._read_more()):
                    self._move_to(error.pos)
                    raise self._not_json(error.msg) from None
            else:
                self._move_to(end)
                return value

    def _elements(self) -> Iterator[Any]:
        self.at += 1
        is_first = True
        while (following := self._peek()) != "]":
            if not is_first and following != ",":
                raise self._not_json("Expecting ',' delimiter")
            self.at += not is_first
            is_first = False
            yield self._value()
        self.at += 1

    def records(self, name: str) -> Iterator[Record]:
        try:
            while following := self._peek():
                line = self.line
                yield from _listed(self._elements(), line) if following == "[" else _unwrapped(self._value(), line)
        except UnicodeDecodeError:
            raise
        except (ValueError, RecursionError) as error:
            raise VestigeError(f"{name}, line {self.line}: {error}") from None


def _header_at(text: str, delimiter: str, is_known: Callable[[str], bool]) -> tuple[int, int]:
    """How many known columns the likeliest header has, and how many rows stand above it."""
    rows = zip(range(_MOST_TITLE_ROWS), csv.reader(io.StringIO(text), delimiter=delimiter), strict=False)
    known, above = max(((sum(map(is_known, cells)), -at) for at, cells in rows), default=(0, 0))
    return known, -above


def _table_records(name: str, file: TextIO, start: str, is_known: Callable[[str], bool]) -> Iterator[Record]:
    headers = {delimiter: _header_at(start, delimiter, is_known) for delimiter in _DELIMITERS}
    delimiter = max(headers, key=lambda one: headers[one][0])
    known, above = headers[delimiter]
    if not known:
        raise VestigeError(f"{name}: not JSON, and no row is a header such as span,question,secret. See --field")

    lines = chain(io.StringIO(start + file.readline()), file)
    reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=False)
    previous_limit = csv.field_size_limit(limits.FILE_BYTES)
    try:
        header = [cell.strip() for cell in [next(reader) for _ in range(above + 1)][-1]]
        named = list(filter(None, header))
        if len(set(named)) < len(named):
            raise VestigeError(f"{name}, line {reader.line_num}: a column is given twice")
        for cells in reader:
            if any(map(str.strip, cells[len(header) :])):
                raise VestigeError(
                    f"{name}, line {reader.line_num}: {len(cells)} cells under {len(header)} headings. "
                    f"Put quotes around a cell that has {delimiter!r} in it"
                )
            if any(map(str.strip, cells)) and [cell.strip() for cell in cells] != header:
                fields = {column: cell for column, cell in zip(header, cells, strict=False) if column and cell.strip()}
                yield Record(f"line {reader.line_num}", fields)
    except csv.Error as error:
        raise VestigeError(f"{name}, line {reader.line_num}: not CSV: {error}") from None
    finally:
        csv.field_size_limit(previous_limit)


def _first_line_not_utf8(path: Path) -> int:
    with path.open("rb") as file:
        return next((at for at, line in enumerate(file, 1) if line.decode(errors="ignore").encode() != line), 1)


def read_records(path: Path, is_known: Callable[[str], bool]) -> Iterator[Record]:
    """`is_known` tells a column's name, to find a table's header by. Errors name the file without its folder."""
    count = 0
    try:
        if path.stat().st_size > limits.LOG_BYTES:
            raise VestigeError(f"{path.name}: larger than the limit of {limits.LOG_BYTES // 2**30} GiB")
        with path.open(encoding="utf-8-sig") as file:
            if "\0" in (start := file.read(_CHUNK)):
                raise VestigeError(f"{path.name}: holds NUL bytes, so it is not UTF-8 text. Save the file as UTF-8")
            first, suffix = start.lstrip()[:1], path.suffix.lower()
            if not first or suffix in (".json", ".jsonl") or (first in "[{" and suffix not in (".csv", ".tsv")):
                records = _JsonStream(file, start).records(path.name)
            else:
                records = _table_records(path.name, file, start, is_known)
            for count, record in enumerate(records, 1):
                if count > limits.RECORDS:
                    raise VestigeError(f"{path.name}: more than the limit of {limits.RECORDS:,} records")
                yield record
    except OSError as error:
        raise VestigeError(f"{path.name}: {error.strerror}") from None
    except UnicodeDecodeError:
        line = _first_line_not_utf8(path)
        raise VestigeError(f"{path.name}, line {line}: not UTF-8 text. Save the file as UTF-8") from None
    if not count:
        raise VestigeError(f"{path.name}: holds no items")
