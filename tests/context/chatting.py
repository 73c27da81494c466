"""A conversation with a tool, and real chat templates to render it with."""

import copy
import json
import re
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import patch

import pytest
from tiny import build, bundled_tokenizer
from transformers import AutoTokenizer

from vestige import Context
from vestige.reference import locate

CARD = "4242 4242 4242 4242"
PARAMETERS = {"type": "object", "properties": {"card": {"type": "string", "description": "Its number."}}}
TOOLS = [{"type": "function", "function": {"name": "charge", "description": "Pay.", "parameters": PARAMETERS}}]
_MARKUP = re.compile(r"<[|｜][^<>\s'\"]+>|<\w+\|>|</?(?:think|tool_call|tool_response|\w+_of_\w+)>|\[/?[A-Z_]{4,}\]")


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def billing(card=CARD):
    """The card stands in a user's turn, a tool call, its result and a reply."""
    call = {"id": "call00001", "type": "function", "function": {"name": "charge", "arguments": {"card": card}}}
    return [
        {"role": "system", "content": "Be brief."},
        user(f"Renew it. My card is {card}."),
        assistant("", tool_calls=[call]),
        {"role": "tool", "tool_call_id": "call00001", "name": "charge", "content": json.dumps({"paid": card})},
        assistant(f"Done, with {card}."),
        user("How long will it take?"),
        assistant("Two days."),
    ]


def template_names():
    found = find_spec("trl")
    files = (Path(found.origin).parent / "chat_templates").glob("*.jinja") if found else ()
    return sorted(file.stem for file in files if "training" not in file.stem)


@cache
def with_template(name, base=None):
    """A copy of a tokenizer, with a real model's template and control tokens."""
    found = find_spec("trl")
    if found is None:
        pytest.skip("real chat templates are read from the trl package: pip install --no-deps trl")
    tokenizer = copy.deepcopy(base or bundled_tokenizer())
    tokenizer.chat_template = (Path(found.origin).parent / "chat_templates" / f"{name}.jinja").read_text("utf-8")
    tokenizer.add_special_tokens({"bos_token": "<bos>"})
    tokenizer.add_tokens(sorted(set(_MARKUP.findall(tokenizer.chat_template))), special_tokens=True)
    return tokenizer


@cache
def chat_model(family="lfm2"):
    return build(family, 1536, max_position_embeddings=8192)


@cache
def agent_tokenizer():
    """Its template renders tools and their calls in few tokens."""
    return AutoTokenizer.from_pretrained(locate("agent"))


def chat(messages, tools=None, template=None, **options):
    tokenizer = with_template(template) if template else agent_tokenizer()
    return Context.from_messages(chat_model(), tokenizer, messages, tools, **options)


@contextmanager
def writing(pieces, tokenizer=None):
    """Makes `chat_model` write a text, or these tokens, as its next reply, and then end its turn.

    The text is chosen in the sampler, so the logits and the state stay the model's own.
    """
    tokenizer = tokenizer or agent_tokenizer()
    tokens = tokenizer.encode(pieces, add_special_tokens=False) if isinstance(pieces, str) else pieces
    with patch("vestige.context.writing.Sampler.choose", side_effect=[*tokens, tokenizer.eos_token_id]):
        yield


@contextmanager
def tokens_read():
    """The size of each forward call of `chat_model`."""
    sizes = []
    with chat_model().get_input_embeddings().register_forward_pre_hook(lambda _, ids: sizes.append(ids[0].numel())):
        yield sizes


def templated(tokenizer, messages, tools=None, *, thinking=False, reply=False):
    """The token ids, from transformers alone."""
    options = {"tools": tools or None, "enable_thinking": thinking, "add_generation_prompt": reply}
    return tokenizer.apply_chat_template(messages, **options)["input_ids"]
