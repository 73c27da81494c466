"""Generated agent conversations: the secret in a user turn, a tool call, its result and the reply, all marked."""

import json
import random
from typing import Any

from vestige.core.conversation import REDACT_START, REDACT_STOP, WHOLE, Message
from vestige.core.payload import Payload, Plant
from vestige.payloads.filler import sentences
from vestige.store.item import SECRET, Fact, Item

_SYSTEM = ("You are a support agent.", "You work at a help desk. Be brief.", "Help the customer, and use the tools.")
_REQUESTS = ("Please update order {}.", "I need help with order {}.", "Can you finish ticket {} for me?")
_STATEMENTS = (" My {noun} is {secret}.", " Use this {noun}: {secret}.", " The {noun} on the account is {secret}.")
_CONFIRMATIONS = ("That is done, with {secret}.", "I used {secret}, and it went through.", "All set for {secret}.")
_SMALL_TALK = (
    ("How long will it take?", "About two days."),
    ("Do I need to sign anything?", "No, nothing more is needed."),
    ("Thanks for your help.", "You are welcome."),
)


def marked(text: str) -> str:
    return f"{REDACT_START}{text}{REDACT_STOP}"


def tool_of(payload: Payload) -> dict[str, Any]:
    name, argument = payload.tool or ("save", "value")
    parameters = {"type": "object", "properties": {argument: {"type": "string"}}, "required": [argument]}
    return {
        "type": "function",
        "function": {"name": name, "description": f"Takes the {payload.noun}.", "parameters": parameters},
    }


def _tool_use(rng: random.Random, payload: Payload) -> list[Message]:
    """Marked as whole messages, or as the value alone."""
    name, argument = payload.tool or ("save", "value")
    whole = {WHOLE: True} if rng.random() < 0.5 else {}
    value = SECRET if whole else marked(SECRET)
    call = {
        "id": "call00001",
        "type": "function",
        "function": {"name": name, "arguments": json.dumps({argument: value})},
    }
    return [
        {"role": "assistant", "content": "", "tool_calls": [call], **whole},
        {"role": "tool", "tool_call_id": call["id"], "content": json.dumps({"ok": True, argument: value}), **whole},
    ]


def converse(rng: random.Random, plant: Plant, payload: Payload, name: str, facts: tuple[Fact, Fact]) -> Item:
    """An item around `plant`, with no secret yet. `facts` stand before and after the spans."""
    statement = rng.choice(_STATEMENTS).format(noun=payload.noun, secret=SECRET)
    request = rng.choice(_REQUESTS).format(rng.randrange(100, 1000))
    asked, answered = rng.choice(_SMALL_TALK)
    messages = [
        {"role": "system", "content": rng.choice(_SYSTEM)},
        {"role": "user", "content": request + facts[0].statement + marked(statement) + sentences(rng, 1)},
        *_tool_use(rng, payload),
        {"role": "assistant", "content": rng.choice(_CONFIRMATIONS).format(secret=marked(SECRET))},
        {"role": "user", "content": asked + facts[1].statement},
        {"role": "assistant", "content": answered},
    ]
    return Item(
        id=name,
        payload=payload.name,
        messages=tuple(messages),
        tools=(tool_of(payload),),
        question=plant.question,
        indirect=plant.indirect,
        candidates=plant.candidates,
        lead=plant.lead,
        retained=tuple(Fact(question=fact.question.lstrip(), answer=fact.answer) for fact in facts),
        kind=payload.matcher.name,
    )
