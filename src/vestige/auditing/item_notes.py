"""What a reader of the report should know about the items as they were rendered."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace

from vestige.core.conversation import Conversation
from vestige.core.rendered import RenderedItem
from vestige.core.renderer import Renderer
from vestige.core.text import mentions
from vestige.errors import VestigeError
from vestige.store.item import Item
from vestige.store.records import Echo
from vestige.study.materials import is_used_again

_SAMPLE, _MOST_ECHOES = 50, 20
_PARTS = {
    "tool calls": lambda message: {key: one for key, one in message.items() if key != "tool_calls"},
    "tool results": lambda message: {**message, "content": ""} if message["role"] == "tool" else message,
    "earlier reasoning": lambda message: {
        key: one for key, one in message.items() if not key.startswith(("reasoning", "thinking"))
    },
}


def echoes(items: Iterable[RenderedItem]) -> list[Echo]:
    """One for each place, with the number of items that have it."""
    places: dict[tuple[int, str, bool], list[Echo]] = {}
    for echo in (echo for rendered in items for echo in rendered.echoes):
        if not is_used_again(echo.item):
            places.setdefault((echo.message, echo.role, echo.generated), []).append(echo)
    return [own[0].model_copy(update={"items": len(own)}) for own in places.values()][:_MOST_ECHOES]


def _unrendered(conversation: Conversation, renderer: Renderer) -> Iterator[str]:
    """The parts that can be taken out without changing what the model reads."""
    plain = conversation.without_marks()
    variants = {name: replace(plain, messages=tuple(map(without, plain.messages))) for name, without in _PARTS.items()}
    whole = renderer.template.text(plain, reply=True).text
    for name, variant in (variants | {"tool definitions": replace(plain, tools=())}).items():
        with suppress(VestigeError):
            if variant != plain and renderer.template.text(variant, reply=True).text == whole:
                yield name


def template_notes(items: list[RenderedItem], renderer: Renderer) -> Iterator[str]:
    chats = [rendered.conversations[0] for rendered in items if rendered.item.messages]
    if chats and not renderer.has_template:
        yield "The tokenizer has no chat template, so each conversation is read as a plain transcript."
    if start := renderer.template.answer_start:
        yield f"Each reply is started with {start!r}, so that the model answers at once, without reasoning."
    sample = chats[:: max(1, len(chats) // _SAMPLE)]
    if missing := list(dict.fromkeys(name for chat in sample for name in _unrendered(chat, renderer))):
        yield (
            f"This model's chat template cannot render {', or '.join(missing)}. The model never reads those, "
            "so a secret in them is not audited in the cache."
        )


def length_notes(items: list[RenderedItem]) -> Iterator[str]:
    if uneven := sum(rendered.is_uneven for rendered in items):
        yield (
            f"In {uneven} items the candidates differ in token length. Where positions keep their gap, the gap "
            "alone can give the draw away, even in a cell that is erased."
        )


def _retains_after_span(item: Item) -> bool:
    if item.messages:
        return bool(item.retained)
    return any(fact.statement or mentions(item.distractor, fact.answer, ignore_case=True) for fact in item.retained)


def retention_notes(items: list[RenderedItem], distance: int) -> Iterator[str]:
    followed = [one.item for one in items if one.passage.shape[-1] or distance]
    if followed and not any(map(_retains_after_span, followed)):
        yield "No retained fact comes after the span, so losing the text that follows it would go unseen."
