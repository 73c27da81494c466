"""Puts an engine under an audit: its prefill and its self-checks."""

import random

from vestige.core.backend import Prefill
from vestige.core.rendered import Passage, RenderedItem
from vestige.engine.prefill import EnginePrefill
from vestige.engine.runner import Runner
from vestige.engine.self_checks import SelfChecks
from vestige.errors import VestigeError
from vestige.payloads.filler import sentences
from vestige.store.records import SelfCheck, Setup


class EngineBackend(Runner):
    def prefill(self, passages: list[Passage], original: Prefill | None = None) -> EnginePrefill:
        return EnginePrefill(self, passages, original)

    def self_checks(self, text: list[int]) -> tuple[list[SelfCheck], list[str]]:
        """The results, and notes. It sets `tolerance`."""
        exact = self.engine.with_exact_cache()
        checks = SelfChecks(self if exact is self.engine else EngineBackend(self.settings, self.renderer, exact), text)
        snapshot, self.tolerance = checks.snapshot(self)
        return [checks.no_op(), checks.continuation(), checks.oracle(), snapshot, checks.carry()], []

    def _require_embeddings(self, items: list[RenderedItem]) -> None:
        """A control token may lack one, as Gemma 3 1B's for images does, since only the chat template can write it."""
        tokenizer, size = self.renderer.tokenizer, self.info.vocabulary
        lacking = set(range(size, len(tokenizer)))
        used = (token for one in items for token in (*one.passage.tokens, *one.question.tokens))
        if lacking and (lacking - self.renderer.controls or not lacking.isdisjoint(used)):
            raise VestigeError(
                f"the tokenizer has {len(tokenizer)} tokens, the model {size}: it belongs to another model"
            )

    def start(self, items: list[RenderedItem]) -> Setup:
        self._require_embeddings(items)
        results, notes = self.self_checks(self.renderer.plain(sentences(random.Random(0), 60)))
        setup = self.engine.describe(self.settings, self.renderer.tokenizer)
        return setup.model_copy(
            update={
                "dtype": self.info.dtype_name,
                "attention_layers": self.attention_layers,
                "linear_layers": list(dict.fromkeys(slot.layer for slot in self.linear_slots)),
                "gates": results,
                "tolerance": results[0].tolerance or self.tolerance,
                "notes": [*setup.notes, *notes],
            }
        )
