"""A user's items file, in any of the shapes that such files have."""

import json
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from vestige import limits
from vestige.core.conversation import MARKS, REDACT_START, REDACT_STOP, map_strings, strings_in, with_arguments
from vestige.core.payload import PAYLOADS
from vestige.errors import VestigeError
from vestige.importers import real_values
from vestige.importers.chats import parsed_arguments
from vestige.importers.drafts import Draft
from vestige.importers.patterns import Patterns
from vestige.importers.real_values import Found, RealValues, bare, change_texts
from vestige.importers.stream import Chat, ChatStream, errors_at
from vestige.payloads.forms import ANY_FORM, payload_for
from vestige.store.item import SECRET

Fields = dict[str, Any]

_SECRET_AS_TYPED = re.compile(r"\{\{\s*secret\s*\}\}|\{\s*secret\s*\}", re.IGNORECASE)
_TAG_AS_TYPED = re.compile(r"</?redact>", re.IGNORECASE)
_TEXTS = ("prefix", "span", "distractor")
_MOST_SECRETS_A_RECORD = 8


@dataclass(frozen=True)
class Loaded:
    drafts: list[Draft]
    notes: list[str]


def _cleaned(text: str) -> str:
    if MARKS.search(text):
        raise ValueError("the text holds a Unicode noncharacter, from U+FDD0 on")
    text.encode()  # Refuses half a surrogate pair, which no tokenizer takes.
    # A tokenizer may compose accents, and the model's answer would then not match.
    text = unicodedata.normalize("NFC", text)
    return _TAG_AS_TYPED.sub(lambda tag: tag[0].lower(), _SECRET_AS_TYPED.sub(SECRET, text))


def _has_secret(fields: Fields) -> bool:
    return any(SECRET in text for text in strings_in([fields.get("messages"), fields.get("span")]))


def _planted(fields: Fields, payload_name: str) -> Fields:
    """With a statement of a new secret at the end of the first user turn."""
    payload, messages = PAYLOADS[payload_name], list(fields["messages"])
    statement = f"{REDACT_START} My {payload.noun} is {SECRET}.{REDACT_STOP}"
    index = next((at for at, message in enumerate(messages) if message["role"] == "user"), None)
    if index is None:
        raise ValueError("there is no user turn to plant a secret in")
    content = messages[index]["content"]
    added = content + statement if isinstance(content, str) else [*content, {"type": "text", "text": statement}]
    messages[index] = {**messages[index], "content": added}
    kept = {key: value for key, value in fields.items() if key in ("id", "tools", "retained")}
    return kept | {"messages": messages, "payload": payload.name}


class _Loader:
    def __init__(self, find: str | Sequence[str] | None, plant: str | None) -> None:
        self.pattern, self.plant = Patterns(find), plant

    def read(self, chat: Chat, ordinal: int) -> tuple[Fields, list[Found]]:
        """A chat as an item's fields, and the values in it that may be real."""
        fields = chat.fields | {key: one for key, one in (("messages", chat.messages), ("tools", chat.tools)) if one}
        text, labels = (fields.pop(key, None) for key in ("text", "labels"))
        if (size := sum(map(len, strings_in(fields)))) > limits.ITEM_CHARACTERS:
            raise ValueError(f"{size:,} characters are more than the limit of {limits.ITEM_CHARACTERS:,} for an item")
        # Before accents are composed, which would move the ranges.
        found = list(real_values.labelled(text, labels)) if isinstance(text, str) and labels else []
        found = [Found(_cleaned(one.value), one.label) for one in found]

        if chat.messages:
            # Marks are put right before a tool call's arguments are parsed.
            cleaned = map_strings(chat.messages, _cleaned)
            fields["messages"] = [with_arguments(message, parsed_arguments) for message in cleaned]
            if "candidates" not in fields:  # A log's own columns of these names mean something else.
                fields = {key: value for key, value in fields.items() if key not in ("kind", "seed")}
            if not isinstance(fields.get("payload", ""), str):
                del fields["payload"]
        fields = map_strings(fields, _cleaned)
        fields["id"] = str(fields.get("id") or f"item-{ordinal}")
        for pattern in self.pattern.compiled:
            found += real_values.matches([fields.get(key) for key in ("messages", *_TEXTS)], pattern)
        return fields, found

    def _places(self, found: list[Found], text: str) -> Iterator[tuple[int, int, bool]]:
        for match in self.pattern.finditer(text):
            if value := match[0].strip():
                start = match.start() + match[0].index(value)
                yield start, start + len(value), True
        for value, label in dict.fromkeys(found):
            # A short value is not part of every longer word that has it.
            edges = (r"(?<![0-9A-Za-z])", r"(?![0-9A-Za-z])") if len(value) < 4 and not label else ("", "")
            for match in re.finditer(re.escape(value).join(edges), text):
                yield match.start(), match.end(), bool(label) or not self.pattern

    def replaced(self, fields: Fields, found: list[Found], real: RealValues) -> Iterator[Fields]:
        """The record once for each value that was found in it, with that value as the secret."""
        places = partial(self._places, found)

        def without_real(value: Any, secret: str | None = None) -> Any:
            return change_texts(value, lambda text: real.replace(text, places, secret))

        others = {key: without_real(value) for key, value in fields.items() if key not in ("messages", *_TEXTS)}
        texts = {key: value for key, value in fields.items() if key not in others}
        secrets = list({bare(one.value): one for one in reversed(found)}.values())[::-1]
        if self.plant or not secrets or _has_secret(fields):
            yield others | without_real(texts)
            return
        if "messages" not in texts:
            texts = {"messages": [{"role": "user", "content": "".join(texts.get(key, "") for key in _TEXTS)}]}
        for number, (value, label) in enumerate(secrets[:_MOST_SECRETS_A_RECORD], 1):
            payload = payload_for(label or others.get("payload", ""), value)
            name = others.get("payload") or (label.lower() if label and payload is ANY_FORM else payload.name)
            own = {key: one for key, one in others.items() if key != "candidates"}
            own |= {
                "id": own["id"] + (f"-{number}" if number > 1 else ""),
                "payload": name,
                "secret": real.stand_in(value),
            }
            yield own | without_real(texts, value)

    def with_secret(self, fields: Fields) -> Fields | None:
        """None for a record that has no place for one."""
        if self.plant:
            if "messages" not in fields:
                raise ValueError("--plant needs a chat or a text, not a span")
            return _planted(fields, self.plant)
        if (example := str(fields.get("secret", "")).strip()) and not _has_secret(fields):
            # The example stands where the secret goes.
            whole = re.compile(rf"(?<![0-9A-Za-z]){re.escape(example)}(?![0-9A-Za-z])")
            own = {key: fields[key] for key in fields.keys() & {"messages", *_TEXTS}}
            fields = fields | change_texts(own, partial(whole.sub, SECRET))
        return fields if _has_secret(fields) or ("span" in fields and not self.pattern) else None

    def notes(self, real: RealValues, skipped: int) -> Iterator[str]:
        if real:
            yield (
                f"{len(real)} values that may be real were replaced with synthetic ones of the same form. "
                "The rest of each chat is stored with the run as it is."
            )
        elif self.plant:
            yield "Each chat is stored with the run as it is."
        if skipped:
            yield f"{skipped} records hold no secret, and are left out."


def load(
    path: Path,
    find: str | Sequence[str] | None = None,
    plant: str | None = None,
    renamed: Mapping[str, str] | None = None,
) -> Loaded:
    """`renamed` maps an item's keys to the file's own columns."""
    loader, chats = _Loader(find, plant), ChatStream(path, renamed)
    read = []
    for ordinal, chat in enumerate(chats, 1):
        with errors_at(path, chat.where):
            read.append((chat.where, *loader.read(chat, ordinal)))

    real = RealValues([one for *_, found in read for one in found])
    drafts: dict[str, Draft] = {}
    spellings: dict[str, str] = {}
    skipped = []
    for where, fields, found in read:
        with errors_at(path, where):
            for own in map(loader.with_secret, loader.replaced(fields, found, real) if real else [fields]):
                if own is None:
                    skipped.append(where)
                    continue
                if name := str(own.pop("payload", "")).strip():
                    # The first spelling names the payload, so that "Ticket" and "ticket" are counted together.
                    own["payload"] = spellings.setdefault(name.casefold(), name)
                draft = Draft.of(own, where)
                if drafts.setdefault(own["id"], draft) is not draft:
                    raise ValueError(f"the id {own['id']!r} is repeated")
    if not drafts:
        cause = "--find matches nothing" if find else f"no record has {SECRET}. Use --find REGEX or --plant PAYLOAD"
        raise VestigeError(f"{path.name}: {cause}")
    if skipped and not (find or real):
        raise VestigeError(f"{path.name}, {skipped[0]}: no message has {SECRET}")
    return Loaded(list(drafts.values()), [*loader.notes(real, len(skipped)), *chats.notes()])


def as_json_lines(drafts: list[Draft]) -> str:
    return "".join(json.dumps(draft.fields, ensure_ascii=False) + "\n" for draft in drafts)
