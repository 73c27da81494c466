"""From a chat's messages, in any format, to the OpenAI shape."""

import re
from collections.abc import Iterator
from difflib import get_close_matches
from typing import Any, NamedTuple

from vestige.core.conversation import GENERATE, WHOLE, Message, as_mapping, repeats_a_key
from vestige.errors import unknown
from vestige.importers.columns import require_no_misspelling, with_numbers
from vestige.importers.formats import langchain, openai, reader_of, responses
from vestige.importers.metadata import METADATA, plain_key
from vestige.importers.parts import (
    Block,
    BlockParser,
    BlockReader,
    Call,
    Part,
    PassedOver,
    Reasoning,
    Result,
    Text,
    as_text,
)
from vestige.store.item import SECRET

_ROLES = {
    **dict.fromkeys(("system", "developer", "info", "warning", "error"), "system"),
    **dict.fromkeys(("user", "human", "customer", "client"), "user"),
    **dict.fromkeys(
        ("assistant", "gpt", "chatgpt", "bot", "model", "gemini", "ai", "agent", "functioncall"), "assistant"
    ),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "toolresult"), "tool"),
}
_TEXTS = ("name", "tool_call_id", "reasoning_content", "reasoning", "thinking")
"""Chat templates read these fields, each under its own name."""
_KEYS = ("role", "content", "tool_calls", WHOLE, GENERATE)
_BESIDE_CONTENT: tuple[BlockReader, ...] = (
    lambda message: message.parts("parts"),
    lambda message: openai.calls(message, "tool_calls", "function_call", "tool_invocations"),
    openai.beside_content,
    langchain.beside_content,
)
_BARE_SECRET = re.compile(rf"([:\[,]\s*)((?:<redact>)?{re.escape(SECRET)}(?:</redact>)?)(?=\s*[,\]}}])")


class InBlock(str):
    """A text that the file has in a list of blocks. A scrubber gets it so, since many skip such lists."""


class _Turn(NamedTuple):
    fields: Message
    """Its role, and whatever else is not content."""
    parts: list[Part]


def parsed_arguments(arguments: Any) -> Any:
    """JSON text as a mapping, unless it has a key twice: that would lose a value."""
    if not isinstance(arguments, str) or repeats_a_key(arguments):
        return arguments
    parsed = as_mapping(arguments)
    # A secret that stands where a number did becomes a string.
    return as_mapping(_BARE_SECRET.sub(r'\1"\2"', parsed)) if isinstance(parsed, str) else parsed


def _is_true(value: object, key: str) -> bool:
    if (text := str(value).strip().lower()) not in ("true", "1", "false", "0", "none", ""):
        raise ValueError(f"`{key}` must be true or false")
    return text in ("true", "1")


def _role(typed: str) -> str:
    if role := _ROLES.get(plain_key(typed).removesuffix("chunk").removesuffix("message")):
        return role
    valid = dict.fromkeys(_ROLES.values())
    # Unless it is a slip of the keyboard, it may be a person's name or a misplaced cell.
    raise ValueError(unknown("role", typed if get_close_matches(typed.lower(), valid, cutoff=0.75) else "…", valid))


def _is_item(given: Any) -> bool:
    """Whether it is one of the Responses API's items that are no message, such as a call."""
    kind = given.get("type") if isinstance(given, dict) and not given.keys() & {"role", "from"} else None
    return isinstance(kind, str) and (kind == "reasoning" or "_" in kind or kind in ("compaction", "program"))


def _is_plain(given: Any) -> bool:
    """Most messages of a log are a role and a text, and need no reader."""
    return (
        type(given) is dict
        and len(given) == 2 + (given.get("role") == "tool" and bool(given.get("tool_call_id")))
        and given.get("role") in ("system", "user", "assistant", "tool")
        and "content" in given
        and all(type(value) is str for value in given.values())
    )


def _turn(given: Any, parser: BlockParser) -> _Turn:
    if _is_plain(given):
        return _Turn({key: one for key, one in given.items() if key != "content"}, [Text(given["content"])])
    if isinstance(given, list) and len(given) == 2:  # LangChain takes a pair as a message.
        given = {"role": given[0], "content": given[1]}
    if not isinstance(given, dict):
        raise ValueError("it is not an object with `role` and `content`")
    if _is_item(given):
        return _Turn({"role": responses.role_of_item(given["type"])}, parser.parts(given))

    message = Block(langchain.unwrapped(given), parser)
    typed_role = message.text("role", "from", "type")
    fields: Message = {}
    for key in _TEXTS:
        if isinstance(message.peek(key), str) and (text := message.text(key)):
            fields[key] = text
    fields |= {key: True for key in (WHOLE, GENERATE) if _is_true(message.take(key), key)}
    content = message.take("content", "value", "parts", "text")
    if plain_key(typed_role) == "functioncall":
        parts = list(openai.calls(Block({"call": as_mapping(content)}, parser), "call"))
    else:
        parts = parser.parts(content)
        if isinstance(content, list) and any(isinstance(one, dict) and one.get("type") == "text" for one in content):
            parts = [Text(InBlock(part.text)) if isinstance(part, Text) else part for part in parts]
    if message.left:
        parts = _with_other_fields(message, parts)
    for key in message.left:
        if plain_key(key) not in METADATA:
            present = [*(name for name in _KEYS if Block(given, parser).peek(name) is not None), *fields]
            require_no_misspelling(key, _KEYS, present + ["content"] * (content is not None))
    parts += message.rest()

    fields = {"role": _role(typed_role), **fields}
    if content is None and not parts and fields["role"] == "assistant" and fields.keys() <= {"role", WHOLE}:
        # A reply that a log has with no content was empty; only one that a person wrote so is left to the model.
        fields |= {} if message.left else {GENERATE: True}
    if fields.get(GENERATE) and fields["role"] != "assistant":
        raise ValueError("only an assistant turn can be generated")
    return _Turn(fields, parts)


def _with_other_fields(message: Block, content: list[Part]) -> list[Part]:
    """The Vercel AI SDK has the text in both `content` and `parts`, and LangChain has a call in up to three places."""

    def identity(part: Part) -> object:
        return part._replace(arguments=as_mapping(with_numbers(part.arguments))) if isinstance(part, Call) else part

    parts = content
    for reader in _BESIDE_CONTENT:
        more = list(reader(message)) if message.left else []
        known = {(type(part), repr(identity(part))) for part in parts} if more else set()
        parts = parts + [part for part in more if not known or (type(part), repr(identity(part))) not in known]
    return parts


def _written(part: Part) -> str:
    """For a part that stands where the OpenAI shape has room only for text."""
    if isinstance(part, Call):
        return f"{part.name}({as_text(part.arguments)})"
    return "\n".join(map(_written, part.content)) if isinstance(part, Result) else part.text


def _content(parts: list[Part]) -> Any:
    texts = list(map(_written, parts))
    return [{"type": "text", "text": text} for text in texts] if len(texts) > 1 else next(iter(texts), "")


def _message(fields: Message, parts: list[Part]) -> Message:
    if fields["role"] != "assistant":
        return {**fields, "content": _content(parts)}
    message = dict(fields)
    if thoughts := [part.text for part in parts if isinstance(part, Reasoning)]:
        whole = fields.get("reasoning_content", "")
        message["reasoning_content"] = "\n\n".join(
            filter(None, [whole, *(one for one in thoughts if one not in whole)])
        )
    message["content"] = _content([part for part in parts if isinstance(part, Text)])
    if calls := [part for part in parts if isinstance(part, Call)]:
        message["tool_calls"] = [
            {
                "id": call.id or "call00001",
                "type": "function",
                "function": {"name": call.name, "arguments": with_numbers(call.arguments) or {}},
            }
            for call in calls
        ]
    return message


def _messages(turn: _Turn) -> Iterator[Message]:
    """A tool's result is a message of its own: before the rest of a user's turn, or in its place within a reply."""
    waiting: list[Part]
    fields, waiting, had_results = turn.fields, [], False
    marks = {key: True for key in (WHOLE, GENERATE) if key in fields}
    for part in turn.parts:
        if not isinstance(part, Result):
            waiting.append(part)
            continue
        if fields["role"] == "assistant" and waiting:
            yield _message(fields, waiting)
            fields, waiting = {"role": "assistant", **marks}, []
        named = {"name": part.name} if part.name else {}
        result = {"role": "tool", "tool_call_id": part.call_id, **named, "content": _content(part.content), **marks}
        if fields["role"] == "tool":
            result, fields = (
                fields | {key: one for key, one in result.items() if one or key not in fields},
                {"role": "tool", **marks},
            )
        yield result
        had_results = True
    if waiting or not had_results or fields.keys() & _TEXTS:
        yield _message(fields, waiting)


def read_messages(
    placed: list[tuple[str, Any]], *, splits_replies: bool
) -> tuple[list[tuple[str, Message]], list[PassedOver]]:
    """From messages in any format. Each comes, and is returned, with its place in the record."""
    parser, turns, places = BlockParser(reader_of), list[_Turn](), list[str]()
    splits_replies = splits_replies or any(_is_item(given) for _, given in placed)
    for place, given in placed:
        parser.place = place
        try:
            turn = _turn(given, parser)
        except ValueError as error:
            raise ValueError(f"{place}: {error}") from None
        if splits_replies and turns and turns[-1].fields == turn.fields == {"role": "assistant"}:
            turns[-1].parts.extend(turn.parts)
        else:
            turns.append(turn)
            places.append(place)
    read = [(place, message) for place, turn in zip(places, turns, strict=True) for message in _messages(turn)]
    return read, parser.passed_over


def tools(given: Any) -> list[dict[str, Any]]:
    given = [given] if isinstance(given, dict) else given  # Gemini takes one tool without its list.
    if not isinstance(given, list) or not all(isinstance(tool, dict) for tool in given):
        raise ValueError("`tools` must be a list of objects")

    def as_functions(tool: dict[str, Any]) -> Iterator[dict[str, Any]]:
        if isinstance(declared := tool.get("functionDeclarations") or tool.get("function_declarations"), list):
            yield from tools(declared)
        elif isinstance(spec := tool.get("toolSpec"), dict):
            schema = spec.get("inputSchema")
            yield from tools([spec | {"inputSchema": schema.get("json", schema)} if isinstance(schema, dict) else spec])
        elif "function" in tool or "name" not in tool:
            yield tool
        else:
            schemas = ("inputschema", "parametersjsonschema")
            function = {"parameters" if plain_key(key) in schemas else key: one for key, one in tool.items()}
            yield {"type": "function", "function": {key: one for key, one in function.items() if key != "type"}}

    return [function for tool in with_numbers(given) for function in as_functions(tool)]
