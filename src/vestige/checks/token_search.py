"""Searches for the secret over tokens, where a vocabulary merges its characters.

A changed character there changes how its neighbours are split, so a search over characters finds no slope to follow.
"""

import math
import random
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from statistics import fmean

import torch
from torch import Tensor
from torch.nn.functional import linear, normalize

Guess = tuple[int, ...]
StatesOf = Callable[[list[Guess]], Tensor]
"""From guesses to the states that they would leave, as `corners`. One use is one call of the budget."""

_COVERS, _FEWEST_SAMPLES, _MOST_SAMPLES, _SAMPLES_A_CALL = 3, 256, 2048, 256
_MOST_FEATURES, _LONGEST_SIDE = 65_536, 128
_TRIED_ALONE, _SHORTLIST, _BEAM = 256, 20, 2
_FOUND = 2e-3
"""A guess this near, as a share of a random guess's distance, is taken to be right."""


def corners(batches: Iterable[Tensor]) -> Tensor:
    """Batches of states as [states, heads, rows, columns], with only a corner of each head where they are large."""

    def corner(batch: Tensor) -> Tensor:
        heads = batch.reshape(len(batch), -1, *batch.shape[-2:])
        side = min(_LONGEST_SIDE, math.isqrt(_MOST_FEATURES // heads.shape[1]))
        return heads[:, :, :side, :side].to(torch.float32, copy=True)

    return torch.cat(list(map(corner, batches)))


def _whitening(covariances: Tensor) -> Tensor:
    """The inverse square root of each, with a floor, so that rounding is not blown up."""
    power, vectors = torch.linalg.eigh(covariances.cpu().double().nan_to_num(0, 0, 0))
    floor = 1e-2 * power.mean(1, keepdim=True) + 1e-6 * power.mean() + 1e-30
    return torch.matmul(vectors * (power.clamp(min=0) + floor).rsqrt()[:, None], vectors.mT).to(covariances)


def _moved(guess: Guess) -> Iterator[Guess]:
    """With a run of tokens moved elsewhere."""
    for start in range(len(guess)):
        for middle in range(start + 1, len(guess)):
            for stop in range(middle + 1, len(guess) + 1):
                yield guess[:start] + guess[middle:stop] + guess[start:middle] + guess[stop:]


def _edited(guess: Guess, tokens: list[int]) -> Iterator[Guess]:
    """With one token left out, or with one of `tokens` in its place or before it."""
    for at in range(len(guess) + 1):
        yield guess[:at] + guess[at + 1 :]
        yield from ((*guess[:at], token, *guess[at + kept :]) for token in tokens for kept in (0, 1))


class TokenSearch:
    """First finds which tokens the state holds, and then their order.

    `tokens` are those that occur in such secrets, and `lengths` how many of them this one may have.
    """

    def __init__(self, states_of: StatesOf, tokens: list[int], lengths: range, seed: int) -> None:
        self.states_of, self.lengths = states_of, lengths
        covers = max(_COVERS, math.ceil(_FEWEST_SAMPLES * fmean(lengths) / len(tokens)))
        self.samples = self._dealt(tokens, covers, random.Random(seed))[:_MOST_SAMPLES]
        starts = range(0, len(self.samples), _SAMPLES_A_CALL)
        states = torch.cat([states_of(self.samples[first : first + _SAMPLES_A_CALL]) for first in starts])
        self.mean = states.mean(0)
        states -= self.mean

        # A head's state is a sum of keys times values. What all keys or all values share would drown the rest.
        some = states[:_SAMPLES_A_CALL]
        self.left = _whitening(torch.einsum("nhkv,nhjv->hkj", some, some))
        self.right = _whitening(torch.einsum("nhkv,nhkw->hvw", self.left @ some, self.left @ some))
        self.sampled = torch.cat([(self.left @ part @ self.right).flatten(1) for part in states.split(_SAMPLES_A_CALL)])

        # So would the few directions that vary with the number of tokens. They are shrunk to a typical one's size.
        some = self.sampled[:_SAMPLES_A_CALL]
        power, vectors = torch.linalg.eigh(linear(some, some).cpu().double())
        is_strong = power > 3 * power.median().clamp(min=1e-9 * float(power[-1]))
        self.directions = (vectors[:, is_strong] / power[is_strong].sqrt()).to(some).T @ some
        self.shrinkage = (1 - (power.median().clamp(min=0) / power[is_strong]).sqrt()).to(some)
        self.sampled = self._shrunk(self.sampled)
        self.typical = float(self.sampled.square().sum(1).mean())

    def _dealt(self, tokens: list[int], covers: int, rng: random.Random) -> list[Guess]:
        """Random guesses, in which each of the tokens occurs `covers` times."""
        left, dealt = [token for _ in range(covers) for token in rng.sample(tokens, len(tokens))], []
        while left:
            length = rng.choice(self.lengths)
            dealt.append(tuple(left[-length:]))
            del left[-length:]
        return dealt

    def _shrunk(self, states: Tensor) -> Tensor:
        return states.sub((linear(states, self.directions) * self.shrinkage) @ self.directions)

    def _whitened(self, states: Tensor) -> Tensor:
        return self._shrunk((self.left @ (states - self.mean) @ self.right).flatten(-3)).nan_to_num(0, 0, 0)

    def is_near_any(self, held: Tensor, guesses: list[Guess]) -> bool:
        """Whether one of them comes nearer than a random guess's state lies to the mean."""
        gaps = self._whitened(self.states_of(guesses)) - self._whitened(held)
        return bool(gaps.square().sum(1).min() < self.typical)

    def _likeliest(self, unexplained: Tensor) -> list[int]:
        """The tokens, by how well the samples that hold them line up with what is left to explain."""
        fits = linear(self.sampled, unexplained)
        totals, counts = Counter[int](), Counter[int]()
        for guess, fit in zip(self.samples, (fits - fits.mean()).tolist(), strict=True):
            totals.update(dict.fromkeys(guess, fit))
            counts.update(set(guess))
        return sorted(totals, key=lambda token: -totals[token] / counts[token] ** 0.5)

    def search(self, held: Tensor, budget: int) -> tuple[Guess, int]:
        """The nearest guess, and the calls that it took."""
        target = self._whitened(held)
        known = dict(zip(self.samples, (self.sampled - target).square().sum(1).tolist(), strict=True))
        best, calls = min(known, key=known.__getitem__), 0
        alone: dict[int, Tensor] = {}

        def is_over() -> bool:
            return calls >= budget or known[best] <= _FOUND * self.typical

        def states_of(guesses: list[Guess]) -> Tensor:
            nonlocal best, calls
            states, calls = self._whitened(self.states_of(guesses)), calls + 1
            known.update(zip(guesses, (states - target).square().sum(1).tolist(), strict=True))
            best = min([best, *guesses], key=known.__getitem__)
            return states

        def nearest(guesses: list[Guess], count: int = 1) -> list[Guess]:
            if (new := [guess for guess in dict.fromkeys(guesses) if guess not in known]) and not is_over():
                states_of(new)
            return sorted(known.keys() & guesses, key=lambda guess: (known[guess], guess))[:count]

        def shortlisted(unexplained: Tensor) -> list[int]:
            """A token shares its samples with others, so the likeliest ones are then tried alone."""
            likely = self._likeliest(unexplained)[:_TRIED_ALONE]
            if (new := [token for token in likely if token not in alone]) and not is_over():
                alone.update(zip(new, states_of([(token,) for token in new]), strict=True))
            if not alone:
                return likely[:_SHORTLIST]
            states = torch.stack(list(alone.values()))
            states -= states.mean(0)
            fits = dict(zip(alone, linear(normalize(states), unexplained).tolist(), strict=True))
            return sorted(fits, key=lambda token: -fits[token])[:_SHORTLIST]

        # From left to right: a token's write depends on the few before it, so the right one fits best in its place.
        shortlist, stuck_at = shortlisted(target), set[Guess]()
        while not is_over():
            beam: list[Guess] = [()]
            ends: list[Guess] = []
            for _ in range(self.lengths[-1]):
                beam = nearest([(*guess, token) for guess in beam for token in shortlist], _BEAM)
                ends += beam
            guess, before = nearest(ends or [best])[0], None
            while guess != before and not is_over():
                before = guess
                missing = shortlisted(target - states_of([guess])[0])[: _SHORTLIST // 3]
                edits = (one for one in _edited(guess, missing) if len(one) <= self.lengths[-1])
                (guess,) = nearest([guess, *edits])
                if guess == before:
                    (guess,) = nearest([guess, *_moved(guess)])
                shortlist = list(dict.fromkeys([*guess, *missing, *shortlist]))[:_SHORTLIST]
            if best in stuck_at:
                break
            stuck_at.add(best)
        return best, calls
