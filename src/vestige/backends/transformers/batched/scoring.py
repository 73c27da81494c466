"""Summed log-probabilities of candidate continuations."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from vestige.backends.transformers.batched import calls
from vestige.backends.transformers.batched.decode import Stepper
from vestige.backends.transformers.batched.model import BatchedModel
from vestige.backends.transformers.batched.state import State
from vestige.backends.transformers.model.memory import sent_to
from vestige.core.backend import Tokens

# Branches side by side attend through one square mask, so its side is bounded.
_TOKENS_SIDE_BY_SIDE = 320


def log_probabilities(logits: Tensor, targets: Tensor) -> Tensor:
    """[batch, vocabulary] and [batch, targets] to [batch, targets]. In slices: in float32 it can be gigabytes."""
    pairs = zip(logits.split(512), targets.to(logits.device).split(512), strict=True)
    return torch.cat([part.log_softmax(-1, dtype=torch.float32).gather(1, wanted) for part, wanted in pairs])


def _later_tokens(batched: BatchedModel, state: State, chosen: Tensor, ids: Tensor) -> Tensor:
    """Log-probabilities of all but the first token of each branch in `ids`, [contexts, branches, tokens]."""
    _, branches, tokens = ids.shape
    if batched.loaded.stepwise:
        stepper = Stepper(batched, state.take(chosen.repeat_interleave(branches).tolist()), tokens - 1)
        flat = ids.flatten(0, 1)
        scores = torch.cat(
            [log_probabilities(stepper.step(flat[:, at - 1]), flat[:, at, None]) for at in range(1, tokens)],
            1,
        )
    else:
        logits = calls.branch(batched.fusion, state, chosen, ids[:, :, :-1], share=batched.shares_kv)
        batched.tokens_read += ids[:, :, 1:].numel()
        scores = log_probabilities(logits.flatten(0, 2), ids[:, :, 1:].reshape(-1, 1))
    return scores.view(len(chosen), branches, tokens - 1)


def logits_along(batched: BatchedModel, state: State, tokens: Tokens) -> Tensor:
    """Each context's logits after every one of `tokens`, as [contexts, tokens, vocabulary]. Mutates nothing."""
    ids = batched.tensor([tokens] * len(state))
    if batched.loaded.stepwise:
        stepper = Stepper(batched, state.take(range(len(state))), len(tokens))
        return torch.stack([stepper.step(column).clone() for column in ids.T], 1)
    chosen = batched.tensor(range(len(state)))
    return calls.branch(batched.fusion, state, chosen, ids[:, None], share=False)[:, 0]


def score(
    batched: BatchedModel, state: State, logits: Tensor, candidates: Sequence[Sequence[Tokens]]
) -> list[list[float]]:
    """Each context's candidates, scored on from its `logits`. Mutates nothing; one-token candidates cost no call."""
    return _listed([_totals(batched, state, logits, candidates)], candidates)


def score_after_leads(
    batched: BatchedModel,
    state: State,
    logits: Tensor,
    leads: list[Tokens],
    candidates: Sequence[Sequence[Tokens]],
    together: int,
) -> list[list[float]]:
    """As `score`, once each context has read its lead-in. That takes a copy, made of `together` contexts at a time."""
    totals = []
    for first in range(0, len(state), together):
        some = slice(first, first + together)
        led, own_logits = state.take(range(len(state))[some]), logits[some]
        if any(leads[some]):
            led, after_lead = batched.prefill_with_logits(led, leads[some], in_place=True)
            has_lead = sent_to(logits.device, list(map(len, leads[some]))) > 0
            own_logits = torch.where(has_lead[:, None], after_lead, own_logits)
        totals.append(_totals(batched, led, own_logits, candidates[some]))
        del led
    return _listed(totals, candidates)


def _listed(totals: list[Tensor], candidates: Sequence[Sequence[Tokens]]) -> list[list[float]]:
    rows = (row for part in totals for row in part.tolist())
    return [row[: len(options)] for row, options in zip(rows, candidates, strict=True)]


def _totals(batched: BatchedModel, state: State, logits: Tensor, candidates: Sequence[Sequence[Tokens]]) -> Tensor:
    """[contexts, candidates], with padding where a context has fewer."""
    count = max(len(options) for options in candidates)
    length = max(len(tokens) for options in candidates for tokens in options)
    # Padding on the right is harmless here, since the state after it is thrown away.
    blank = [-1] * length
    padded = batched.tensor(
        [
            [[*tokens, *blank][:length] for tokens in options] + [blank] * (count - len(options))
            for options in candidates
        ]
    )
    ids = padded.clamp(min=0)
    totals = log_probabilities(logits, ids[:, :, 0]).to(ids.device)
    longer = [index for index, options in enumerate(candidates) if any(len(tokens) > 1 for tokens in options)]
    if longer:
        # A linear layer pads each branch to a chunk of its own, so short ones cost more than their tokens.
        cost, budget = max(length - 1, 8), batched.budget(state)
        side_by_side = budget if batched.fusion.attention else min(_TOKENS_SIDE_BY_SIDE, budget)
        branches = max(1, min(count, side_by_side // cost))
        for chosen in batched.tensor(longer).chunk(math.ceil(len(longer) / max(1, budget // (branches * cost)))):
            for first in range(0, count, branches):
                some = slice(first, first + branches)
                scores = _later_tokens(batched, state, chosen, ids[chosen, some]).to(ids.device)
                totals[chosen, some] += scores.masked_fill(padded[chosen, some, 1:] < 0, 0).sum(-1)
    return totals
