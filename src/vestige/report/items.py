"""Items in a terminal, before any model is loaded."""

import json
import re
from collections.abc import Iterator

from rich.console import Console
from rich.table import Table
from rich.text import Text

from vestige.core import conversation as marks
from vestige.core.conversation import Conversation, Message, strings_in
from vestige.importers.load import Loaded
from vestige.report.terminal import plain, table
from vestige.report.text import counted
from vestige.store.withheld import WITHHELD

MOST_ITEMS, _MOST_MESSAGES, _MOST_CHARACTERS = 20, 30, 400


def _spans(conversation: Conversation) -> int:
    return sum(
        1 if message.get(marks.WHOLE) else "".join(strings_in(message)).count(marks.SPAN_START)
        for message in conversation.messages
    )


def _echoes(conversation: Conversation) -> Iterator[str]:
    for number, message in enumerate(conversation.messages, 1):
        if marks.SECRET_START in "".join(strings_in(Conversation((message,)).without_spans().messages)):
            yield f"message {number} ({message['role']})"


def _values_alone(text: str, start: str, stop: str) -> str:
    """Only the marks, and the synthetic values between `start` and `stop`."""
    pieces = re.split(
        f"({start}[^{marks.SPAN_START}{marks.SPAN_STOP}{start}{stop}]*{stop}|{marks.MARKS.pattern})", text
    )
    return "".join(piece if at % 2 else WITHHELD * bool(piece.strip()) for at, piece in enumerate(pieces))


def _shown(message: Message, value_marks: tuple[str, str] | None) -> Text:
    """With `value_marks`, the chat's own text is withheld."""
    calls = [json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", ())]
    content = message["content"]
    blocks = [content] if isinstance(content, str) else [block["text"] for block in content]
    text = " ".join(filter(None, (message.get("reasoning_content"), *blocks, *calls)))
    if value_marks:
        text = _values_alone(text, *value_marks)
    text = text or "(left to the model)" * bool(message.get(marks.GENERATE))
    if message.get(marks.WHOLE):
        text = f"{marks.SPAN_START}{marks.MARKS.sub('', text)}{marks.SPAN_STOP}"
    parts = [marks.MARKS.sub("", part) for part in marks.MARKED_SPAN.split(text)]
    half = _MOST_CHARACTERS // 2
    parts = [part if len(part) <= 2 * half else f"{part[:half]} … {part[-half:]}" for part in parts]
    return Text.assemble(*(plain(f"⟦{part}⟧", "bold red") if at % 2 else plain(part) for at, part in enumerate(parts)))


def show_items(console: Console, loaded: Loaded, *, show_text: bool) -> None:
    drafts, count = loaded.drafts[:MOST_ITEMS], len(loaded.drafts) + loaded.left_out
    items = [draft.item(draft.fields["id"], 0) for draft in drafts]
    conversations = [Conversation.of_item(item, item.secret or "", item.question) for item in items]
    lines = [
        (
            item.where,
            *[item.id] * show_text,
            item.payload,
            _spans(chat),
            ", ".join(_echoes(chat)) or "none",
            item.secret,
            item.question.strip() if show_text or item.question.strip() == draft.payload.question else "(your own)",
        )
        for draft, item, chat in zip(drafts, items, conversations, strict=True)
    ]
    more = f", of which the first {len(items)} are shown" if count > len(items) else ""
    console.print(plain(f"{counted(count, 'item')}{more}.\n"))
    headers = ("where", *["id"] * show_text, "payload", "spans", "echoes", "a secret", "question")
    console.print(table(headers, lines), "")

    # Where the file marks no spans, each copy of the value is one. A plain `span` is withheld whole.
    texts = strings_in(items[0].messages)
    has_spans = not items[0].messages or any(marks.REDACT_START in text for text in texts)
    has_spans |= any(message.get(marks.WHOLE) for message in items[0].messages or ())
    value_marks = (marks.SECRET_START, marks.SECRET_STOP) if has_spans else (marks.SPAN_START, marks.SPAN_STOP)
    console.print(plain(f"The first item, with ⟦its spans⟧{'' if show_text else ' (--show-text shows its text)'}:"))
    grid = Table.grid(padding=(0, 2))
    grid.add_column(no_wrap=True)
    grid.add_column(overflow="fold")
    for message in conversations[0].messages[:_MOST_MESSAGES]:
        grid.add_row(plain(message["role"], "bold"), _shown(message, None if show_text else value_marks))
    console.print(grid)
    for note in loaded.notes:
        console.print(Text.assemble(plain("Note  ", "bold"), plain(note)))
