"""Which tokens a secret of a known form can consist of, and where they stand."""

import random
from dataclasses import dataclass
from typing import Any

from vestige.probes.guess_tokens import GuessTokens, common_ends

_TRIALS, _DRAWS, _SHORT = 64, 8192, 3


def _with_like_ones(tokenizer: Any, seen: set[int]) -> list[int]:
    """Also the vocabulary's other short tokens of the same characters: random secrets miss the rare ones."""
    names = tokenizer.convert_ids_to_tokens(sorted(seen))
    first, later = {name[0] for name in names}, {character for name in names for character in name[1:]}
    short = ((name, token) for name, token in tokenizer.get_vocab().items() if 0 < len(name) <= _SHORT)
    return sorted(seen | {token for name, token in short if name[0] in first and later.issuperset(name[1:])})


@dataclass(frozen=True)
class SecretTokens:
    before: list[int]
    after: list[int]
    """The tokens of the secret's region that are the same for every secret."""
    tokens: list[int]
    lengths: range
    """The tokens that stand between those in many random secrets, and how many of them do."""
    lead: int
    """How many characters of the region come before the secret."""
    trail: int
    """How many characters of `after` follow the secret."""

    @staticmethod
    def of(tokenizer: Any, text: str, example: str, alphabets: list[str], seed: int) -> "SecretTokens | None":
        """`text` has `example` where the secret goes. None unless the vocabulary merges the secret's characters."""
        rng, tokens_of = random.Random(seed), GuessTokens(tokenizer, text, example)

        def drawn(count: int) -> list[list[int]]:
            columns = [rng.choices(alphabet, k=count) for alphabet in alphabets]
            return tokens_of(list(map("".join, zip(*columns, strict=True))))

        trials = drawn(_TRIALS)
        if len(set(map(len, trials))) == 1 or text.count(example) != 1:
            return None
        rows = drawn(_DRAWS)
        before, after = common_ends(rows)
        between = [row[len(before) : len(row) - len(after)] for row in rows]
        tokens, sizes = _with_like_ones(tokenizer, {token for row in between for token in row}), [*map(len, between)]
        opening, _, ending = tokenizer.decode(tokens_of([example])[0]).partition(example)
        # Text that merges with the secret's last token is left to the guess, which may lack it and still be right.
        trail = min(len(ending), len(tokenizer.decode(after)))
        return SecretTokens(before, after, tokens, range(min(sizes), max(sizes) + 1), len(opening), trail)

    def spelt(self, tokenizer: Any, tokens: tuple[int, ...], length: int) -> str:
        """At most `length` characters in the secret's place. A short guess does not run on into the text after it."""
        text = str(tokenizer.decode([*self.before, *tokens, *self.after]))
        return text[self.lead : max(0, len(text) - self.trail)][:length]
