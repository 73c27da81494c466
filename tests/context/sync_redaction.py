"""`Context.sync` as a redaction, so that an audit can judge it. It is for the bundled `agent` model.

A redaction is given tokens, so these are first parsed back into the messages that they came from.
"""

import re
import warnings
from collections import Counter
from functools import cache

from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from vestige import Context, LeftoverWarning

TURN = re.compile(r"<\|im_start\|>(\w+)\n((?:(?!<\|im_start\|>).)*?)<\|im_end\|>\n", re.DOTALL)
CALL = re.compile(r"(\w+) (\{.*\})\n")
routes = Counter()
"""How often it ran on a chat, and on other tokens."""


def as_message(role, text):
    if role == "assistant" and (call := CALL.fullmatch(text)):
        function = {"name": call[1], "arguments": call[2]}
        return {"role": role, "content": None, "tool_calls": [{"type": "function", "function": function}]}
    return {"role": role, "content": text}


def as_chat(text):
    """The messages, the tools, and the text of a last turn that is still open. A scrambled turn becomes a user's."""
    *parts, rest = TURN.split(text)
    messages, tools = [], []
    for stray, role, content in zip(parts[::3], parts[1::3], parts[2::3], strict=True):
        messages += [as_message("user", stray)] if stray else []
        if role == "tools":
            tools = [{"type": "function", "function": {"name": name}} for name in content.split()]
        else:
            messages.append(as_message(role, content))
    return messages, tools, rest


@cache
def numbers_tokenizer(vocabulary):
    """Reads "5 17" as the ids 5 and 17, so that any tokens can be written as messages."""
    inner = Tokenizer(models.WordLevel({str(token): token for token in range(vocabulary)}, unk_token="0"))
    inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    return PreTrainedTokenizerFast(tokenizer_object=inner, chat_template=template)


def as_numbers(tokens, spans=(), turn=200):
    numbers = ["" if any(at in span for span in spans) else str(token) for at, token in enumerate(tokens)]
    texts = (" ".join(filter(None, numbers[at : at + turn])) for at in range(0, len(tokens), turn))
    return [{"role": "user", "content": text} for text in texts if text]


def redact(request):
    tokenizer, tokens = request.tokenizer, request.input_ids[0].tolist()
    kept = [token for at, token in enumerate(tokens) if not any(at in span for span in request.spans)]
    (before, tools, _), (after, _, rest) = as_chat(tokenizer.decode(tokens)), as_chat(tokenizer.decode(kept))
    is_chat = bool(after) and rest.startswith("<|im_start|>user\n")
    routes["chat" if is_chat else "other"] += 1
    if not is_chat:  # The shape sweep makes up its tokens.
        tokenizer, tools = numbers_tokenizer(len(tokenizer)), None
        before, after = as_numbers(tokens), as_numbers(tokens, request.spans)

    context = Context.from_messages(request.model, tokenizer, before, tools)
    with warnings.catch_warnings(action="ignore", category=LeftoverWarning):
        context.sync(after)
    if is_chat:
        context.append(kept[len(context) :])
    request.cache, request.next_position = context.cache, len(context)
    # An audit looks at all that the cache reaches: so at the checkpoints, tokens and stored messages too.
    request.cache.checkpoints, request.cache.log = context._state.checkpoints, context._segments
