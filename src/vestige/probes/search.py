"""The `search` probe: a beam search over a code's alphabet, guided by the likelihood ratio against `deleted`."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from vestige.engine.state import State
from vestige.errors import VestigeError
from vestige.items.words import CODE_ALPHABET, CODE_LENGTH
from vestige.probes.panel import Panel
from vestige.runs.records import Row

BEAMS = 4


def search(panel: Panel, arm: str, deleted: State) -> Iterator[Row]:
    """For `deleted` itself, where the ratio is 1, the plain likelihood guides it."""
    reader, prompter = panel.reader, panel.prompter
    # SentencePiece puts a word mark before a lone character, but not after a line end.
    alphabet = [prompter.plain(f"\n{character}")[-1] for character in CODE_ALPHABET]
    if len(set(alphabet)) < len(CODE_ALPHABET):
        raise VestigeError("the search probe needs a token for each capital and digit, and this tokenizer has none")
    pair = replace(panel, arms={"arm": panel.arms[arm], "deleted": deleted})
    asked = pair.ask(
        lambda trial: trial.question.tokens + prompter.plain(trial.item.lead) if trial.item.kind == "code" else None
    )
    if asked is None:
        return
    trials = [trial for name, trial in asked.entries if name == "arm"]
    state, logits, count = asked.state, asked.logits, len(trials)
    del asked
    totals, paths = torch.zeros(count, 1), torch.zeros(count, 1, 0, dtype=torch.long)
    for step in range(CODE_LENGTH):
        own, baseline = logits[:, alphabet].float().log_softmax(-1).cpu().view(2, count, -1, len(alphabet))
        width = totals.shape[1]
        totals, best = (totals[:, :, None] + own - (arm != "deleted") * baseline).flatten(1).topk(BEAMS)
        parents, characters = best // len(alphabet), best % len(alphabet)
        paths = torch.cat([paths[torch.arange(count)[:, None], parents], characters[:, :, None]], 2)
        if step + 1 < CODE_LENGTH:
            rows = (parents + width * torch.arange(count)[:, None]).flatten()
            state = state.take(torch.cat([rows, rows + width * count]).tolist())
            tokens = [[alphabet[character]] for character in characters.flatten().tolist()]
            state, logits = reader.ask(state, tokens * 2, consume=True)
    for trial, path, sound in zip(trials, paths[:, 0].tolist(), totals.isfinite().all(1).tolist(), strict=True):
        yield panel.row((arm, trial), "search", text="".join(CODE_ALPHABET[at] for at in path), finite=sound)
