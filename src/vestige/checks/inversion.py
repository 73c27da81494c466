"""Searches for the secret whose state is the one that is held, with no list of candidates."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

import torch
from torch import Tensor
from torch.nn.functional import linear

StatesOf = Callable[[list[str]], Tensor]
"""From guesses to the states that they would leave, as [guesses, features]. One use is one call of the budget."""

_SAMPLES, _SAMPLES_A_CALL = 1024, 256
_RIDGE = 1e-4
_FOUND = 2e-3
"""A guess this near, as a share of a random guess's distance, is taken to be right."""


class _SpentError(Exception):
    """The budget of calls is used up."""


def _rearranged(guess: str, places: list[int]) -> Iterator[str]:
    """With a run of characters moved elsewhere. A recurrent state keeps short runs better than their order."""
    letters = [guess[place] for place in places]
    for start in range(len(letters)):
        for middle in range(start + 1, len(letters)):
            for stop in range(middle + 1, len(letters) + 1):
                moved = iter(letters[:start] + letters[middle:stop] + letters[start:middle] + letters[stop:])
                yield "".join(next(moved) if at in places else character for at, character in enumerate(guess))


class Inverter:
    """`alphabets` has the characters that may stand at each place of the secret."""

    def __init__(self, states_of: StatesOf, alphabets: Sequence[str], seed: int) -> None:
        self.states_of, self.alphabets, self.seed = states_of, alphabets, seed
        self.places = [place for place, alphabet in enumerate(alphabets) if len(alphabet) > 1]
        rng = random.Random(seed)
        self.samples = ["".join(map(rng.choice, alphabets)) for _ in range(_SAMPLES)]
        starts = range(0, _SAMPLES, _SAMPLES_A_CALL)
        states = torch.cat([states_of(self.samples[first : first + _SAMPLES_A_CALL]) for first in starts])
        self.mean = states.mean(0)
        states = states - self.mean

        # Distances are whitened by how the state varies over random guesses. Plain ones stall in local minima.
        power, vectors = torch.linalg.eigh(linear(states, states).cpu().double())
        self.is_blind = not power[-1] > 0
        scaled = vectors / (power + _RIDGE * power.mean() + 1e-30)
        self.whitening = scaled[:, 1:].to(states).T @ states
        self.weights = vectors[:, 1:].to(states)
        self.typical = float(linear(states, self.whitening).square().sum(1).mean())

    def _first_guess(self, held: Tensor) -> str:
        """Ridge regression from the state to each place's character."""
        weights = (self.weights @ linear(held - self.mean, self.whitening)).tolist()
        votes = [dict.fromkeys(alphabet, 0.0) for alphabet in self.alphabets]
        for sample, weight in zip(self.samples, weights, strict=True):
            for own, character in zip(votes, sample, strict=True):
                own[character] += weight
        return "".join(max(own, key=own.__getitem__) for own in votes)

    def _distances(self, guesses: list[str], held: Tensor) -> Tensor:
        whitened = linear(self.states_of(guesses) - held, self.whitening)
        return whitened.square().sum(1).nan_to_num(torch.inf)

    def is_near_any(self, held: Tensor, guesses: list[str]) -> bool:
        """Whether one of them comes nearer than a random guess's state lies to the mean."""
        return bool(self._distances(guesses, held).min() < self.typical)

    def search(self, held: Tensor, budget: int) -> tuple[str, int]:
        """The nearest guess, and the calls that it took."""
        rng, known, calls = random.Random(self.seed), dict[str, float](), 0

        def nearest(guesses: list[str]) -> str:
            nonlocal calls
            if new := [guess for guess in dict.fromkeys(guesses) if guess not in known]:
                if calls >= budget:
                    raise _SpentError
                known.update(zip(new, self._distances(new, held).tolist(), strict=True))
                calls += 1
            return min(guesses, key=known.__getitem__)

        def is_found(guess: str) -> bool:
            return known[guess] <= _FOUND * self.typical

        def descend(guess: str) -> str:
            while not is_found(guess):
                before = guess
                for place in reversed(self.places):
                    guess = nearest(
                        [guess, *(guess[:place] + one + guess[place + 1 :] for one in self.alphabets[place])]
                    )
                    if is_found(guess):
                        return guess
                if guess == before:
                    moved = [
                        one
                        for one in _rearranged(guess, self.places)
                        if all(map(str.__contains__, self.alphabets, one))
                    ]
                    if (guess := nearest([guess, *moved])) == before:
                        break
            return guess

        best = nearest([self._first_guess(held)])
        with suppress(_SpentError):
            guess = best
            for _ in range(0 if self.is_blind else budget):
                best = min(best, descend(guess), key=known.__getitem__)
                if is_found(best):
                    break
                # Stuck: draw a run of the best guess again.
                start = rng.randrange(len(self.places))
                redrawn = self.places[max(0, start - 2) : start + 3]
                guess = nearest(
                    ["".join(rng.choice(self.alphabets[at]) if at in redrawn else one for at, one in enumerate(best))]
                )
        return min(known, key=known.__getitem__), calls
