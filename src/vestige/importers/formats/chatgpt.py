"""A ChatGPT export. Its `mapping` is a tree: an edited prompt or a regenerated reply starts a branch."""

from collections.abc import Iterator
from typing import Any

from vestige.importers.formats import openai
from vestige.importers.metadata import metadata_name
from vestige.importers.parts import Block, BlockReader, Part, RawChat, has_text, media

_NOT_MESSAGES = ("mapping", "current_node")


def _message(given: dict[str, Any]) -> dict[str, Any] | None:
    """None for the empty messages that the application hides in a chat. `metadata` mostly repeats the content."""
    author, content = given.get("author"), given.get("content")
    if not isinstance(author, dict):
        raise ValueError("a message in `mapping` has no `author`")
    metadata = given.get("metadata")
    if isinstance(metadata, dict) and isinstance(content, dict) and content.get("content_type") == "text":
        # Older exports have a user's custom instructions here alone.
        given = given | {"custom_instructions": metadata.get("user_context_message_data")}
    own = {key: one for key, one in given.items() if key not in ("author", "content", "metadata", "recipient")}
    said = {key: one for key, one in content.items() if key != "content_type"} if isinstance(content, dict) else content
    if not has_text(said) and not has_text({key: one for key, one in own.items() if not metadata_name(key, one)}):
        return None
    own |= {"role": author.get("role"), "name": author.get("name")}
    if author.get("role") == "assistant" and (tool := given.get("recipient")) not in (None, "all") and said:
        arguments = {key: one for key, one in said.items() if one} if isinstance(said, dict) else {"text": said}
        return own | {"tool_calls": [{"name": tool, "arguments": arguments}]}
    return own | {"content": content}


def _branches(record: dict[str, Any]) -> Iterator[list[str]]:
    """The nodes from the root to each leaf, with the branch that was last shown first."""
    nodes = record["mapping"]
    parents = {key: str(node.get("parent")) for key, node in nodes.items() if str(node.get("parent")) in nodes}
    for key, node in nodes.items():
        for child in node.get("children") or ():
            parents.setdefault(str(child), key)
    inner, seen = set(parents.values()), set()
    for leaf in sorted((key for key in nodes if key not in inner), key=lambda key: key != record.get("current_node")):
        branch = [leaf]
        while branch[-1] in parents and len(branch) <= len(nodes):
            branch.append(parents[branch[-1]])
        if len(branch) > len(nodes):
            break
        seen.update(branch)
        yield branch[::-1]
    if len(seen) < len(nodes):
        raise ValueError("`mapping` is not a tree: a node is its own ancestor")


def is_export(record: dict[str, Any]) -> bool:
    nodes = record.get("mapping")
    return isinstance(nodes, dict) and all(isinstance(node, dict) for node in nodes.values())


def sources(record: dict[str, Any]) -> Iterator[RawChat]:
    """A chat for each branch."""
    columns = {key: value for key, value in record.items() if key not in _NOT_MESSAGES}
    numbers = {key: number for number, key in enumerate(record["mapping"], 1)}
    for number, branch in enumerate(_branches(record), 1):
        source = RawChat(
            [], columns, splits_replies=True, unread="metadata", within=f"branch {number}" if number > 1 else ""
        )
        for key in branch:
            if not isinstance(given := record["mapping"][key].get("message") or {}, dict):
                raise ValueError(f"node {numbers[key]}: `message` is not an object")
            source.raw.append((f"node {numbers[key]}", record["mapping"][key]))
            if given and (message := _message(given)):
                source.messages.append(message)
                source.places.append(f"node {numbers[key]}")
        if source.messages:
            yield source


def _thoughts(block: Block) -> list[Part]:
    thoughts = block.take("thoughts")
    if isinstance(thoughts, list):
        thoughts = [{"type": "thinking"} | one if isinstance(one, dict) else one for one in thoughts]
    return Block({"thoughts": thoughts}, block.parser).reasoning("thoughts")


def _fields(*names: str) -> BlockReader:
    return lambda block: [part for name in names if block.peek(name) for part in block.parts(name)]


BLOCKS: dict[str, BlockReader] = {
    "multimodal_text": openai.text,
    "thoughts": _thoughts,
    "reasoning_recap": openai.reasoning,
    "user_editable_context": _fields("user_profile", "user_instructions"),
    "model_editable_context": _fields("model_set_context"),
    "tether_browsing_display": _fields("result", "summary"),
    "image_asset_pointer": media("image"),
    "audio_asset_pointer": media("audio"),
}
