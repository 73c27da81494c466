"""OpenAI's Responses API: `instructions`, and items in `input` and `output`."""

from collections.abc import Iterator
from typing import Any

from vestige.importers.formats import openai
from vestige.importers.parts import Block, BlockReader, Call, Part, RawChat, Result, media


def _call(block: Block) -> Iterator[Part]:
    """A built-in tool has no name but its type. One that the server runs has its result in the same item."""
    call_id, name = block.text("call_id", "id"), block.text("name") or block.kind.removesuffix("_call")
    arguments = openai.arguments(block)
    if arguments is None:
        fields = ("action", "actions", "operation", "queries", "code", "revised_prompt")
        arguments = {key: value for key in fields if (value := block.take(key)) is not None}
    yield Call(call_id, name, arguments)
    if block.kind == "image_generation_call" and (image := block.take("result")):
        block.parser.pass_over("image", {"data": image})
    if result := block.parts("output", "outputs", "results") + block.parts("error"):
        yield Result(call_id, name, result)


def _output(block: Block) -> Iterator[Part]:
    yield Result(block.text("call_id", "id"), block.text("name"), block.parts("output"))


def tool_reader(block: Block) -> BlockReader | None:
    if block.kind.endswith("_call_output"):
        return _output
    is_call = block.kind.endswith("_call") or block.kind == "mcp_approval_request"
    return _call if is_call and any(map(block.peek, ("call_id", "id", "name"))) else None


def role_of_item(kind: str) -> str:
    """Only an item of the type `message` has a role."""
    return "tool" if kind.endswith(("_output", "_response")) else "assistant"


def replies(response: dict[str, Any]) -> list[Any]:
    output = response.get("output")
    if isinstance(output, dict) and "message" in output:  # Bedrock Converse
        return [output["message"]]
    is_items = isinstance(output, list) and all(isinstance(one, dict) and {"type", "role"} & {*one} for one in output)
    return list(output or ()) if is_items else []


def source(record: dict[str, Any]) -> RawChat | None:
    if not isinstance(given := record.get("input"), str | list):
        return None
    # `text` holds the format of the reply, and `conversation` an id.
    columns = {key: value for key, value in record.items() if key not in ("input", "text", "conversation")}
    messages = [{"role": "user", "content": given}] if isinstance(given, str) else list(given)
    if isinstance(columns.get("output"), str):
        messages.append({"role": "assistant", "content": columns.pop("output")})
    return RawChat(messages, columns)


BLOCKS: dict[str, BlockReader] = {
    **dict.fromkeys(("input_text", "output_text", "summary_text", "reasoning_text"), openai.text),
    **dict.fromkeys(("input_image", "computer_screenshot"), media("image")),
    "input_file": media("file"),
    "item_reference": lambda block: (),
}
