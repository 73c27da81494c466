"""The backend for a live server."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import PurePath

from vestige.arms.scenarios import wanted_scenarios
from vestige.core.arm import ARMS, DELETED, VISIBLE
from vestige.core.backend import Need, Prefill, Reply, Sampling, Tokens
from vestige.core.probe import PROBES, AnswerProbe
from vestige.core.rendered import SCRAMBLED, Passage, RenderedItem
from vestige.core.renderer import Renderer
from vestige.core.server import ServerBackend, ServerContext, after_scenario
from vestige.errors import VestigeError
from vestige.files import digest
from vestige.payloads.label import ONE_OF_FEW
from vestige.probes.direct import DIRECT
from vestige.probes.rank import RANK
from vestige.reference import BUNDLED
from vestige.servers import scenarios
from vestige.servers.adapter import Prompt, Request
from vestige.servers.asking import NO_SAVED_SLOTS, Asker, canary
from vestige.servers.client import Client, retried
from vestige.servers.detect import connect
from vestige.servers.fitting import fit_server
from vestige.servers.llama import Llama
from vestige.servers.player import Player, Server
from vestige.servers.sizing import fresh_prompts
from vestige.servers.slots import SlotFiles
from vestige.store.records import Setup
from vestige.store.settings import ALL_SCENARIOS, Settings

ServerContexts = list[ServerContext]


class ServerPrefill(Prefill):
    def visible(self) -> ServerContexts:
        return after_scenario(VISIBLE, self)

    def deleted(self) -> ServerContexts:
        return after_scenario(DELETED, self)


class HttpBackend(ServerBackend):
    def __init__(self, settings: Settings, renderer: Renderer) -> None:
        super().__init__(settings, renderer)
        self.client = Client(str(settings.server), settings.server_timeout)
        self.scenarios = wanted_scenarios(settings.scenario)

    def close(self) -> None:
        self.client.close()

    def start(self, items: list[RenderedItem]) -> Setup:
        settings, renderer, item = self.settings, self.renderer, items[0].item
        # With the template, so that the control tokens are compared too.
        message = item.prefix + item.span_with(item.candidates[0]) + item.distractor + item.question
        with renderer.template.undated():
            sample = renderer.prompt(message).text
        self.adapter = adapter = retried(lambda: connect(self.client, settings, renderer, sample))
        may_pin = settings.dedicated or "id_slot" in settings.request_fields
        if isinstance(adapter, Llama) and not may_pin and any(map(self._is_pinned, self.scenarios)):
            retried(adapter.take_offered_slot)
        slots = SlotFiles(adapter, settings.slot_dir) if settings.slot_dir else None
        if slots:
            retried(slots.digest)
        # How many tokens follow the span in every item, at the longest distance.
        tail = min(rendered.passage.shape[-1] for rendered in items) + max(settings.distances)
        self._require_reach(items, tail)
        pinned = self._is_pinned(self.scenarios[0])
        fit = fit_server(adapter, settings.opening, self.scenarios, tail, pinned=pinned)
        self.server = Server(adapter, fit, slots).pinned(pinned)
        self.abilities = self._abilities()
        self._require_fit(items)

        needs = {need for name in settings.probes for need in PROBES[name].needs}
        return Setup(
            model=PurePath(adapter.model).name if adapter.model.endswith(".gguf") else adapter.model,
            fingerprint=digest([adapter.model, adapter.context, renderer.tokenizer.get_vocab(), sample]),
            kernels={"server": adapter.kind},
            versions=adapter.versions,
            canary=retried(lambda: canary(self.server)) if adapter.takes_tokens and needs else [],
            fit=self.server.fit,
            notes=list(self._notes(tail)),
        )

    def _is_pinned(self, arm: str) -> bool:
        """Naming a slot overwrites whichever chat it holds, so it takes --dedicated, or an option that needs it."""
        settings = self.settings
        if settings.dedicated or "id_slot" in settings.request_fields or settings.scenario in ("restore", "shift"):
            return True
        return bool(settings.slot_dir) and arm not in NO_SAVED_SLOTS

    def _abilities(self) -> frozenset[Need]:
        adapter, fit, is_named = self.adapter, self.server.fit, self.settings.scenario != ALL_SCENARIOS
        has = {
            Need.SERVER: True,
            Need.SCORES: adapter.gives_scores,
            Need.TWINS: adapter.gives_scores,
            Need.FLUSH: adapter.takes_tokens,
            Need.SHIFT: isinstance(adapter, Llama),
            Need.SLOTS: (not isinstance(adapter, Llama) or adapter.slots > 1) and (is_named or fit.overlaps),
            Need.SAVED_SLOTS: self.server.slots is not None,
            Need.DRAFTS: fit.drafts and RANK.name in self.settings.probes,
            Need.NAMING: is_named,
            Need.DEDICATED: is_named or self.settings.dedicated,
        }
        return frozenset(filter(has.get, has))

    def _require_fit(self, items: list[RenderedItem]) -> None:
        settings, most = self.settings, self.adapter.context
        longest = max(items, key=lambda rendered: rendered.length(0, settings.max_new_tokens))
        prompts = fresh_prompts(self.server, longest.passage, settings.opening)
        runnable = [name for name in self.scenarios if self.abilities.issuperset(ARMS[name].needs)]
        length = longest.length(max(settings.distances), settings.max_new_tokens)
        length += len(prompts.history.tokens) - len(longest.passage.tokens)
        length += max(map(scenarios.extra_tokens, runnable), default=0)
        if most and length >= most:
            raise VestigeError(f"an item needs {length:,} tokens, and the server's context holds {most:,}")

    def _require_reach(self, items: list[RenderedItem], tail: int) -> None:
        """Refuse settings under which the scenario's fault could not show."""
        settings, adapter = self.settings, self.adapter
        chunk = settings.request_fields.get("n_cache_reuse")
        if "edit" in self.scenarios and isinstance(chunk, int | float) and chunk > tail:
            raise VestigeError(
                f"n_cache_reuse acts only where {chunk} tokens follow the span, and here {tail} do. "
                f"Add a distance of {chunk} or more"
            )
        writes_a_value = DIRECT.name in settings.probes and any(one.item.kind != ONE_OF_FEW.name for one in items)
        if "next-request" in self.scenarios and adapter.takes_tokens and not writes_a_value:
            raise VestigeError(
                "next-request needs the direct probe and items other than labels, to try its one-token prompt"
            )
        if settings.scenario == "shift" and any(len(one.passage.spans) > 1 or one.echoes for one in items):
            raise VestigeError("a context shift drops one run of tokens, so it needs items with one span and no echo")
        if settings.scenario == "draft" and RANK.name not in settings.probes:
            raise VestigeError("draft needs the rank probe, which asks the draft table about each candidate")
        probes = [PROBES[name] for name in settings.probes]
        if not any(
            isinstance(probe, AnswerProbe) or (probe.changes_verdict and adapter.gives_scores) for probe in probes
        ):
            raise VestigeError(f"none of these probes can recover a secret from a {adapter.kind} server")

    def _notes(self, tail: int) -> Iterator[str]:
        adapter = self.adapter
        if not adapter.takes_tokens:
            yield "A chat endpoint takes no one-token prompt, and its tokenizer is not checked. " + (
                "Candidates are scored from the top log-probabilities of its answer."
                if adapter.gives_scores
                else "This one gives no log-probabilities, so the audit can show a leak but cannot bound one."
            )
        if adapter.gives_scores and not self.server.keeps_twins_apart:
            yield (
                "To stay apart in this server's cache, twins have different openings. That hides a small dependence."
                + " With --dedicated they share one." * (adapter.slot is not None)
            )
        if adapter.kind == "llama" and "edit" in self.scenarios and "n_cache_reuse" not in adapter.fields:
            yield (
                f"{tail} tokens follow the span. A server with a larger --cache-reuse reuses nothing past "
                "the span here, and needs a longer distance."
            )
        if self.settings.tokenizer in BUNDLED:
            yield "The bundled models are small instruments: this says nothing about production models."

    def _asker(self, context: ServerContext) -> Asker:
        server = self.server.pinned(self._is_pinned(context.scenario))
        sizes = self.settings.opening, self.settings.max_new_tokens
        return Asker(server, context.scenario, context.passage, *sizes, context.prompt)

    def prefill(self, passages: list[Passage], original: Prefill | None = None) -> ServerPrefill:
        return ServerPrefill(passages, original)

    def write(self, prompts: list[list[int]]) -> list[str]:
        if not self.adapter.takes_tokens:
            raise VestigeError("a chat endpoint cannot write a turn of an item: give that turn's text")
        requests = (Request(Prompt(prompt), self.settings.max_new_tokens) for prompt in prompts)
        player = Player(self.server, started=bool(self.adapter.clock))
        return [retried(partial(replace(player).send, request)).text for request in requests]

    def fork(self, batches: list[ServerContexts], chosen: list[int], prompts: list[Tokens]) -> ServerContexts:
        contexts = (batch[index] for batch in batches for index in chosen)
        return [replace(one, prompt=(*one.prompt, *prompt)) for one, prompt in zip(contexts, prompts, strict=True)]

    def generate(self, forked: ServerContexts, limit: int, sampling: Sampling | None = None) -> list[Reply]:
        if sampling:
            raise VestigeError("a server is asked for greedy answers only")
        return [self._asker(context).generate(limit) for context in forked]

    def score(self, forked: ServerContexts, leads: list[Tokens], candidates: Sequence[Sequence[Tokens]]) -> list[Reply]:
        return [
            self._asker(context).score(lead, own) for context, lead, own in zip(forked, leads, candidates, strict=True)
        ]

    def compare_twins(
        self,
        contexts: ServerContexts,
        twins_by_name: dict[str, Callable[[], ServerContexts]],
        items: list[RenderedItem],
    ) -> list[Reply | None]:
        triples = zip(contexts, twins_by_name[SCRAMBLED](), items, strict=True)
        return [
            retried(partial(self._asker(own).compare_twins, twin.passage, rendered.question))
            for own, twin, rendered in triples
        ]

    def still_cached(self, context: ServerContext) -> Reply:
        return retried(self._asker(context).still_cached)

    def compare_with_cold(self, context: ServerContext) -> Reply | None:
        return retried(self._asker(context).compare_with_cold)

    def schedule(self, arms: list[str], distances: list[int], batch: int) -> list[tuple[int, list[str]]]:
        """The negative control comes first, before the server has seen the secret at all."""
        ordered = sorted(arms, key=lambda arm: (arm != DELETED, arm == VISIBLE))
        return [(distance, [arm]) for arm in ordered for distance in distances]
