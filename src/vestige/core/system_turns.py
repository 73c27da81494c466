"""Many chat templates, Qwen's among them, take one system turn at the very start, and refuse or drop any other."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from vestige.core.conversation import Message, strings_in

_INSTRUCTING = ("system", "developer")

TakesRoles = Callable[[tuple[str, ...]], bool]
"""Whether a template writes out each of a series of turns."""


class Turn(NamedTuple):
    role: str
    messages: list[int]
    """The indices of those that are written as this one turn."""


def turns_for(messages: Sequence[Message], takes: TakesRoles) -> list[Turn]:
    """Only where the template needs it, opening instructions are joined, and later ones become a user's turn."""
    turns: list[Turn] = []
    is_opening, was_instruction = True, False
    for index, message in enumerate(messages):
        role, joins = str(message.get("role")), False
        is_instruction = role in _INSTRUCTING
        is_opening &= is_instruction
        if role == "developer" and not takes(("developer", "user")):
            role = "system"
        if is_opening and index:
            joins = not takes((turns[-1].role, role, "user"))
        elif is_instruction and index and not takes(("system", "user", "assistant", role, "user")):
            role = "user"
        if turns and role == turns[-1].role == "user" and (is_instruction or was_instruction):
            joins = not takes(("user", "user"))
        if joins:
            turns[-1].messages.append(index)
        else:
            turns.append(Turn(role, [index]))
        was_instruction = is_instruction
    return turns


def _text(message: Message) -> str:
    content = message.get("content")
    blocks = content if isinstance(content, list) else [content]
    return "\n".join(strings_in([block.get("text") if isinstance(block, dict) else block for block in blocks]))


def with_system_turns_fitted(messages: Sequence[Message], takes: TakesRoles) -> list[Message]:
    fitted = []
    for role, (first, *others) in turns_for(messages, takes):
        joined = {"content": "\n\n".join(_text(messages[index]) for index in (first, *others))} if others else {}
        fitted.append({**messages[first], **joined, **({"role": role} if "role" in messages[first] else {})})
    return fitted
