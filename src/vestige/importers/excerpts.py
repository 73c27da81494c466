"""A scrubber is judged on whole chats without the model, so the model needs only an excerpt of a long one."""

import re
from typing import Any

from vestige.core.conversation import REDACT_START, REDACT_STOP, strings_in
from vestige.core.secret_forms import PLACEHOLDER
from vestige.store.item import SECRET

LONGEST_WHOLE, _AROUND = 24_000, 200
"""In characters. At one token a character, the first fits a bundled model's context."""
_SPAN = re.compile(f"{REDACT_START}.*?{REDACT_STOP}", re.DOTALL)
_MARK = re.compile(f"{REDACT_START}|{REDACT_STOP}|{PLACEHOLDER.pattern}")


def excerpt(fields: dict[str, Any]) -> dict[str, Any] | None:
    """The item as one user turn: its secret's first span, and the text around that. None if it can stay whole."""
    if sum(map(len, strings_in([fields.get("messages"), fields.get("tools")]))) <= LONGEST_WHOLE:
        return None
    spans = (span for text in strings_in(fields.get("messages")) for span in _SPAN.finditer(text))
    if not (span := next((span for span in spans if SECRET in span[0]), None)):
        return None
    before, after = _MARK.split(span.string[: span.start()])[-1], _MARK.split(span.string[span.end() :])[0]
    message = {"role": "user", "content": before[-_AROUND:] + span[0] + after[:_AROUND]}
    return {key: value for key, value in fields.items() if key != "tools"} | {"messages": [message]}
