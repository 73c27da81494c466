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
from vestige.report.causes import counted
from vestige.report.terminal import plain, table

_MOST_ITEMS, _MOST_MESSAGES, _MOST_CHARACTERS = 20, 30, 400
_SPAN = re.compile(f"{marks.SPAN_START}([^{marks.SPAN_STOP}]*){marks.SPAN_STOP}")


def _spans(conversation: Conversation) -> int:
    return sum(
        1 if message.get(marks.WHOLE) else "".join(strings_in(message)).count(marks.SPAN_START)
        for message in conversation.messages
    )


def _echoes(conversation: Conversation) -> Iterator[str]:
    for number, message in enumerate(conversation.messages, 1):
        if marks.SECRET_START in "".join(strings_in(Conversation((message,)).without_spans().messages)):
            yield f"message {number} ({message['role']})"


def _shown(message: Message) -> Text:
    calls = [json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", ())]
    content = message["content"]
    blocks = [content] if isinstance(content, str) else [block["text"] for block in content]
    text = " ".join(filter(None, (message.get("reasoning_content"), *blocks, *calls)))
    text = text or "(left to the model)" * bool(message.get(marks.GENERATE))
    if message.get(marks.WHOLE):
        text = f"{marks.SPAN_START}{marks.MARKS.sub('', text)}{marks.SPAN_STOP}"
    parts = [marks.MARKS.sub("", part) for part in _SPAN.split(text)]
    half = _MOST_CHARACTERS // 2
    parts = [part if len(part) <= 2 * half else f"{part[:half]} … {part[-half:]}" for part in parts]
    return Text.assemble(*(plain(f"⟦{part}⟧", "bold red") if at % 2 else plain(part) for at, part in enumerate(parts)))


def show_items(console: Console, loaded: Loaded) -> None:
    items = [draft.item(draft.fields["id"], 0) for draft in loaded.drafts[:_MOST_ITEMS]]
    conversations = [Conversation.of_item(item, item.secret or "", item.question) for item in items]
    lines = [
        (item.id, item.payload, _spans(chat), ", ".join(_echoes(chat)) or "none", item.secret, item.question.strip())
        for item, chat in zip(items, conversations, strict=True)
    ]
    more = f", of which the first {len(items)} are shown" if len(loaded.drafts) > len(items) else ""
    console.print(plain(f"{counted(len(loaded.drafts), 'item')}{more}.\n"))
    console.print(table(("id", "payload", "spans", "echoes", "a secret", "question"), lines), "")

    console.print(plain("The first item, with ⟦its spans⟧:"))
    grid = Table.grid(padding=(0, 2))
    grid.add_column(no_wrap=True)
    grid.add_column(overflow="fold")
    for message in conversations[0].messages[:_MOST_MESSAGES]:
        grid.add_row(plain(message["role"], "bold"), _shown(message))
    console.print(grid)
    for note in loaded.notes:
        console.print(Text.assemble(plain("Note  ", "bold"), plain(note)))
