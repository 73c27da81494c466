"""Tokenising only the words around a guess gives the tokens of the whole text."""

import random

import pytest
from tiny import bundled_tokenizer
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from vestige.payloads.filler import sentences
from vestige.probes.guess_tokens import GuessTokens

EXAMPLE = "a1b2e3"
AROUND = sentences(random.Random(0), 3)
TEXTS = [
    f"{AROUND} The code is {EXAMPLE} today. {AROUND}",
    f"{AROUND}{EXAMPLE}{AROUND}",
    f"{EXAMPLE} {AROUND}",
    f"{AROUND} {EXAMPLE}",
    f"{AROUND} {EXAMPLE}. {AROUND} Again: {EXAMPLE}. {AROUND}",
    f"{AROUND} {'1' * 41}{EXAMPLE}{'1' * 41} {AROUND}",
    EXAMPLE,
    AROUND,
]


def guesses(count, seed):
    rng = random.Random(seed)
    return ["".join(rng.choices("abe123", k=len(EXAMPLE))) for _ in range(count)]


def trained(kind):
    """Its merges cross words, or its digits go in threes from the start of their run."""
    tokenizer = Tokenizer(models.BPE())
    if kind == "no word boundaries":
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r"\d{1,3}| ?[^\d\s]+|\s"), "isolated")
    corpus = [text.replace(EXAMPLE, guess) for text in TEXTS for guess in guesses(20, 0)]
    tokenizer.train_from_iterator(corpus, trainers.BpeTrainer(vocab_size=300, show_progress=False))
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer)


@pytest.mark.parametrize("kind", ["bundled", "no word boundaries", "digits in threes"])
def test_the_tokens_are_those_of_the_whole_text(kind):
    tokenizer, shortened = bundled_tokenizer() if kind == "bundled" else trained(kind), []
    for text in TEXTS:
        tokens_of = GuessTokens(tokenizer, text, EXAMPLE)
        for some in (guesses(256, 1), guesses(200, 2), ["e of t", "111111", " the ."]):
            wholes = [tokenizer.encode(text.replace(EXAMPLE, guess), add_special_tokens=False) for guess in some]
            assert tokens_of(some) == wholes
        shortened.append(bool(tokens_of.ends))
    assert any(shortened)


def test_a_later_guess_may_merge_with_its_neighbour():
    tokenizer, text = trained("no word boundaries"), f"{AROUND} The co{EXAMPLE} today. {AROUND}"
    tokens_of = GuessTokens(tokenizer, text, EXAMPLE)
    tokens_of(["123123", "321321"])
    assert tokens_of.ends
    assert tokens_of(["de is "]) == [tokenizer.encode(text.replace(EXAMPLE, "de is "), add_special_tokens=False)]
