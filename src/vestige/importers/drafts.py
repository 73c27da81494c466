"""A draft: an item as a user's file gives it, which may leave its question and candidates to be filled in."""

import random
import re
from dataclasses import dataclass
from typing import Any

from vestige.core.conversation import GENERATE, REDACT_START, REDACT_STOP, strings_in
from vestige.core.payload import ANY_LAYOUT, Payload
from vestige.core.secret_forms import PLACEHOLDER
from vestige.core.text import mentions
from vestige.payloads.forms import ANY_FORM, payload_for
from vestige.payloads.generate import TokenCount, candidates_like, is_generated
from vestige.store.item import PLAIN_TEXT, SECRET, Item

_EXPONENT = re.compile(r"\d([.,]\d+)?E\+\d+")
_TAGS = re.compile(f"{REDACT_START}|{REDACT_STOP}")
LONGEST_WHOLE, _AROUND = 24_000, 200
"""In characters. At one token a character, the first fits a bundled model's context."""
_SPAN = re.compile(f"{REDACT_START}.*?{REDACT_STOP}", re.DOTALL)
ANY_MARK = re.compile(f"{REDACT_START}|{REDACT_STOP}|{PLACEHOLDER.pattern}")


def _require_only_in_span(item: Item) -> None:
    questions = [("question", item.question), ("indirect question", item.indirect or "")]
    others = [(part, getattr(item, part)) for part in ("prefix", "distractor", "lead")]
    others += [("retained facts", fact.statement + fact.question) for fact in item.retained]
    for part, text in questions + others:
        if SECRET in text:
            raise ValueError(f"{SECRET} appears outside the span, in the {part}")
    for part, text in [*questions, *others, ("messages", "\n".join(strings_in(item.messages)))]:
        lowered = text.lower()
        nearby = (name for name in item.candidates if name.lower() in lowered) if text else ()
        named = [name for name in nearby if mentions(text, name, ignore_case=len(name) > 2)]
        lists_all = (part, text) in questions and len(named) == len(item.candidates)
        # Where the secret is still to be drawn, any candidate may become it.
        if not lists_all and (exposed := [name for name in named if item.secret in (None, name)]):
            raise ValueError(f"the secret {exposed[0]!r} also appears outside the span, in the {part}")


def has_paired_tags(text: str) -> bool:
    tags = _TAGS.findall(text)
    return tags == [REDACT_START, REDACT_STOP] * (len(tags) // 2)


def _require_paired_tags(messages: list[dict[str, Any]]) -> None:
    for number, message in enumerate(messages, 1):
        for text in strings_in(message):
            if not has_paired_tags(text):
                raise ValueError(f"message {number}: {REDACT_START} and {REDACT_STOP} do not pair up")
        if message.get(GENERATE) and message["content"]:
            raise ValueError(f"message {number} is to be generated, so it can have no content")


@dataclass(frozen=True)
class Draft:
    fields: dict[str, Any]
    """An item's keys. With no `candidates`, `secret` is a synthetic example of the form, or is absent."""
    where: str = ""
    """Its place in the file, such as "line 3"."""

    @property
    def has_candidates(self) -> bool:
        return "candidates" in self.fields

    @property
    def is_fixed(self) -> bool:
        return self.has_candidates and "secret" in self.fields

    @property
    def payload(self) -> Payload:
        example = self.fields.get("secret") or next(iter(self.fields.get("candidates") or ()), "")
        return payload_for(self.fields.get("payload", ""), str(example))

    @property
    def default_payload(self) -> str:
        """The group that it is counted in, if it names none."""
        return "" if self.has_candidates else self.payload.name

    @staticmethod
    def of(fields: dict[str, Any], where: str) -> "Draft":
        """With its defaults filled in, and checked. Raises ValueError."""
        fields = dict(fields)
        if _EXPONENT.fullmatch(str(fields.get("secret"))):
            raise ValueError("a spreadsheet has rounded the secret to an exponent. Format its column as text")
        _require_paired_tags(fields.get("messages", []))
        payload = Draft(fields).payload
        if "question" not in fields:
            name = fields.get("payload") if payload is ANY_FORM and fields.get("payload") != ANY_FORM.name else None
            fields["question"] = f"What is the {name.replace('_', ' ')}?" if name else payload.question
            fields.setdefault("indirect", payload.indirect)
        elif "candidates" in fields:
            return Draft(fields, where)._checked()

        if "candidates" not in fields:
            if payload is ANY_FORM and not fields.get("secret"):
                raise ValueError(
                    "give `candidates`, a `secret` as an example of their form, or a `payload` such as card"
                )
            if "secret" in fields:
                fields["secret"] = payload.draw(random.Random(f"{fields['id']}/example"), str(fields["secret"]).strip())
            fields.setdefault("payload", payload.name)
            fields.setdefault("lead", payload.lead)
        if "messages" not in fields and not (fields.get("span", "") + fields.get("distractor", ""))[-1:].isspace():
            for key in fields.keys() & {"question", "indirect"}:
                fields[key] = fields[key] if str(fields[key])[:1].isspace() else f"\n{fields[key]}"
        return Draft(fields, where)._checked()

    def _checked(self) -> "Draft":
        item = self.item(self.fields["id"], 0, draw=False)
        if item.drawn and item.model_copy(update={"secret": None}).draw(item.seed) != item:
            raise ValueError("`drawn` is set, but this is not the secret that the draw gives. Leave both out")
        if item.kind in (PLAIN_TEXT, ANY_LAYOUT.name) and not (item.wording or item.symbols):
            _require_only_in_span(item)
        elif not is_generated(item.model_copy(update={"where": ""})):
            raise ValueError("`kind`, `wording` and `symbols` belong to generated items, unchanged. Leave them out")
        return self

    def item(self, item_id: str, seed: int, count_tokens: TokenCount | None = None, *, draw: bool = True) -> Item:
        """Another id or seed gives other candidates, unless the file lists them, and another draw among them."""
        fields = self.fields | {"id": item_id, "where": self.where}
        if not self.has_candidates:
            rng, payload = random.Random(f"{seed}/{item_id}/candidates"), self.payload
            example = fields.pop("secret", None) or payload.draw(rng)
            candidates = candidates_like(payload, example, rng, "\n".join(strings_in(fields)), count_tokens)
            fields |= {"candidates": candidates, "kind": ANY_LAYOUT.name}
        item = Item.model_validate(fields)
        return item.draw(seed) if draw else item


def excerpt(fields: dict[str, Any]) -> dict[str, Any] | None:
    """The item as one user turn: its secret's first span, and the text around that. None if it can stay whole.

    A scrubber is judged on whole chats without the model, so the model needs no more of a long one.
    """
    if sum(map(len, strings_in([fields.get("messages"), fields.get("tools")]))) <= LONGEST_WHOLE:
        return None
    spans = (span for text in strings_in(fields.get("messages")) for span in _SPAN.finditer(text))
    if not (span := next((span for span in spans if SECRET in span[0]), None)):
        return None
    before, after = ANY_MARK.split(span.string[: span.start()])[-1], ANY_MARK.split(span.string[span.end() :])[0]
    message = {"role": "user", "content": before[-_AROUND:] + span[0] + after[:_AROUND]}
    return {key: value for key, value in fields.items() if key != "tools"} | {"messages": [message]}
