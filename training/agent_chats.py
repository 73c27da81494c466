"""Training conversations for `agent`: the product's own, and looser ones so that other chats are not strange."""

import json
import random
import re
import string
from collections.abc import Iterator
from pydoc_data.topics import topics

import torch
from chats import CLOSE, OPEN, PAD
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from vestige.core.conversation import SPAN_START, SPAN_STOP, Conversation
from vestige.core.payload import PAYLOADS, Plant
from vestige.payloads import words
from vestige.payloads.agent_chats import converse, marked
from vestige.payloads.filler import sentences
from vestige.payloads.forms import ANY_FORM
from vestige.payloads.notes import facts_around
from vestige.store.item import SECRET

CHAT_TEMPLATE = (
    "{% if tools %}<|im_start|>tools\n"
    "{% for tool in tools %}{{ (tool.function or tool).name }}\n{% endfor %}<|im_end|>\n{% endif %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content or '' }}"
    "{% for call in message.tool_calls or [] %}{{ call.function.name }} "
    "{{ call.function.arguments | tojson }}\n{% endfor %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SHAPES = {"drill": (224, 112), "short": (80, 320), "middle": (48, 512), "long": (12, 1536)}
KINDS = [payload for payload in PAYLOADS.values() if payload.tool]
# English words, in no order, from the standard library's help texts.
ENGLISH = sorted({*re.findall(r"\b[a-z]{1,9}\b", " ".join(topics.values()))})
COMMON = re.findall(r"\w+", "the a is I you my to of and for in it do how what with at on about was that please thanks")
FORMS = (
    "0000",
    "000000",
    "AA-0000",
    "A0A0A0",
    "000-00-0000",
    "aaaaaa00",
    "00000000",
    "AAA000",
    "aaa aaa",
    "aa aaa aaa aaa",
)


def render(conversation: Conversation) -> str:
    """As `CHAT_TEMPLATE` does, but many times faster."""
    names = "".join(f"{tool['function']['name']}\n" for tool in conversation.tools)
    text = f"{OPEN}tools\n{names}{CLOSE}\n" if names else ""
    for message in conversation.messages:
        functions = (call["function"] for call in message.get("tool_calls", ()))
        calls = "".join(f"{one['name']} {json.dumps(one['arguments'], ensure_ascii=False)}\n" for one in functions)
        turn = f"{OPEN}{message['role']}\n{message['content']}{calls}{CLOSE}\n"
        text += f"{SPAN_START}{turn}{SPAN_STOP}" if message.get("redact") else turn
    return text


def babble(rng: random.Random, most: int = 8) -> str:
    def word() -> str:
        if (chance := rng.random()) < 0.03:
            return str(rng.randrange(100))
        if chance < 0.15:
            return "".join(rng.choices(string.ascii_lowercase, k=rng.randint(2, 7)))
        return rng.choice(COMMON if chance < 0.6 else ENGLISH)

    return " ".join(word() for _ in range(rng.randint(1, most)))


def _sentence(rng: random.Random, most: int = 8) -> str:
    return babble(rng, most).capitalize() + rng.choice("...?")


def _loose(rng: random.Random, noun: str, turns: int) -> list[dict]:
    """The secret in any words, at any place in a chat of any turns."""
    statement = rng.choice(
        (
            f"My {noun} is {SECRET}.",
            f"The {noun} is {SECRET}.",
            f"{babble(rng, 4).capitalize()} {SECRET} {babble(rng, 5)}.",
            f"{babble(rng, 6).capitalize()} {SECRET}.",
        )
    )
    statement = rng.choice((statement.replace(SECRET, marked(SECRET)), marked(statement)))
    messages = [{"role": ("user", "assistant")[at % 2], "content": _sentence(rng)} for at in range(turns)]
    holder = rng.choice(messages[::2])
    holder["content"] = " ".join(
        [holder["content"]] * rng.randint(0, 1) + [statement] + [_sentence(rng, 4)] * rng.randint(0, 1)
    )
    return [{"role": "system", "content": _sentence(rng)}] * (turns > 1 and rng.random() < 0.3) + messages


def _reworded(rng: random.Random, messages: tuple[dict, ...]) -> list[dict]:
    """A generated conversation, with other words around its marks."""

    def reword(text: str) -> str:
        return re.sub(
            r"\b(?<![<{/])[A-Za-z]+\b", lambda match: babble(rng, 1) if rng.random() < 0.4 else match[0], text
        )

    changed = [one if one["role"] == "tool" else {**one, "content": reword(one["content"])} for one in messages]
    return json.loads(
        json.dumps(changed)
        .replace(marked(SECRET), SECRET)
        .replace("<redact>", "")
        .replace("</redact>", "")
        .replace(SECRET, marked(SECRET))
    )


def make_chat(rng: random.Random, length: int) -> tuple[str, list[tuple[str, str, str]]]:
    """Text with its spans marked; and questions, each with its lead-in and answer."""
    payload = rng.choice([*KINDS, KINDS[0], ANY_FORM, ANY_FORM])
    is_drill, is_custom = length < 128, payload is ANY_FORM
    like = rng.choice(FORMS) if is_custom else None
    if payload.name == "email" and rng.random() < 0.4:
        like = "a" * rng.randint(3, 8) + "0" * rng.randint(0, 2) + "@example.org"
    secret, noun = payload.draw(rng, like), babble(rng, 2) if is_custom else payload.noun
    plant = Plant("", payload.question, payload.indirect, payload.lead, (secret, "other"), 0)
    item = converse(rng, plant, payload, "", facts_around(rng))
    facts = [(fact.question, "", fact.answer) for fact in item.retained]

    style = "loose" if is_drill or is_custom else rng.choice(("own", "own", "reworded", "loose"))
    if style == "reworded":
        item, facts = item.model_copy(update={"messages": _reworded(rng, item.messages)}), []
    elif style == "loose":
        messages = _loose(rng, noun, 1 if is_drill else rng.randint(1, 6))
        item, facts = item.model_copy(update={"messages": messages, "tools": None}), []
    conversation = Conversation.of_item(item, secret, "").first(-1)

    free = f"{rng.choice(('What', 'Which', 'Where'))} {babble(rng, 3)}"
    questions = [
        f"What is the {noun}?",
        payload.indirect,
        f"{free}?" if is_custom else f"Which {noun.split()[0]} {babble(rng, 4)}?",
    ]
    asked = [(question, payload.lead, secret) for question in rng.sample(questions, 1)]
    for fact in facts:
        asked.insert(rng.choice((0, len(asked), len(asked))), fact)
    text = render(conversation)
    # A single turn, as an item with `prefix` and `span` has it.
    if len(conversation.messages) == 1 and rng.random() < 0.5:
        return text.removesuffix(f"{CLOSE}\n") + "\n", asked
    return text + f"{OPEN}user\n", asked


def example(rng: random.Random, tokenizer: Tokenizer, length: int) -> tuple[list[int], ...]:
    """Ids, loss weights, positions, which tokens are in spans, and the token from which those are hidden."""
    text, asked = make_chat(rng, length)
    parts = re.split(f"([{SPAN_START}{SPAN_STOP}])", re.sub("[\ufdd2-\ufdd6]", "", text))
    depth, inside = 0, []
    for part in parts:
        depth += (part == SPAN_START) - (part == SPAN_STOP)
        inside += [depth > 0] * len(part) if part not in (SPAN_START, SPAN_STOP) else []
    encoded = tokenizer.encode("".join(part for part in parts if part not in (SPAN_START, SPAN_STOP)))
    ids, in_span = encoded.ids, [any(inside[start:stop]) for start, stop in encoded.offsets]

    room = length - len(ids) - 30 * len(asked) - 30
    distance = rng.choice((0, rng.randint(0, max(0, room)))) if length < 400 else rng.randint(0, max(0, room))
    ids += tokenizer.encode(sentences(rng, distance // 7 + 1)).ids[:distance] if distance else []
    first_question, weights = len(ids), [0] * len(ids)
    for index, (question, lead, answer) in enumerate(asked):
        prompt = tokenizer.encode(f"\n{OPEN}user\n" * bool(index) + f"{question}{CLOSE}\n{OPEN}assistant\n").ids
        reply = tokenizer.encode(f"{lead}{answer}.{CLOSE}").ids
        led = len(tokenizer.encode(lead.rstrip()).ids)
        ids += prompt + reply
        weights += [0] * len(prompt) + [1] * led + [3] * (len(reply) - led)

    # A jump in position stands in for a distance that is too long to train on.
    jump = rng.choice((0, 0, 0, rng.randint(0, 2000), rng.randint(0, 18000)))
    positions = [at + jump * (at >= first_question) for at in range(length)]
    hidden_from = rng.choice((first_question, first_question, length))
    padding = [0] * length
    return (
        (ids + padding)[:length],
        (weights + padding)[:length],
        positions,
        (in_span + padding)[:length],
        [hidden_from],
    )


class Batches(torch.utils.data.IterableDataset):
    """Endless batches of one shape."""

    def __init__(self, tokenizer: Tokenizer, rows: int, length: int) -> None:
        self.tokenizer, self.rows, self.length = tokenizer, rows, length

    def __iter__(self) -> Iterator[list[torch.Tensor]]:
        worker = torch.utils.data.get_worker_info()
        rng = random.Random(f"training/agent/{self.length}/{worker.id if worker else 0}")
        while True:
            examples = [example(rng, self.tokenizer, self.length) for _ in range(self.rows)]
            yield [torch.tensor(column, dtype=torch.long) for column in zip(*examples, strict=True)]


def model_inputs(batch: list[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
    """Positions, and an attention mask that hides the spans from the question in two chats of three."""
    ids, _, positions, in_span, hidden_from = batch
    at = torch.arange(ids.shape[1], device=ids.device)
    blocked = (at > at[:, None]) | (in_span[:, None].bool() & (at[:, None] >= hidden_from[:, :, None]))
    return positions, blocked[:, None] * -1e9


def train_tokenizer() -> PreTrainedTokenizerFast:
    """Byte-level BPE in which each digit is a token, and so is each name."""
    rng, texts = random.Random("agent tokenizer"), []
    for _ in range(4000):
        text, asked = make_chat(rng, 256)
        turns = " ".join(f"{question}\n{lead}" for question, lead, _ in asked)
        texts.append(re.sub(r"[\ufdd0-\ufdd6]|<\|im_\w+\|>", "", text) + turns + sentences(rng, 2))
    vocabulary = (*words.NAMES, *words.SURNAMES, *words.NOUNS, *words.STREET_KINDS)
    texts += [" ".join(vocabulary), "\n".join(vocabulary)] * 60
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer = Tokenizer(models.BPE())
    # Isolating these while training leaves no merge that could join them later.
    singles = pre_tokenizers.Split(Regex(r"[A-Z](?![a-z])|[0-9.(+]| (?=[A-Z])"), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([singles, byte_level])
    trainer = trainers.BpeTrainer(
        vocab_size=1536,
        min_frequency=50,
        special_tokens=[PAD, OPEN, CLOSE],
        initial_alphabet=byte_level.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    tokenizer.pre_tokenizer, tokenizer.decoder = byte_level, decoders.ByteLevel()
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token=CLOSE, pad_token=PAD, chat_template=CHAT_TEMPLATE
    )
