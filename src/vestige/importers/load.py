"""A user's items file: JSON Lines, one item a line."""

import json
from pathlib import Path

from pydantic import ValidationError

from vestige import limits
from vestige.core.text import mentions
from vestige.errors import VestigeError
from vestige.files import explain, read_text
from vestige.payloads.notes import is_generated
from vestige.store.item import SECRET as PLACEHOLDER
from vestige.store.item import Item


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    record = {key.lower() if key.lower() in Item.model_fields else key: value for key, value in pairs}
    if len(record) < len(pairs):
        raise ValueError("a key is given twice")
    return record


def _missing_if_nan(constant: str) -> str | None:
    """A data frame's empty cell is written as NaN."""
    return None if constant == "NaN" else constant


def _require_only_in_span(item: Item) -> None:
    questions = [("question", item.question), ("indirect question", item.indirect or "")]
    others = [(part, getattr(item, part)) for part in ("prefix", "distractor", "lead")]
    others += [("retained facts", fact.statement + fact.question) for fact in item.retained]
    for part, text in questions + others:
        if PLACEHOLDER in text:
            raise ValueError(f"{PLACEHOLDER} stands outside the span, in the {part}")
        named = [name for name in item.candidates if mentions(text, name, ignore_case=len(name) > 2)]
        lists_all = (part, text) in questions and len(named) == len(item.candidates)
        # Where the secret is still to be drawn, any candidate may become it.
        if not lists_all and (exposed := [name for name in named if item.secret in (None, name)]):
            raise ValueError(f"the secret {exposed[0]!r} also stands outside the span, in the {part}")


def _parse(line: str, number: int) -> Item:
    # Numbers stay as typed: 1.50 and 1.5 are different secrets.
    record = json.loads(
        line, parse_int=str, parse_float=str, parse_constant=_missing_if_nan, object_pairs_hook=_without_repeats
    )
    json.dumps(record, ensure_ascii=False).encode()  # Refuses half a surrogate pair, which no tokenizer takes.
    if not isinstance(record, dict):
        raise ValueError("expected one JSON object on each line")
    item = Item.model_validate({key: value for key, value in record.items() if value is not None})
    if item.drawn and item.model_copy(update={"secret": None}).draw(item.seed) != item:
        raise ValueError("`drawn` is set, but this is not the secret that the draw gives. Leave both out")
    if item.kind == "text" and not (item.wording or item.symbols):
        _require_only_in_span(item)
    elif not is_generated(item):
        raise ValueError("`kind`, `wording` and `symbols` belong to generated items, unchanged. Leave them out")
    return item if item.id else item.model_copy(update={"id": f"item-{number}"})


def load_items(path: Path) -> list[Item]:
    """The file's items, with no secret drawn yet."""
    lines = [(number, line) for number, line in enumerate(read_text(path).split("\n"), 1) if line.strip()]
    if not lines:
        raise VestigeError(f"{path}: holds no items")
    if len(lines) > limits.ITEMS:
        raise VestigeError(f"{path}: more than the limit of {limits.ITEMS:,} items")
    items: dict[str, Item] = {}
    spellings: dict[str, str] = {}
    for ordinal, (number, line) in enumerate(lines, 1):
        try:
            item = _parse(line.strip().removeprefix("\ufeff"), ordinal)
            # The first spelling names the payload, so that "Ticket" and "ticket" are counted together.
            payload = spellings.setdefault(item.payload.strip().casefold(), item.payload.strip())
            item = item.model_copy(update={"payload": payload})
            if item.id in items:
                raise ValueError(f"the id {item.id!r} is repeated")
        except ValidationError as error:
            raise VestigeError(f"{path}, line {number}: {explain(error, Item)}") from error
        except json.JSONDecodeError as error:
            raise VestigeError(f"{path}, line {number}: not JSON: {error.msg}, at column {error.colno}") from error
        except (ValueError, RecursionError) as error:
            raise VestigeError(f"{path}, line {number}: {error}") from error
        items[item.id] = item
    return list(items.values())
