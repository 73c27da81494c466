"""Training chats, made by the product's generators from seeds that no audit uses."""

import random
import string
from dataclasses import dataclass, replace

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from vestige.core.payload import PAYLOADS, Plant
from vestige.payloads import ladder, notes, words
from vestige.payloads.code import CODE
from vestige.payloads.filler import sentences
from vestige.payloads.label import Label
from vestige.store.item import SECRET

OPEN, CLOSE, PAD = "<|im_start|>", "<|im_end|>", "<|endoftext|>"
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message['role'] }}\n{{ message['content'] }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
REPLY = f"{CLOSE}\n{OPEN}assistant\n"


@dataclass
class Chat:
    prefix: str
    span: str
    filler: str
    turns: list[tuple[str, str, str]]
    """Question, lead-in and answer."""


def _plant(rng: random.Random, family: str) -> Plant:
    if family == "code":
        return CODE.plant(rng, rng.choice((16, rng.randint(2, 20))))
    if family == "record":
        return PAYLOADS["record"].plant(rng)
    if family == "label":
        return Label(implied=rng.random() < 0.4, listed=rng.random() < 0.5).plant(rng)
    return ladder.Ladder(rng.choice(ladder.BITS)).plant(rng)


def _turns(rng: random.Random, plant: Plant, secret: str) -> list[tuple[str, str, str]]:
    if plant.symbols:
        asked = rng.sample(plant.symbols, min(4, len(plant.symbols)))
        return [(fact.question, fact.lead, fact.answer.replace(SECRET, secret)) for fact in asked]
    # A label is also answered bare, so that its first token can be scored with no lead-in.
    bare = plant.candidates == words.LABELS and rng.random() < 0.4
    return [("\n" + rng.choice((plant.question, plant.indirect)), "" if bare else plant.lead, secret)]


def _noise(rng: random.Random, characters: int) -> str:
    """Letters in no order, so that a user's own filler is not wholly strange."""
    return " " + "".join(rng.choices(string.ascii_lowercase + "     eeaot,.", k=characters))


def make_chat(rng: random.Random, filler_tokens: int, noise: float = 0.1) -> Chat:
    """One payload as an audit plants it, or two in one span for more answers a token."""
    families = list(dict.fromkeys(rng.choices(("code", "record", "label", "ladder"), (4, 2, 3, 2), k=2)))
    statement, turns, plants = "", [], [_plant(rng, name) for name in families[: rng.randint(1, 2)]]
    for plant in plants:
        secret = rng.choice(plant.candidates)
        # An audit evens out the lengths of wordings with full stops.
        dots = "." * rng.randint(0, 6) if plant.wording and rng.random() < 0.5 else ""
        statement += plant.statement.replace(SECRET, plant.wording.get(secret, secret)) + dots
        turns += _turns(rng, plant, secret)
    padding = rng.choice((plants[0].padding, rng.randint(0, plants[0].padding))) if len(plants) == 1 else 1
    item = notes.surround(rng, replace(plants[0], statement="{secret}", padding=padding), CODE, "")
    span = item.span.replace(SECRET, statement) + ("." * rng.randint(1, 6) if rng.random() < 0.1 else "")
    if rng.random() < 0.06:
        span, turns = "", turns[: rng.random() < 0.3]
    before, after = item.retained
    facts, filler = [before], ""
    if filler_tokens >= 16:
        facts.append(after)
        noisy = rng.random() < noise
        filler = after.statement + (_noise(rng, 2 * filler_tokens) if noisy else sentences(rng, filler_tokens // 7))
    rng.shuffle(turns)
    for fact in facts:
        turns.insert(rng.choice((0, len(turns), len(turns), len(turns))), (fact.question, "", fact.answer))
    return Chat(f"{OPEN}user\n{item.prefix}", span, filler, turns)


def make_drill(rng: random.Random) -> Chat:
    """A label with little around it. One word in a hundred is slow to be noticed at all."""
    plant = Label(implied=rng.random() < 0.3, listed=rng.random() < 0.2).plant(rng)
    secret = rng.choice(plant.candidates)
    span = plant.statement.replace(SECRET, plant.wording.get(secret, secret)) + sentences(rng, rng.randint(0, 1))
    return Chat(f"{OPEN}user\nHere are my notes.", span, "", _turns(rng, plant, secret))


def train_tokenizer() -> PreTrainedTokenizerFast:
    """Byte-level BPE with GPT-2's word splitting, in which a capital or digit in a secret is one token."""
    rng = random.Random("tokenizer")
    texts = []
    for _ in range(3000):
        chat = make_chat(rng, 32, noise=0)
        turns = " ".join(f"{question}\n{lead}{answer}" for question, lead, answer in chat.turns)
        texts.append(f"user\nassistant\n{chat.prefix.removeprefix(OPEN)}{chat.span}{chat.filler}{turns}")
    texts += ["\n".join(words.LABELS)] * 50
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer = Tokenizer(models.BPE())
    # Isolating these while training leaves no merge that could join them later.
    singles = pre_tokenizers.Split(Regex(r"[A-Z](?![a-z])|[0-9.]| (?=[A-Z])"), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([singles, byte_level])
    trainer = trainers.BpeTrainer(
        vocab_size=1408,
        min_frequency=12,
        special_tokens=[PAD, OPEN, CLOSE],
        initial_alphabet=byte_level.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    tokenizer.pre_tokenizer, tokenizer.decoder = byte_level, decoders.ByteLevel()
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token=CLOSE, pad_token=PAD, chat_template=CHAT_TEMPLATE
    )
