"""Values that `--find` or a label points at may be real. They are replaced before anything else sees them."""

import random
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from vestige.core.conversation import REDACT_START, REDACT_STOP, as_mapping
from vestige.core.text import bare
from vestige.importers.copies import CopyFinder, KnownValues, count_coincidences
from vestige.importers.cues import Coincidences
from vestige.importers.drafts import ANY_MARK
from vestige.importers.matches import Copy, Matches, Patterns, Text, Unmatched, rewritten
from vestige.importers.stream import Chat
from vestige.importers.values import Value
from vestige.store.item import SECRET

TEXTS = ("prefix", "span", "distractor")
"""The keys of an item that is written as texts, and not as messages."""
_STRUCTURE = ("role", "type")
_START, _STOP, _LABEL = (
    ("start", "start_position", "begin"),
    ("end", "end_position", "stop"),
    ("label", "entity_type", "type", "tag", "entity"),
)
_VALUE = ("value", "entity_value", "text")


def _is_json(arguments: str) -> bool:
    return isinstance(as_mapping(arguments), dict)


def change_texts(value: Any, change: Callable[[Text], str], key: str = "", *, is_argument: bool = False) -> Any:
    """A copy with each text and each number changed. A number that changes becomes text."""
    if isinstance(value, str):
        is_json = key == "arguments" and not is_argument and _is_json(value)
        return value if (changed := change(Text(value, is_json, key if is_argument else ""))) == value else changed
    if isinstance(value, dict):
        inside = is_argument or key == "arguments"
        return {
            change(Text(name)) if inside else name: one
            if name in _STRUCTURE and not inside
            else change_texts(one, change, name, is_argument=inside)
            for name, one in value.items()
        }
    if isinstance(value, list):
        return [change_texts(one, change, key, is_argument=is_argument) for one in value]
    if isinstance(value, bool) or not isinstance(value, int | float):
        return value
    return value if (changed := change(Text(str(value), key=key))) == str(value) else changed


def _texts_in(value: Any) -> list[Text]:
    found: list[Text] = []

    def note(text: Text) -> str:
        found.append(text)
        return text.raw

    change_texts(value, note)
    return found


def text_slots(holder: Any, key: str | int) -> Iterator[tuple[Any, str | int, Text]]:
    """Each text under `holder[key]` in a message of the OpenAI shape, with the list or object and key that hold it."""
    if isinstance(value := holder[key], str):
        if key not in _STRUCTURE:
            yield holder, key, Text(value, key == "arguments" and _is_json(value))
    elif isinstance(value, dict | list):
        for inner in value if isinstance(value, dict) else range(len(value)):
            yield from text_slots(value, inner)


def _between_marks(text: Text) -> list[tuple[Text, str]]:
    """Each stretch of text, and the mark that follows it."""
    parts, done = [], 0
    for mark in ANY_MARK.finditer(text.raw) if SECRET in text.raw or REDACT_STOP in text.raw else ():
        parts.append((Text(text.raw[done : mark.start()]), mark[0]))
        done = mark.end()
    return [*parts, (Text(text.raw[done:]) if done else text, "")]


def _labelled(text: str, ranges: Any) -> Iterator[Value]:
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
        yield Value(str(value).strip(), str(label or ""))


class RealValues:
    """All that were found in a file. Each is replaced wherever it stands, whatever its layout and encoding.

    Call `learn` with every chat first: a copy may stand in one chat, and its value in another.
    """

    def __init__(self, patterns: Patterns) -> None:
        self.patterns, self._known, self._coincidences = patterns, KnownValues(), Coincidences()
        self.chats, self._unmatched = 0, Unmatched()

    def __len__(self) -> int:
        return len(self._known.ordinals)

    def _matches(self, chat: Chat, whole: Sequence[Text] | None = None) -> tuple[Matches, list[Text]]:
        text, labels = chat.fields.get("text"), chat.fields.get("labels")
        labelled = list(_labelled(text, labels)) if isinstance(text, str) and labels else []
        # Items have their accents composed.
        labelled += [Value(unicodedata.normalize("NFC", one.text), one.label) for one in labelled]
        if whole is None:
            whole = _texts_in([chat.messages, *map(chat.fields.get, TEXTS)]) if labelled or self.patterns else []
        texts = list(dict.fromkeys(part for one in whole for part, _ in _between_marks(one)))
        matches = Matches(self.patterns.compiled, labelled, self._unmatched)
        for one in texts:
            matches.within(one)
        return matches, texts

    def learn(self, chat: Chat) -> list[Value]:
        """Gives the values in it."""
        matches, texts = self._matches(chat)
        self.chats += 1
        for key in matches.values:
            self._known.add(key)
        count_coincidences(matches, texts, self._coincidences)
        return list(matches.values.values())

    def finder_for(self, chat: Chat, texts: Sequence[Text] | None = None) -> CopyFinder:
        """`texts` are those of the chat, if the caller has them already."""
        return CopyFinder(self._matches(chat, texts)[0], self._known)

    def is_copy(self, copy: Copy) -> bool:
        """Whether it must change with its value, and so counts against a scrubber that leaves it."""
        if copy.standing == "doubtful":
            return self._coincidences.are_copies(copy.form.length)
        return copy.standing != "remnant"

    def stream_of(self, value: Value) -> random.Random:
        """Seeded by its place in the file, so that nothing can be learnt of a value from what is drawn for it."""
        return random.Random(f"stand-in/{self._known.add(value.key)}")

    def stand_in(self, value: Value) -> str:
        rng = self.stream_of(value)
        draws = (value.payload.draw(rng, value.example) for _ in range(4))
        first = next(draws)
        return next((draw for draw in (first, *draws) if bare(draw) not in self._known.ordinals), first)

    def _written(self, copy: Copy, raw: str, secret: Value | None) -> str:
        stand_in, form = self.stand_in(copy.value), copy.form
        written = form.write(stand_in)
        is_plain = raw == copy.value.text and not form.part
        if is_plain and (len(bare(stand_in)) != form.length or copy.value.is_words or "@" in stand_in):
            written = stand_in
        # A prefix such as sk-test is the same in every value, and so is no copy of this one.
        is_prefix = written == raw and form.part.startswith("first") and not raw[:1].isdecimal()
        if secret is None or copy.value.key != secret.key or not self.is_copy(copy) or is_prefix:
            return written
        return SECRET if written == stand_in and not form.part else form.placeholder

    def replace(self, content: Any, values: Sequence[Value], secret: Value | None = None) -> Any:
        """A copy of a chat's `content`, in which `secret` is the item's secret and other values are their stand-ins.

        What a pattern or a label points at is marked as a span. Any other copy is not, and so is an echo. With no
        `secret`, nothing is marked.
        """
        finder = CopyFinder(Matches(self.patterns.compiled, values, self._unmatched), self._known)

        def change(text: Text) -> str:
            parts, is_marked = [], False
            for part, mark in _between_marks(text):

                def write(copy: Copy, raw: str = part.raw, is_marked: bool = is_marked) -> str:
                    new = self._written(copy, raw[copy.start : copy.stop], secret)
                    is_span = secret and copy.standing == "match" and not is_marked
                    return f"{REDACT_START}{new}{REDACT_STOP}" if is_span else new

                parts += [rewritten(part.raw, finder.copies(part), write), mark]
                is_marked = mark == REDACT_START or (is_marked and mark != REDACT_STOP)
            return "".join(parts)

        return change_texts(content, change)
