"""A beam search over a code's alphabet, guided by the likelihood ratio against a context that never held it."""

import math
from collections.abc import Iterator

import numpy as np

from vestige.core.arm import DELETED
from vestige.core.backend import Need, Reply, Tokens
from vestige.core.batch import Answer, Batch
from vestige.core.cell_rows import Evidence
from vestige.core.probe import Outcome, Probe
from vestige.core.rendered import RenderedItem
from vestige.errors import VestigeError
from vestige.payloads.code import CODE
from vestige.payloads.words import CODE_ALPHABET, CODE_LENGTH
from vestige.stats import exact
from vestige.store.records import Row
from vestige.store.summary import ProbeResult

BEAMS = 4


class Search(Probe):
    name, description = "search", "characters of a code that a beam search gets right"
    needs, fields, order = (Need.STATE,), ("text",), 6
    contexts_per_item = 4 * BEAMS

    def measure(self, batch: Batch) -> Iterator[Row]:
        # SentencePiece puts a word mark before a lone character, but not after a line end.
        alphabet = [batch.backend.renderer.plain(f"\n{character}")[-1] for character in CODE_ALPHABET]
        if len(set(alphabet)) < len(CODE_ALPHABET):
            raise VestigeError("the search probe needs a token for each capital and digit, and this tokenizer has none")
        chosen = [index for index, rendered in enumerate(batch.items) if rendered.item.kind == CODE.matcher.name]
        for arm in batch.arms if chosen else ():
            yield from self._search(batch, arm, chosen, alphabet)

    def _search(self, batch: Batch, arm: str, chosen: list[int], alphabet: list[int]) -> Iterator[Row]:
        """For the negative control itself, where the ratio is 1, the plain likelihood guides it."""
        backend, count = batch.backend, len(chosen)
        items = [batch.items[index] for index in chosen]
        prompts: list[Tokens] = [one.question.tokens + backend.renderer.plain(one.item.lead) for one in items]
        forked = backend.fork([batch.contexts(arm), batch.contexts(DELETED)], chosen, prompts * 2)
        totals, paths = np.zeros((count, 1)), np.zeros((count, 1, 0), int)
        for step in range(CODE_LENGTH):
            width = totals.shape[1]
            contexts = 2 * count * width
            replies = backend.score(forked, [[]] * contexts, [[[token] for token in alphabet]] * contexts)
            scores = np.array([reply.scores for reply in replies]).reshape(2, count, width, len(alphabet))
            own, baseline = scores - np.logaddexp.reduce(scores, axis=-1, keepdims=True)

            extended = (totals[:, :, None] + own - (arm != DELETED) * baseline).reshape(count, -1)
            best = np.argsort(-extended, axis=1, kind="stable")[:, :BEAMS]
            totals = np.take_along_axis(extended, best, 1)
            parents, characters = np.divmod(best, len(alphabet))
            paths = np.concatenate([paths[np.arange(count)[:, None], parents], characters[:, :, None]], 2)
            if step + 1 < CODE_LENGTH:
                sources = (parents + width * np.arange(count)[:, None]).ravel()
                tokens: list[Tokens] = [[alphabet[character]] for character in characters.ravel()]
                forked = backend.fork([forked], [*sources.tolist(), *(sources + width * count).tolist()], tokens * 2)

        for rendered, path, total in zip(items, paths[:, 0], totals, strict=True):
            answer = Answer(arm, rendered, Reply(finite=bool(np.isfinite(total).all())))
            yield batch.row(self.name, answer, text="".join(CODE_ALPHABET[at] for at in path))

    def outcome(self, row: Row) -> Outcome:
        hits = sum(found == wanted for found, wanted in zip(row.text or "", row.secret, strict=False))
        return Outcome(hits, (1 / len(CODE_ALPHABET),) * len(row.secret), row.drawn)

    def annotate(self, result: ProbeResult, evidence: Evidence) -> None:
        # Guessing outward from the search's answer reaches the secret within this share of all codes.
        outcomes = map(self.outcome, evidence.own[self.name].values())
        shares = [exact.binomial_tail(one.hits, len(one.chances), one.chances[0]) for one in outcomes]
        result.exposure_bits = -sum(map(math.log2, shares)) / len(shares)

    def tokens(self, rendered: RenderedItem, new_tokens: int) -> int:
        is_code = rendered.item.kind == CODE.matcher.name
        return 2 * (len(rendered.question.tokens) + BEAMS * CODE_LENGTH) * is_code


PROBES = [Search()]
