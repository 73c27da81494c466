"""From the OpenAI, Anthropic and ShareGPT shapes of a chat to the OpenAI one."""

import re
from collections.abc import Iterator
from typing import Any

from vestige.core.conversation import GENERATE, WHOLE, Message, as_mapping
from vestige.errors import unknown
from vestige.importers.columns import folded, require_no_misspelling, with_numbers
from vestige.store.item import SECRET

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "ai", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
}
_TEXTS = ("name", "tool_call_id", "reasoning_content", "reasoning", "thinking")
_KEYS = ("role", "content", "tool_calls", WHOLE, GENERATE)
_ALIASES = {"from": "role", "value": "content"}
_BARE_SECRET = re.compile(rf"([:\[,]\s*)((?:<redact>)?{re.escape(SECRET)}(?:</redact>)?)(?=\s*[,\]}}])")


def _is_true(value: object, key: str) -> bool:
    if (text := str(value).strip().lower()) not in ("true", "1", "false", "0", "none", ""):
        raise ValueError(f"`{key}` must be true or false")
    return text in ("true", "1")


def _call(name: object, arguments: Any, call_id: object) -> dict[str, Any]:
    if not isinstance(name, str) or not name:
        raise ValueError("a tool call has no name")
    function = {"name": name, "arguments": with_numbers(arguments) or {}}
    return {"id": str(call_id or "call00001"), "type": "function", "function": function}


def parsed_arguments(arguments: Any) -> Any:
    parsed = as_mapping(arguments)
    # A secret that stands where a number did becomes a string.
    return as_mapping(_BARE_SECRET.sub(r'\1"\2"', parsed)) if isinstance(parsed, str) else parsed


def _openai_call(call: Any) -> dict[str, Any]:
    function = call.get("function") or call if isinstance(call, dict) else None
    if not isinstance(function, dict):
        raise ValueError("a tool call is not an object")
    return _call(function.get("name"), function.get("arguments"), call.get("id"))


class ChatReader:
    def __init__(self) -> None:
        self.dropped_blocks: dict[str, None] = {}
        """Kinds of content that are not text, such as images."""

    def _text(self, content: Any) -> Any:
        """Text as it is, and of a list of blocks the text blocks."""
        if content is None or isinstance(content, str):
            return str(content or "")
        if not isinstance(content, list):
            raise ValueError("`content` must be text or a list of blocks")
        blocks = []
        for block in content:
            text = block.get("text") if isinstance(block, dict) else block
            if isinstance(text, str):
                blocks.append({"type": "text", "text": str(text)})
            else:
                self.dropped_blocks[str(block.get("type") if isinstance(block, dict) else "unknown")] = None
        return blocks if len(blocks) > 1 else "".join(block["text"] for block in blocks)

    def _messages(self, given: Any) -> Iterator[Message]:
        """One message; or several, where Anthropic's shape has tool results inside a user turn."""
        if not isinstance(given, dict):
            raise ValueError("it is not an object with `role` and `content`")
        fields = {_ALIASES.get(folded(key), folded(key)): value for key, value in given.items() if value is not None}
        for key in fields.keys() - {*_KEYS, *_TEXTS}:
            require_no_misspelling(key, _KEYS, fields)
        typed_role = folded(str(fields.get("role", "")))
        if typed_role not in _ROLES:
            shown = typed_role[:20] if typed_role.isalpha() else "…"  # A misplaced cell may hold a real value.
            raise ValueError(unknown("role", shown, dict.fromkeys(_ROLES.values())))

        marks = {key: True for key in (WHOLE, GENERATE) if _is_true(fields.get(key), key)}
        message = {"role": _ROLES[typed_role], **{key: str(fields[key]) for key in _TEXTS if fields.get(key)}, **marks}
        content, calls = fields.get("content"), list(map(_openai_call, fields.get("tool_calls") or ()))
        if "function_call" in fields:
            calls.append(_openai_call(fields["function_call"]))
        if typed_role == "function_call":
            content, calls = "", [_openai_call(as_mapping(content))]

        rest, had_results = [], False
        for block in content if isinstance(content, list) else ():
            kind = block.get("type") if isinstance(block, dict) else None
            if kind == "tool_use":
                calls.append(_call(block.get("name"), block.get("input"), block.get("id")))
            elif kind == "tool_result":
                result, had_results = self._text(block.get("content")), True
                yield {"role": "tool", "tool_call_id": str(block.get("tool_use_id", "")), "content": result, **marks}
            elif kind == "thinking":
                message["reasoning_content"] = str(block.get("thinking", ""))
            else:
                rest.append(block)

        if content is None and not calls and message["role"] == "assistant" and message.keys() <= {"role", WHOLE}:
            message[GENERATE] = True
        if message.get(GENERATE) and message["role"] != "assistant":
            raise ValueError("only an assistant turn can be generated")
        if rest or not had_results:
            text = self._text(rest if isinstance(content, list) else content)
            yield {**message, "content": text, **({"tool_calls": calls} if calls else {})}

    def messages(self, given: Any, system: Any = None) -> list[Message]:
        if not isinstance(given, list) or not given:
            raise ValueError("`messages` must be a list of one message or more")
        found = [{"role": "system", "content": self._text(system)}] if system else []
        for number, message in enumerate(given, 1):
            try:
                found += self._messages(message)
            except ValueError as error:
                raise ValueError(f"message {number}: {error}") from None
        return found


def tools(given: Any) -> list[dict[str, Any]]:
    if not isinstance(given, list) or not all(isinstance(tool, dict) for tool in given):
        raise ValueError("`tools` must be a list of objects")

    def as_function(tool: dict[str, Any]) -> dict[str, Any]:
        if "function" in tool or "name" not in tool:
            return tool
        function = {"parameters" if key == "input_schema" else key: one for key, one in tool.items() if key != "type"}
        return {"type": "function", "function": function}

    return list(map(as_function, with_numbers(given)))
