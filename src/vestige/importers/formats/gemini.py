"""Gemini's `contents`, as the REST API and the SDKs spell them."""

from collections.abc import Iterator
from typing import Any

from vestige.importers.formats import openai
from vestige.importers.parts import Block, BlockReader, Call, Part, RawChat, Result


def _result(block: Block) -> Iterator[Part]:
    result = block.inner("function_response")
    yield Result(result.text("id"), result.text("name"), result.data("response") + result.parts("parts"))


def _code(block: Block) -> Iterator[Part]:
    code = block.inner("executable_code")
    yield Call(code.text("id"), "code_execution", {"code": code.text("code")})


def _code_result(block: Block) -> Iterator[Part]:
    result = block.inner("code_execution_result")
    yield Result(result.text("id"), "code_execution", result.data("output"))


def _instruction(block: Block) -> list[Part]:
    """A system instruction is written as a message, whose role means nothing."""
    block.take("role")
    return block.parts("parts")


def replies(response: dict[str, Any]) -> list[Any]:
    candidates = response.get("candidates")
    if not isinstance(candidates, list):
        return []
    contents = [one.get("content") for one in candidates if isinstance(one, dict)]
    return [{"role": "model"} | content for content in contents if isinstance(content, dict)]


def _message(content: Any) -> Any:
    """The role may be left out, and the SDKs take text or a part in place of a message."""
    if isinstance(content, dict) and content.keys() & {"parts", "role"}:
        return content if content.get("role") else content | {"role": "user"}
    return {"role": "user", "parts": content}


def source(record: dict[str, Any]) -> RawChat | None:
    if (contents := record.get("contents")) is None:
        return None
    columns = {key: value for key, value in record.items() if key != "contents"}
    if isinstance(config := columns.get("config"), dict):
        columns |= {key: config[key] for key in ("system_instruction", "systemInstruction", "tools") if key in config}
    return RawChat(list(map(_message, contents if isinstance(contents, list) else [contents])), columns)


BLOCKS: dict[str, BlockReader] = {
    "text": openai.text,
    "parts": _instruction,
    "function_call": lambda block: openai.call(block.inner("function_call")),
    "function_response": _result,
    "executable_code": _code,
    "code_execution_result": _code_result,
    "inline_data": lambda block: block.inner("inline_data").media("file"),
    "file_data": lambda block: block.inner("file_data").media("file"),
}
