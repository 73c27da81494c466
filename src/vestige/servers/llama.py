"""llama.cpp's llama-server, through its own `/completion`."""

import math
from typing import Any
from urllib.parse import urlencode

from pydantic import BaseModel, Field

from vestige.core.renderer import Renderer
from vestige.errors import VestigeError
from vestige.servers.adapter import Adapter, Count, Request, Response, Route, Tokens
from vestige.servers.client import Client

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


class _Step(BaseModel):
    top_probs: list[_Probability]


class _Timings(BaseModel):
    cache_n: Count | None = None
    draft_n: Count = 0


class _Completion(BaseModel):
    content: str
    tokens_evaluated: Count
    timings: _Timings
    completion_probabilities: list[_Step] = []


class Llama(Adapter):
    """Twins are kept apart by pinning a slot and having an episode's first request read from the start."""

    kind, path = "llama", "/completion"
    engine = "llama-server"
    reserved = frozenset({"max_tokens", "n", "n_cmpl", "grammar", "json_schema", "stop", "mirostat"})

    def __init__(self, client: Client, model: str, fields: dict[str, Any], renderer: Renderer) -> None:
        super().__init__(client, model, fields, renderer)
        props = client.ask(_Props, f"/props?{urlencode({'model': model})}")
        self.slots, self.context = props.total_slots, props.default_generation_settings.n_ctx
        self.versions = {"llama-server": props.build_info}
        # Scoring samples a token, which the slot then holds. Unseeded, twins' saved slots would differ by that.
        self.fields.setdefault("seed", 0)
        self.slot = self.fields.pop("id_slot", 0)
        if type(self.slot) is not int or not -1 <= self.slot < self.slots:
            raise VestigeError(f"id_slot must be -1, or a slot from 0 to {self.slots - 1}")
        # Left to choose, the server may restore an earlier twin's prompt from its cache in RAM.
        self.keeps_twins_apart = self.slot >= 0

    def body(self, request: Request, route: Route) -> dict[str, Any]:
        body = {
            "model": self.model,
            "prompt": request.prompt.tokens,
            "n_predict": request.new_tokens,
            "temperature": 0,
        }
        if self.slot >= 0 and route.lane is not None:
            body["id_slot"] = (self.slot + route.lane) % self.slots
        if route.first:
            body["cache_prompt"] = False
        if request.endless:
            body |= {"stream": True, "ignore_eos": True}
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

    def _send(self, body: dict[str, Any]) -> Response:
        found = self.client.ask(_Completion, self.path, body)
        top = {one.id: one.prob for step in found.completion_probabilities[:1] for one in step.top_probs}
        wanted = [token for token, _ in body.get("logit_bias", ())]
        # A token whose probability underflows is left out. If the rest fall short of 1, the bias was ignored.
        whole = sum(top.get(token, 0.0) for token in wanted) > 0.99
        scores = {token: math.log(max(top.get(token, 0.0), _LEAST_PROBABILITY)) for token in wanted if whole}
        timings = found.timings
        return Response(found.content, found.tokens_evaluated, timings.cache_n, scores, drafted=timings.draft_n)

    def tokenize(self, text: str) -> list[int]:
        return self.client.ask(Tokens, "/tokenize", {"model": self.model, "content": text}).tokens

    def flush(self) -> None:
        for slot in range(self.slots):
            self.act_on_slot(slot, "erase")

    def act_on_slot(self, slot: int, action: str, **fields: str) -> None:
        self.client.send(f"/slots/{slot}?action={action}", {"model": self.model, **fields})
