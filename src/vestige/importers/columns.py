"""From a record's own keys to an item's."""

import json
import re
from collections.abc import Collection, Mapping
from difflib import get_close_matches
from functools import lru_cache
from typing import Any

from vestige.errors import unknown
from vestige.importers.metadata import UNNAMED, field_name
from vestige.importers.records import DECODER, Number
from vestige.store.item import SECRET, Item

_ITEM_KEYS = [key for key in Item.model_fields if key != "where"]
KEYS = (*_ITEM_KEYS, "system", "text", "labels")
"""An item's; Anthropic's system prompt; and a text with its labelled ranges."""
_ALIASES = {
    **dict.fromkeys(("conversations", "conversation", "chat", "dialog", "dialogue"), "messages"),
    **dict.fromkeys(("full_text", "source_text", "unmasked_text"), "text"),
    **dict.fromkeys(("spans", "entities", "privacy_mask", "label", "annotations"), "labels"),
}
_ENVELOPES = ("body", "request")
"""A gateway's log, or a batch file, has the request under one of these."""
_OFTEN_MISSPELT = [key for key in _ITEM_KEYS if key not in ("id", "kind", "wording", "symbols", "drawn", "seed")]
_MOST_COLUMNS = 1000
_LISTS = ("messages", "tools", "labels", "retained", "candidates")


@lru_cache(maxsize=4096)
def folded(key: str) -> str:
    return re.sub(r"[\s-]+", "_", key.strip().lower())


def require_no_misspelling(key: str, valid: Collection[str], present: Collection[str]) -> None:
    """A key that is nearly a valid one, which the record lacks, was meant as that."""
    absent = [name for name in valid if name not in present and abs(len(name) - len(key)) <= 2]
    if get_close_matches(folded(key), absent, n=1, cutoff=0.8) or sorted(key) in map(sorted, absent):
        raise ValueError(unknown("key", key, valid))


def with_numbers(value: Any) -> Any:
    """With numbers as numbers again, for tool schemas and arguments."""
    if isinstance(value, Number):
        return json.loads(value)
    if isinstance(value, dict):
        return {key: with_numbers(one) for key, one in value.items()}
    return list(map(with_numbers, value)) if isinstance(value, list) else value


def _from_cell(key: str, value: Any) -> Any:
    """A table's cell holds a list as JSON, or candidates with a separator between them."""
    if key not in _LISTS or not isinstance(value, str):
        return value
    if value.lstrip().startswith("["):
        try:
            return DECODER.decode(value)
        except ValueError:
            raise ValueError(f"{key}: the list is not JSON, which has its text in double quotes") from None
    separator = next((mark for mark in "|\n;" if mark in value), ",")
    return [part.strip() for part in value.split(separator) if part.strip()] if key == "candidates" else value


class Columns:
    def __init__(self, renamed: Mapping[str, str]) -> None:
        self.renamed = {folded(column): key for key, column in renamed.items()}
        self.unused = set(self.renamed)
        """The columns of `--field` that no record has had yet."""
        self.passed_over: dict[str, str] = {}
        """The first few columns that are not used, each with the name that a note may show."""

    def key_of(self, column: str) -> str | None:
        name = folded(column)
        key = self.renamed.get(name) or _ALIASES.get(name, name)
        return key if key in KEYS and (name in self.renamed or key not in self.renamed.values()) else None

    def flat(self, record: dict[str, Any]) -> dict[str, Any]:
        """With the fields of an envelope, and those that `--field` names by a path such as input.turns."""
        flat = dict(record)
        for column, inner in record.items():
            if isinstance(inner, dict):
                flat |= {
                    f"{column}.{key}": one for key, one in inner.items() if folded(f"{column}.{key}") in self.renamed
                }
                if folded(column) in _ENVELOPES and inner.keys() & {"messages", "input", "contents"}:
                    del flat[column]
                    flat |= inner
        return flat

    def holds_span(self, record: dict[str, Any]) -> bool:
        return "span" in map(self.key_of, record) and "messages" not in map(self.key_of, record)

    def holds_item(self, record: dict[str, Any]) -> bool:
        """Whether it has an item's own columns. Some APIs have others of the same names."""
        for column, value in record.items():
            key, is_text = self.key_of(column), isinstance(value, str)
            if key == "messages" and (isinstance(value, list) or (is_text and value.lstrip().startswith("["))):
                return True
            if key in ("span", "text") and is_text:
                return True
        return False

    def split_named(self, record: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """The columns that `--field` names, and the others."""
        named = {column: value for column, value in record.items() if folded(column) in self.renamed}
        return named, {column: value for column, value in record.items() if column not in named}

    def read(self, record: dict[str, Any], *, is_chat: bool) -> dict[str, Any]:
        keys = {column: self.key_of(column) for column in record}
        fields: dict[str, Any] = {}
        for column, key in keys.items():
            self.unused.discard(folded(column))
            value = record[column]
            # A data set's class label is no list of ranges.
            is_other = key == "labels" and not str(value).lstrip().startswith("[")
            if key is None or is_other:
                if column not in self.passed_over and len(self.passed_over) < _MOST_COLUMNS:
                    # A log has columns of its own, such as `tool` or `message`.
                    if "messages" not in keys.values() or SECRET in str(record):
                        require_no_misspelling(column, _OFTEN_MISSPELT, list(filter(None, keys.values())))
                    self.passed_over[column] = field_name(column) if is_chat else column
            elif key in fields:
                raise ValueError(f"the key {key!r} is given twice")
            else:
                fields[key] = _from_cell(key, value)
        return {key: value for key, value in fields.items() if value is not None}

    def passed_over_names(self) -> str:
        named = list(dict.fromkeys(name for name in self.passed_over.values() if name != UNNAMED))[:12]
        others = len(self.passed_over) - len(named)
        return ", ".join(
            named + [f"{others} whose {'name is' if others == 1 else 'names are'} not shown"] * bool(others)
        )
