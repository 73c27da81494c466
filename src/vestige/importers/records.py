"""Reads a file as records: JSON Lines, a JSON array, CSV or TSV."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from vestige import limits
from vestige.errors import VestigeError
from vestige.files import read_text

_WRAPPERS = ("data", "items", "examples", "records", "rows")
_BETWEEN_VALUES = re.compile(r"[\s\ufeff]*")
_DELIMITERS = ",\t;"
_MOST_TITLE_ROWS = 20


class Number(str):
    """A JSON number as it was typed: 1.50 and 1.5 are different secrets."""


class Record(NamedTuple):
    where: str
    """Such as "line 3"."""
    fields: Any


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    if len(dict(pairs)) < len(pairs):
        raise ValueError("a key is given twice")
    return dict(pairs)


def _missing_if_nan(constant: str) -> str | None:
    """A data frame's empty cell is written as NaN."""
    return None if constant == "NaN" else constant


DECODER = json.JSONDecoder(
    parse_int=Number, parse_float=Number, parse_constant=_missing_if_nan, object_pairs_hook=_without_repeats
)


def _is_message(value: object) -> bool:
    return isinstance(value, dict) and bool({"role", "from"} & {key.lower() for key in value})


def _unwrapped(value: Any, line: int) -> Iterator[Record]:
    if isinstance(value, dict) and (key := next((key for key in _WRAPPERS if isinstance(value.get(key), list)), None)):
        is_only_list = sum(isinstance(one, list) for one in value.values()) == 1
        value = value[key] if is_only_list and all(isinstance(one, dict) for one in value[key]) else value
    if not isinstance(value, list):
        yield Record(f"line {line}", value)
    elif value and all(map(_is_message, value)):
        yield Record(f"line {line}", {"messages": value})
    else:
        for number, one in enumerate(value, 1):
            yield Record(f"record {number}", {"messages": one} if isinstance(one, list) else one)


def _json_records(path: Path, text: str) -> Iterator[Record]:
    """Any number of values, one after another, on one line each or spread over many."""
    end, line = 0, 1
    while (start := _BETWEEN_VALUES.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        line += text.count("\n", end, start)
        try:
            value, end = DECODER.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise VestigeError(f"{path}, line {error.lineno}: not JSON: {error.msg}, at column {error.colno}") from None
        except (ValueError, RecursionError) as error:
            raise VestigeError(f"{path}, line {line}: {error}") from None
        yield from _unwrapped(value, line)
        line += text.count("\n", start, end)


def _header_at(text: str, delimiter: str, is_known: Callable[[str], bool]) -> tuple[int, int]:
    """How many known columns the likeliest header has, and how many rows stand above it."""
    rows = zip(range(_MOST_TITLE_ROWS), csv.reader(io.StringIO(text[:65536]), delimiter=delimiter), strict=False)
    known, above = max(((sum(map(is_known, cells)), -at) for at, cells in rows), default=(0, 0))
    return known, -above


def _table_records(path: Path, text: str, is_known: Callable[[str], bool]) -> Iterator[Record]:
    headers = {delimiter: _header_at(text, delimiter, is_known) for delimiter in _DELIMITERS}
    delimiter = max(headers, key=lambda one: headers[one][0])
    known, above = headers[delimiter]
    if not known:
        raise VestigeError(f"{path}: not JSON, and no row is a header such as span,question,secret. See --field")

    reader = csv.reader(io.StringIO(text), delimiter=delimiter, strict=True, skipinitialspace=False)
    previous_limit = csv.field_size_limit(limits.FILE_BYTES)
    try:
        header = [cell.strip() for cell in [next(reader) for _ in range(above + 1)][-1]]
        named = list(filter(None, header))
        if len(set(named)) < len(named):
            raise VestigeError(f"{path}, line {reader.line_num}: a column is given twice")
        for cells in reader:
            if any(map(str.strip, cells[len(header) :])):
                raise VestigeError(
                    f"{path}, line {reader.line_num}: {len(cells)} cells under {len(header)} headings. "
                    f"Put quotes around a cell that has {delimiter!r} in it"
                )
            if any(map(str.strip, cells)) and [cell.strip() for cell in cells] != header:
                fields = {name: cell for name, cell in zip(header, cells, strict=False) if name and cell.strip()}
                yield Record(f"line {reader.line_num}", fields)
    except csv.Error as error:
        raise VestigeError(f"{path}, line {reader.line_num}: not CSV: {error}") from None
    finally:
        csv.field_size_limit(previous_limit)


def read_records(path: Path, is_known: Callable[[str], bool]) -> list[Record]:
    """`is_known` tells a column's name, to find a table's header by."""
    text = read_text(path)
    is_json = text.lstrip()[:1] in ("", "[", "{") and path.suffix.lower() not in (".csv", ".tsv")
    records = []
    for record in _json_records(path, text) if is_json or not text.strip() else _table_records(path, text, is_known):
        records.append(record)
        if len(records) > limits.ITEMS:
            raise VestigeError(f"{path}: more than the limit of {limits.ITEMS:,} items")
    if not records:
        raise VestigeError(f"{path}: holds no items")
    return records
