"""A check of the readers against the file: whatever `--find` matches in a chat's messages must reach its items."""

import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from vestige.core.conversation import strings_in
from vestige.importers.matches import Patterns, Text
from vestige.importers.metadata import field_name, is_machine_made
from vestige.importers.real_values import RealValues
from vestige.importers.records import DECODER
from vestige.importers.stream import Chat

_ADVICE = "Take the field out of the file, or narrow the pattern"


def _leaves(value: Any, keys: list[str]) -> Iterator[tuple[list[str], str]]:
    """Each text and number, with the keys that lead to it. A key that is no identifier is a text too."""
    if isinstance(value, dict):
        for key, one in value.items():
            if not key.replace(".", "").isidentifier():
                yield keys, key
            yield from _leaves(one, [*keys, key])
    elif isinstance(value, list):
        for one in value:
            yield from _leaves(one, keys)
    elif isinstance(value, str | int | float) and not isinstance(value, bool):
        yield keys, str(value)


def _matches(text: str, patterns: Patterns) -> set[str]:
    return {match[0].strip() for match in patterns.finditer(unicodedata.normalize("NFC", text))} - {""}


def _is_lost(keys: list[str], text: str, reached: str, patterns: Patterns) -> bool:
    # In this order, since a pattern for e-mail addresses takes quadratic time on an image in base64.
    if is_machine_made(keys, text) or all(value in reached for value in _matches(text, patterns)):
        return False
    with suppress(ValueError):  # A match in JSON text may take in an escape, which parsing has removed.
        if isinstance(parsed := DECODER.decode(text), dict | list):
            return any(_is_lost(*leaf, reached, patterns) for leaf in _leaves(parsed, keys))
    return True


def has_match(value: Any, patterns: Patterns) -> bool:
    return any(_is_lost(*leaf, "", patterns) for leaf in _leaves(value, []))


def require_no_copy_passed_over(chat: Chat, real: RealValues) -> None:
    """Also under an encoding or in another layout, where no pattern matches it as it stands. Raises ValueError."""
    finder = None
    for place, name, value in chat.passed_over:
        for keys, text in _leaves(value, [name]):
            if not is_machine_made(keys, text):
                finder = finder or real.finder_for(chat)
                if any(copy.standing in ("match", "copy") for copy in finder.copies(Text(text, key=keys[-1]))):
                    raise ValueError(
                        f"{place}: a value that --find matches has a copy in a skipped field ({name}), "
                        f"and so in no item. {_ADVICE}"
                    )


def require_all_read(chat: Chat, messages: list[dict[str, Any]], patterns: Patterns) -> None:
    """`messages` are those that the chat's items are made of. Raises ValueError."""
    for place, name, value in chat.passed_over:
        if any(_is_lost(keys, text, "", patterns) for keys, text in _leaves(value, [name])):
            raise ValueError(f"{place}: --find matches in a skipped field ({name}), and so in no item. {_ADVICE}")

    read = set(strings_in(chat.messages))
    changed = [(place, raw) for place, raw in chat.raw if not read.issuperset(strings_in(raw))]
    others = [(place, leaf) for place, raw in changed for leaf in _leaves(raw, []) if leaf[1] not in read]
    if others := [(place, leaf) for place, leaf in others if _is_lost(*leaf, "", patterns)]:
        texts = {*strings_in(messages), *(text for _, text in _leaves(messages, []))}
        reached = "\n".join(value for text in texts for value in _matches(text, patterns))
        for place, (keys, text) in others:
            if _is_lost(keys, text, reached, patterns):
                field = ".".join(map(field_name, keys))
                raise ValueError(f"{place}: --find matches in `{field}`, but that match reaches no item. {_ADVICE}")
