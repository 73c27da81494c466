"""llama.cpp's llama-server, through its own `/completion`."""

import math
from contextlib import suppress
from itertools import takewhile
from typing import Any
from urllib.parse import urlencode

from pydantic import BaseModel, Field, RootModel

from vestige.core.renderer import Renderer
from vestige.errors import VestigeError
from vestige.servers.adapter import Adapter, Count, Prompt, Request, Response, Route, Step, Tokens
from vestige.servers.client import Client
from vestige.servers.prompts import fresh_text

FORCE = 100.0
"""A logit bias that leaves the other tokens no probability."""
_LEAST_PROBABILITY = 1e-38


class _Settings(BaseModel):
    n_ctx: Count


class _Props(BaseModel):
    default_generation_settings: _Settings
    total_slots: int = Field(ge=1, le=4096)
    build_info: str = ""


class _Probability(BaseModel):
    id: int
    prob: float = Field(ge=0, le=1.001)


class _Logprob(BaseModel):
    id: int
    logprob: float | None


class _Step(BaseModel):
    id: int = -1
    top_probs: list[_Probability] = []
    top_logprobs: list[_Logprob] = []


class _Lora(BaseModel):
    id: int
    scale: float = 0.0
    alora_invocation_string: str | None = None
    """Such an adapter shares the base model's cache by design."""


class _Timings(BaseModel):
    cache_n: Count | None = None
    draft_n: Count = 0


class _Completion(BaseModel):
    """A whole answer, or one event of a streamed one."""

    content: str = ""
    tokens: list[int] = []
    id_slot: int = 0
    tokens_evaluated: Count | None = None
    timings: _Timings = _Timings()
    completion_probabilities: list[_Step] = []

    def steps(self) -> list[Step]:
        """A token that is part of a character has no entry, so only the entries before it are in their places."""
        entries = self.completion_probabilities
        tokens = self.tokens or [entry.id for entry in entries if entry.id >= 0]
        whole = takewhile(lambda pair: pair[0] == pair[1].id, zip(tokens, entries, strict=False))
        return [Step.of(token, [(one.id, one.logprob) for one in entry.top_logprobs]) for token, entry in whole]


class Llama(Adapter):
    """Twins are kept apart by pinning a slot and having a play's first request read from the start."""

    kind, path = "llama", "/completion"
    engine = "llama-server"
    reserved = frozenset({"max_tokens", "n", "n_cmpl", "grammar", "json_schema", "stop", "mirostat"})
    skips_cache = True

    def __init__(self, client: Client, model: str, fields: dict[str, Any], renderer: Renderer) -> None:
        super().__init__(client, model, fields, renderer)
        props = client.ask(_Props, f"/props?{urlencode({'model': model})}")
        self.slots, self.context = props.total_slots, props.default_generation_settings.n_ctx
        self.versions = {"llama-server": props.build_info}
        # Scoring samples a token, which the slot then holds. Unseeded, twins' saved slots would differ by that.
        self.fields.setdefault("seed", 0)
        slot = self.fields.pop("id_slot", 0)
        if type(slot) is not int or not -1 <= slot < self.slots:
            raise VestigeError(f"id_slot must be -1, or a slot from 0 to {self.slots - 1}")
        self.slot = None if slot < 0 else slot
        self._scales: dict[str, list[dict[str, float]]] = {}

    def take_offered_slot(self) -> None:
        """Pin to the slot that the server gives a new chat, which is the one that other users miss least."""
        body = self.body(Request(Prompt(fresh_text(self.renderer, 32)), 2), Route("", None, first=True))
        self.slot = max(0, self.client.ask(_Completion, self.path, self.fields | body).id_slot)

    def list_loras(self) -> list[str]:
        """Each adapter alone, and none at all, but for the choice that the server makes by default."""
        with suppress(VestigeError):
            path = f"/lora-adapters?{urlencode({'model': self.model})}"
            loras = self.client.ask(RootModel[list[_Lora]], path).root
            choices = {"no adapter": -1} | {
                f"adapter {one.id}": one.id for one in loras if not one.alora_invocation_string
            }
            for name, chosen in choices.items() if "lora" not in self.fields else ():
                if any(one.scale != (one.id == chosen) for one in loras):
                    self._scales[name] = [{"id": one.id, "scale": float(one.id == chosen)} for one in loras]
        return list(self._scales)

    def body(self, request: Request, route: Route) -> dict[str, Any]:
        body = {
            "model": self.model,
            "prompt": request.prompt.tokens,
            "n_predict": request.new_tokens,
            "temperature": 0,
        }
        if self.slot is not None and route.lane is not None:
            body["id_slot"] = (self.slot + route.lane) % self.slots
        if route.first:
            body["cache_prompt"] = False
        if route.lora:
            body["lora"] = self._scales[route.lora]
        if request.ignores_eos:
            body["ignore_eos"] = True
        if request.drop_after is not None:
            body["stream"] = True
        if request.lists_steps:
            body |= {"n_probs": self.listed, "return_tokens": True}
        if request.scored:
            # One bias on all of them keeps their ratios, and brings them to the top of a single answer.
            body |= {
                "logit_bias": [[token, FORCE] for token in request.scored],
                "n_probs": len(request.scored),
                "post_sampling_probs": True,
                "samplers": ["temperature"],
                "temperature": 1,
                # On a hybrid, the server can abort if a prompt that was answered with one token comes again.
                "n_predict": 2,
            }
        return body

    def _send(self, body: dict[str, Any], drop_after: int | None = None) -> Response:
        parts = [part for _, part in self.client.events(_Completion, self.path, body, drop_after)]
        if drop_after is not None:
            written = [token for part in parts for token in part.tokens]
            return Response("".join(part.content for part in parts), None, None, tokens=written)
        found = parts[-1]
        top = {one.id: one.prob for step in found.completion_probabilities[:1] for one in step.top_probs}
        wanted = [token for token, _ in body.get("logit_bias", ())]
        # A token whose probability underflows is left out. If the rest fall short of 1, the bias was ignored.
        whole = sum(top.get(token, 0.0) for token in wanted) > 0.99
        scores = {token: math.log(max(top.get(token, 0.0), _LEAST_PROBABILITY)) for token in wanted if whole}
        steps, timings = found.steps() if body.get("return_tokens") else [], found.timings
        tokens = found.tokens or [int(step.chosen) for step in steps]
        return Response(found.content, found.tokens_evaluated, timings.cache_n, scores, steps, tokens, timings.draft_n)

    def tokenize(self, text: str) -> list[int]:
        return self.client.ask(Tokens, "/tokenize", {"model": self.model, "content": text}).tokens

    def flush(self) -> None:
        for slot in range(self.slots):
            self.act_on_slot("erase", slot)

    def act_on_slot(self, action: str, slot: int | None = None, **fields: str) -> None:
        self.client.send(
            f"/slots/{self.slot if slot is None else slot}?action={action}", {"model": self.model, **fields}
        )
