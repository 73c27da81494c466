"""Chats as fixed-shape tensors, so that a whole training step can be one CUDA graph."""

import random
from collections.abc import Iterator

import torch
from chats import CLOSE, OPEN, REPLY, make_chat, make_drill
from tokenizers import Tokenizer

SHAPES = {"drill": (256, 64), "short": (64, 288), "middle": (32, 640), "long": (8, 2304)}


def _example(rng: random.Random, tokenizer: Tokenizer, length: int) -> tuple[list[int], ...]:
    def encode(text: str) -> list[int]:
        return tokenizer.encode(text).ids

    room = max(length - 260, 40)
    distance = rng.choice((0, rng.randint(0, room))) if room < 64 else rng.randint(room // 3, room)
    chat = make_drill(rng) if length == SHAPES["drill"][1] else make_chat(rng, distance)
    ids = encode(chat.prefix)
    start = len(ids)
    ids += encode(chat.span)
    stop = len(ids)
    ids += encode(chat.filler)[:distance]
    asked = len(ids)
    weights = [0] * asked
    for index, (question, lead, answer) in enumerate(chat.turns):
        prompt = encode((f"\n{OPEN}user{question}" if index else question) + REPLY)
        reply = encode(f"{lead}{answer}.{CLOSE}")
        reply_weights = [1] * len(reply)
        # The first token of the answer is the hard one: the rest can be copied on from it.
        reply_weights[sum(a == b for a, b in zip(reply, encode(lead), strict=False))] = 4
        ids += prompt + reply
        weights += [0] * len(prompt) + reply_weights
    # Jumps in position stand in for distances that are too long to train on, and for a span cut out.
    jump_at = rng.randint(stop, asked)
    jump = rng.choice((0, 0, 0, rng.randint(0, 2000), rng.randint(0, 18000)))
    hidden_from = rng.choice((stop, asked, length, length))
    closed = stop - start if hidden_from < length and rng.random() < 0.3 else 0
    positions = [at + jump * (at >= jump_at) for at in range(length)]
    closed_up = [position - closed * (at >= stop) for at, position in enumerate(positions)]
    padding = [0] * length
    return (
        (ids + padding)[:length],
        (weights + padding)[:length],
        positions,
        closed_up,
        [start, stop, hidden_from],
    )


class Batches(torch.utils.data.IterableDataset):
    """Endless batches of one shape: ids, loss weights, positions, positions closed up, and what to hide."""

    def __init__(self, tokenizer: Tokenizer, rows: int, length: int) -> None:
        self.tokenizer, self.rows, self.length = tokenizer, rows, length

    def __iter__(self) -> Iterator[list[torch.Tensor]]:
        worker = torch.utils.data.get_worker_info()
        rng = random.Random(f"training/{self.length}/{worker.id if worker else 0}")
        while True:
            examples = [_example(rng, self.tokenizer, self.length) for _ in range(self.rows)]
            yield [torch.tensor(column) for column in zip(*examples, strict=True)]


def _hiding(batch: list[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
    ids, _, _, closed_up, hidden = batch
    at = torch.arange(ids.shape[1], device=ids.device)
    start, stop, hidden_from = hidden[:, :, None, None].unbind(1)
    blocked = (at > at[:, None]) | ((at >= start) & (at < stop) & (at[:, None] >= hidden_from))
    return closed_up, blocked[:, None] * -1e9


MODEL_INPUTS = {"reference": lambda batch: (batch[2], None), "carrier": _hiding}
"""Each model's positions and attention mask, from a batch."""
