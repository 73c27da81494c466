"""A coding agent's transcript: the file is one chat, with an event on each line. Claude Code and Codex write these."""

from collections.abc import Iterable, Iterator
from typing import Any

from vestige.core.conversation import strings_in
from vestige.importers.metadata import by_plain_key, metadata_name, plain_key
from vestige.importers.parts import RawChat, has_text
from vestige.importers.records import Record

_BOOKKEEPING = {
    *("file-history-snapshot", "progress", "permission-mode", "ai-title", "custom-title", "last-prompt"),
    *("session_meta", "turn_context", "event_msg", "compacted", "session", "model_change", "thinking_level_change"),
}
"""Events that the model does not read. Of these, only the fields in `_SAID` can hold a message."""
_SAID = ("instructions", "base_instructions", "user_instructions", "developer_instructions", "message", "text")
_ABOUT_EVENT = by_plain_key("""
    cwd git_branch git user_type entrypoint slug subtype level operation permission_mode record_type session_id
    parent_uuid leaf_uuid request_id agent_id prompt_id project_hash start_time last_updated kind tool_use_result
    thinking_metadata todos conversation_id chat_id thread_id
""")
"""`toolUseResult` is a tool's result once more, as the terminal shows it."""
_ROLE_TYPES = ("user", "assistant", "gemini", "human", "ai", "tool")
_CHAT_IDS = ("conversation_id", "conversationId", "chat_id", "chatId", "thread_id", "threadId")
_ITEMS = ("_call", "_call_output", "reasoning")


def _message_of(event: dict[str, Any]) -> dict[str, Any] | None:
    kind, message = event.get("type"), event.get("message")
    if kind == "response_item" and isinstance(event.get("payload"), dict):
        return dict(event["payload"])
    if isinstance(message, dict) and (role := message.get("role") or event.get("role") or kind):
        return message | {"role": role} if message.keys() & {"role", "content"} else None
    is_bare = event.keys() & {"role", "from"} or (kind in _ROLE_TYPES and event.keys() & {"content", "data"})
    if is_bare or (isinstance(kind, str) and kind.endswith(_ITEMS)):
        return {key: value for key, value in event.items() if plain_key(key) not in _ABOUT_EVENT}
    return None


def is_message(event: Any) -> bool:
    return isinstance(event, dict) and _message_of(event) is not None


def _unsaid(event: dict[str, Any], said: set[str]) -> Iterator[Any]:
    """The text of an event that is no message, unless a message has the same."""
    if str(event.get("type")) in _BOOKKEEPING:
        payload = event.get("payload")
        values = [payload.get(key) for key in _SAID] if isinstance(payload, dict) else []
    else:
        values = [
            value
            for key, value in event.items()
            if plain_key(key) not in _ABOUT_EVENT and not metadata_name(key, value)
        ]
    for value in filter(has_text, values):
        texts = {text.strip() for text in strings_in(value)}
        if not texts <= said:
            said |= texts
            yield value


def by_chat(records: Iterable[Record]) -> Iterable[list[Record]]:
    """A table of messages holds many chats, and says for each row which one it belongs to."""
    chats: dict[str, list[Record]] = {}
    for record in records:
        own = record.fields if isinstance(record.fields, dict) and "role" in record.fields else {}
        chats.setdefault(next((str(own[key]) for key in _CHAT_IDS if key in own), ""), []).append(record)
    return chats.values()


def source(records: Iterable[Record]) -> RawChat:
    """Events stay in the file's order, those of a subagent or of a branch that was left among them."""
    events = []
    for where, event in records:
        if not isinstance(event, dict):
            raise ValueError(f"{where} is not an object, as the events of a transcript are")
        events.append((where, event, _message_of(event)))
    said = {text.strip() for *_, message in events for text in strings_in(message)}
    found = RawChat(
        [],
        splits_replies=True,
        unread="a transcript's bookkeeping and repeats",
        raw=[(where, event) for where, event, _ in events],
    )
    for where, event, message in events:
        if message is None and (unsaid := list(_unsaid(event, said))):
            payload = event.get("payload")
            kind = payload.get("type") if isinstance(payload, dict) else None
            role = "user" if kind == "user_message" else "assistant" if kind == "agent_message" else "system"
            message = {"role": role, "content": unsaid}
        if message is not None:
            found.messages.append(message)
            found.places.append(where)
    return found
