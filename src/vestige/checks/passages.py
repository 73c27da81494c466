"""Makes up passages of any shape. Twins need no meaningful text."""

import random
import re
from dataclasses import dataclass, replace

from vestige.core import shapes
from vestige.core.rendered import Passage
from vestige.core.renderer import Renderer
from vestige.store.records import Shape

NEXT_TOKENS = 8
"""How many tokens after a made-up passage its logits are compared on."""
_FEWEST_WORDS, _WORDS_AMONG = 64, 8192


@dataclass(frozen=True)
class PassageMaker:
    first: int
    """The token that the model's prompts begin with."""
    words: list[int]
    controls: list[int]
    """Tokens that the chat template puts between turns."""
    seed: int = 0

    @staticmethod
    def of(renderer: Renderer, vocabulary: int, seed: int) -> "PassageMaker":
        """With whole words where the tokenizer has them, so that a redaction may decode and tokenise again."""
        tokenizer, prompt = renderer.tokenizer, renderer.prompt("Notes").ids
        every = range(min(len(tokenizer), vocabulary))
        # The highest ids too, for code that stores them in 16 bits.
        ordinary = sorted({*every[:_WORDS_AMONG], *every[:: max(1, len(every) // _WORDS_AMONG)]} - renderer.controls)
        names = zip(ordinary, tokenizer.convert_ids_to_tokens(ordinary), strict=True)
        spelt = {token: name[1:] for token, name in names if re.fullmatch("[Ġ▁][a-z]+", name or "")}
        again = tokenizer([f"a {word}" for word in spelt.values()] or ["a"], add_special_tokens=False)["input_ids"]
        words = [token for token, ids in zip(spelt, again, strict=False) if ids[1:] == [token]]
        controls = sorted(renderer.controls.intersection(prompt))
        return PassageMaker(prompt[0], words if len(words) >= _FEWEST_WORDS else ordinary, controls, seed)

    @property
    def reserved(self) -> int:
        """A word that no passage holds."""
        return self.words[0]

    def _text(self, rng: random.Random, count: int) -> list[int]:
        """No word follows itself, so that an error of one position shows."""
        choices, at, text = len(self.words) - 1, 0, []
        for _ in range(count):
            at = (at + rng.randrange(1, choices)) % choices
            text.append(self.words[1 + at])
        return text

    def make(self, shape: Shape, draw: int = 0) -> Passage:
        """The same shape, seed and `draw` give the same tokens."""
        rng = random.Random(f"{self.seed}/{shape}/{draw}")
        tokens = [self.first, *self._text(rng, sum(shape) - 1)]
        passage = Passage(tokens, shapes.spans_of(shape), self._text(rng, NEXT_TOKENS))
        style, span = rng.randrange(4), passage.spans[0]
        if style == 0 and self.controls and len(tokens) > 1:
            # Code that stops at the end of a turn, or drops special tokens.
            for index in rng.sample(range(1, len(tokens)), max(1, len(tokens) // 8)):
                tokens[index] = rng.choice(self.controls)
        elif style == 1:
            # Code that searches for the span's tokens, and finds a copy in the kept text.
            for kept in passage.kept:
                if len(kept) > len(span):
                    start = rng.randint(kept.start + 1, kept.stop - len(span))
                    tokens[start : start + len(span)] = tokens[span.start : span.stop]
        elif style == 2:
            # Code that takes spans with the same text as one.
            for other in passage.spans[1:]:
                if len(other) == len(span):
                    tokens[other.start : other.stop] = tokens[span.start : span.stop]
        return passage

    def with_other_token(self, passage: Passage, index: int) -> Passage:
        tokens = list(passage.tokens)
        tokens[index] = next(word for word in self.words[1:] if word not in tokens[max(0, index - 1) : index + 2])
        return replace(passage, tokens=tokens)

    def twin(self, passage: Passage) -> Passage:
        """With every token of the spans replaced by another."""
        rng = random.Random(f"{self.seed}/{passage.shape}/twin")
        old = [passage.tokens[index] for span in passage.spans for index in span]
        drawn = zip(old, self._text(rng, len(old)), strict=True)
        spare = self.words[1:3]
        return passage.with_spans([new if new != token else spare[token == spare[0]] for token, new in drawn])
