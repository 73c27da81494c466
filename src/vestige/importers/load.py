"""A user's items file, in any of the shapes that such files have."""

import json
import re
import sys
import unicodedata
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from vestige import limits
from vestige.core.conversation import MARKS, REDACT_START, REDACT_STOP, map_strings, strings_in, with_arguments
from vestige.core.payload import ANY_LAYOUT, PAYLOADS
from vestige.errors import VestigeError
from vestige.importers.chats import parsed_arguments
from vestige.importers.completeness import has_match, require_all_read, require_no_copy_passed_over
from vestige.importers.drafts import LONGEST_WHOLE, Draft, excerpt, has_paired_tags
from vestige.importers.matches import Patterns
from vestige.importers.real_values import TEXTS, RealValues, change_texts
from vestige.importers.stream import Chat, ChatStream, errors_at
from vestige.importers.values import Value
from vestige.payloads.forms import ANY_FORM, payload_for
from vestige.store.item import SECRET

Fields = dict[str, Any]

_SECRET_AS_TYPED = re.compile(r"\{\{\s*secret\s*\}\}|\{\s*secret\s*\}", re.IGNORECASE)
_TAG_AS_TYPED = re.compile(r"</?redact>", re.IGNORECASE)
_NOT_TEXT = re.compile(rf"{MARKS.pattern}|[\ud800-\udfff]")
_PAYLOAD_NAME = re.compile(r"\s*[A-Za-z][\w:-]{0,23}( [a-z]{1,12}){0,2}\s*")
"""Every report shows a payload's name, so a log's column of free text cannot be one."""
_MOST_SECRETS_A_RECORD = 8
_CHATS_A_PROGRESS_LINE = 10_000


@dataclass(frozen=True)
class Loaded:
    drafts: list[Draft]
    notes: list[str]
    left_out: int = 0
    """How many more items the file has."""
    real: RealValues | None = None
    """What was learnt of the whole file."""


def _cleaned(text: str) -> str:
    if text.isascii() and "{" not in text and "<" not in text:
        return str(text)
    if MARKS.search(text):
        raise ValueError("the text holds a Unicode noncharacter, from U+FDD0 on")
    text.encode()  # Refuses half a surrogate pair, which no tokenizer takes.
    # A tokenizer may compose accents, and the model's answer would then not match.
    text = unicodedata.normalize("NFC", text)
    return _TAG_AS_TYPED.sub(lambda tag: tag[0].lower(), _SECRET_AS_TYPED.sub(SECRET, text))


def _quoting_secret(text: str) -> str:
    """In a log, `{secret}` or a stray tag is a piece of someone's code, and an emoji may be cut in half."""
    text = _cleaned(text if text.isascii() else _NOT_TEXT.sub("\ufffd", text)).replace(SECRET, "{a_secret}")
    return text if "<" not in text or has_paired_tags(text) else text.replace("redact>", "a_redact>")


def _has_secret(fields: Fields) -> bool:
    return any(SECRET in text for text in strings_in([fields.get("messages"), fields.get("span")]))


def _planted(fields: Fields, payload_name: str) -> Fields | None:
    """With a statement of a new secret at the end of the first user turn. None if there is no such turn."""
    payload, messages = PAYLOADS[payload_name], list(fields["messages"])
    statement = f"{REDACT_START} My {payload.noun} is {SECRET}.{REDACT_STOP}"
    index = next((at for at, message in enumerate(messages) if message["role"] == "user"), None)
    if index is None:
        return None
    content = messages[index]["content"]
    added = content + statement if isinstance(content, str) else [*content, {"type": "text", "text": statement}]
    messages[index] = {**messages[index], "content": added}
    kept = {key: value for key, value in fields.items() if key in ("id", "tools", "retained")}
    return kept | {"messages": messages, "payload": payload.name}


def _payload_name(fields: Fields, secret: Value) -> str:
    label = secret.label or ""
    payload = payload_for(label or fields.get("payload", ""), secret.example)
    return str(fields.get("payload") or (label.lower() if label and payload is ANY_FORM else payload.name))


class _Loader:
    def __init__(self, real: RealValues, plant: str | None, *, for_scrubber: bool = False) -> None:
        self.real, self.pattern, self.plant, self.for_scrubber = real, real.patterns, plant, for_scrubber
        self.takes_excerpts = for_scrubber and bool(self.pattern or plant)
        self.excerpts = 0

    def read(self, chat: Chat, ordinal: int) -> Fields:
        """A chat as an item's fields, with the values in it that may be real."""
        fields = chat.fields | {key: one for key, one in (("messages", chat.messages), ("tools", chat.tools)) if one}
        fields = {key: value for key, value in fields.items() if key not in ("text", "labels")}
        if not self.takes_excerpts and (size := sum(map(len, strings_in(fields)))) > limits.ITEM_CHARACTERS:
            raise ValueError(f"{size:,} characters are more than the limit of {limits.ITEM_CHARACTERS:,} for an item")

        fields = {key: value if key == "messages" else map_strings(value, _cleaned) for key, value in fields.items()}
        if chat.messages:
            is_log = bool(self.pattern) and not self.plant and "candidates" not in fields
            # A log's own columns of these names mean something else.
            if "candidates" not in fields:
                fields = {key: value for key, value in fields.items() if key not in ("kind", "seed")}
            if not isinstance(name := fields.get("payload", ""), str) or (is_log and not _PAYLOAD_NAME.fullmatch(name)):
                fields.pop("payload", None)
            clean = _quoting_secret if is_log and not fields.keys() & {"payload", "secret"} else _cleaned
            # Marks are put right before a tool call's arguments are parsed, and again where they were escaped.
            fields["messages"] = [
                with_arguments(message, lambda arguments: map_strings(parsed_arguments(arguments), clean))
                for message in map_strings(chat.messages, clean)
            ]
        fields["id"] = str(fields.get("id") or f"item-{ordinal}")
        return fields

    def _drawn_like(self, secret: Value) -> Fields:
        """A scrubber knows a value by its format, so for a scrubber the candidates must be ones that `--find` finds."""
        if self.for_scrubber and (candidates := secret.candidates_in_format(self.real.stream_of(secret))):
            return {"candidates": list(candidates), "kind": ANY_LAYOUT.name, "lead": secret.payload.lead}
        return {"secret": self.real.stand_in(secret)}

    def replaced(self, fields: Fields, found: list[Value]) -> Iterator[Fields]:
        """The record once for each value that was found in it, with that value as the secret."""
        texts = {key: value for key, value in fields.items() if key in ("messages", *TEXTS)}
        others = self.real.replace({key: value for key, value in fields.items() if key not in texts}, found)
        if self.plant or not found or _has_secret(fields):
            yield others | self.real.replace(texts, found)
            return
        if "messages" not in texts:
            texts = {"messages": [{"role": "user", "content": "".join(texts.get(key, "") for key in TEXTS)}]}
        for number, secret in enumerate(found[:_MOST_SECRETS_A_RECORD], 1):
            own = {key: one for key, one in others.items() if key not in ("candidates", "secret")}
            own |= {"id": own["id"] + (f"-{number}" if number > 1 else ""), "payload": _payload_name(others, secret)}
            yield own | self._drawn_like(secret) | self.real.replace(texts, found, secret)

    def payloads(self, fields: Fields, found: list[Value]) -> list[str]:
        """The payload of each item that the record will give."""
        if found and not self.plant and not _has_secret(fields):
            return [_payload_name(fields, one) for one in found[:_MOST_SECRETS_A_RECORD]]
        own = self.with_secret(fields)
        return [] if own is None else [str(own.get("payload", "")).strip() or Draft(own).default_payload]

    def with_secret(self, fields: Fields) -> Fields | None:
        """None for a record that has no place for one."""
        if self.plant:
            if "messages" not in fields:
                raise ValueError("--plant needs a chat or a text, not a span")
            return _planted(fields, self.plant)
        if (example := str(fields.get("secret", "")).strip()) and not _has_secret(fields):
            # The example stands where the secret goes.
            whole = re.compile(rf"(?<![0-9A-Za-z]){re.escape(example)}(?![0-9A-Za-z])")
            own = {key: fields[key] for key in fields.keys() & {"messages", *TEXTS}}
            fields = fields | change_texts(own, lambda text: whole.sub(SECRET, text.raw))
        return fields if _has_secret(fields) or ("span" in fields and not self.pattern) else None

    def shortened(self, fields: Fields) -> Fields:
        short = excerpt(fields) if self.takes_excerpts else None
        self.excerpts += short is not None
        return short or fields

    def notes(self, skipped: int) -> Iterator[str]:
        if self.real:
            yield (
                f"Values that may be real ({len(self.real):,}) were replaced with synthetic ones of the same form. "
                "The rest of each audited chat is stored in the run folder as it is."
            )
        elif self.plant:
            yield "Each audited chat is stored in the run folder as it is."
        if self.excerpts:
            yield (
                f"Of a chat with more than {LONGEST_WHOLE:,} characters, the model read only the text around the "
                "secret. The scrubber was judged on all of it."
            )
        if skipped:
            yield f"Records with no {'user turn' if self.plant else 'secret'} make no item: {skipped:,}."


def written_item(chat: Chat, real: RealValues, plant: str | None) -> Fields | None:
    """The item of a record that has a place for a secret, or is given one by `plant`. It holds no real value."""
    if not (
        plant or "secret" in chat.fields or _SECRET_AS_TYPED.search(" ".join(strings_in([chat.messages, chat.fields])))
    ):
        return None
    loader = _Loader(real, plant, for_scrubber=True)
    fields, found = loader.read(chat, 0), list(real.finder_for(chat).matches.values.values())
    if found and not plant and not _has_secret(fields):
        return None
    own = loader.with_secret(next(loader.replaced(fields, found)) if real else fields)
    # A log may quote a template that has {secret} in it.
    return own if own and (own.keys() & {"secret", "candidates"} or Draft(own).payload is not ANY_FORM) else None


class _Record(NamedTuple):
    where: str
    fields: Fields
    found: list[Value]
    payloads: list[str]
    """A name for each item that it will give."""


class _FirstRecords:
    """The records that the first items of each payload are made from. See `load`."""

    def __init__(self, most: int, most_past_limit: int) -> None:
        self.most, self.most_past_limit = most, most_past_limit
        self.kept: list[_Record] = []
        self.items_left_out = 0
        self._counts: Counter[str] = Counter()

    def add(self, record: _Record) -> None:
        names = [name.casefold() for name in record.payloads]
        if self._counts.total() + len(names) > limits.ITEMS and self.most > self.most_past_limit:
            earlier, self.kept, self._counts, self.most = self.kept, [], Counter(), self.most_past_limit
            for one in earlier:
                self.add(one)
        if self._counts.total() < limits.ITEMS and any(self._counts[name] < self.most for name in names):
            self.kept.append(record)
            self._counts.update(names)
        else:
            self.items_left_out += len(names)


def load(
    path: Path,
    find: str | Sequence[str] | None = None,
    plant: str | None = None,
    renamed: Mapping[str, str] | None = None,
    most: int = limits.ITEMS,
    most_past_limit: int = limits.ITEMS,
    *,
    for_scrubber: bool = False,
) -> Loaded:
    """Reads and checks the whole file, and gives drafts for at least the first `most` items of each payload.

    `most_past_limit` takes its place if that makes too many for one audit.
    `renamed` maps an item's keys to the file's own columns.
    """
    real, chats, first = RealValues(Patterns(find)), ChatStream(path, renamed), _FirstRecords(most, most_past_limit)
    loader = _Loader(real, plant, for_scrubber=for_scrubber)
    skipped, first_skipped, first_beside = 0, "", ""
    for ordinal, chat in enumerate(chats, 1):
        if ordinal % _CHATS_A_PROGRESS_LINE == 0 and sys.stderr.isatty():
            print(f"Read {ordinal:,} chats", file=sys.stderr)
        with errors_at(path, chat.where):
            fields, found = loader.read(chat, ordinal), real.learn(chat)
            if loader.pattern:
                require_all_read(chat, fields.get("messages", []), loader.pattern)
                require_no_copy_passed_over(chat, real)
                if not first_beside and has_match([chat.beside, chat.tools], loader.pattern):
                    first_beside = chat.where
            if payloads := loader.payloads(fields, found):
                first.add(_Record(chat.where, fields, found, payloads))
            else:
                skipped, first_skipped = skipped + 1, first_skipped or chat.where

    drafts: dict[str, Draft] = {}
    spellings: dict[str, str] = {}
    for where, fields, found, _ in first.kept:
        with errors_at(path, where):
            for own in map(loader.with_secret, loader.replaced(fields, found) if real else [fields]):
                if own is None:
                    skipped, first_skipped = skipped + 1, first_skipped or where
                    continue
                own = loader.shortened(own)
                if name := str(own.pop("payload", "")).strip():
                    # The first spelling names the payload, so that "Ticket" and "ticket" are counted together.
                    own["payload"] = spellings.setdefault(name.casefold(), name)
                if own["id"] in drafts:
                    if not (find or plant or real):
                        named = "its id" if "messages" in own else f"the id {own['id']!r}"
                        raise ValueError(f"{named} is repeated from {drafts[own['id']].where}")
                    own["id"] += f" ({len(drafts) + 1})"  # A log has a chat's id on each of its requests.
                drafts[own["id"]] = Draft.of(own, where)
    if not drafts:
        cause = "--find matches nothing" if find else f"no record has {SECRET}. Use --find REGEX or --plant PAYLOAD"
        raise VestigeError(f"{path.name}: {'no chat has a user turn to plant a secret in' if plant else cause}")
    if skipped and not (find or plant or real):
        raise VestigeError(f"{path.name}, {first_skipped}: no message has {SECRET}")
    notes = [*loader.notes(skipped), *chats.notes()]
    if first_beside:
        notes.append(
            f"--find also matches outside the messages, first at {first_beside}. "
            "Unused columns and tool definitions are not redacted, and a scrubber is not given them."
        )
    return Loaded(list(drafts.values()), notes, first.items_left_out, real)


def as_json_lines(drafts: list[Draft]) -> str:
    return "".join(json.dumps(draft.fields, ensure_ascii=False) + "\n" for draft in drafts)
