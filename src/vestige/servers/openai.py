"""OpenAI's protocol, and vLLM's completions endpoint, which extends it."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import zip_longest
from typing import Any, Generic, Literal, TypeVar

from pydantic import BaseModel

from vestige.errors import VestigeError
from vestige.servers.adapter import Adapter, Count, Request, Response, Route, Step
from vestige.servers.client import BusyError

Finished = Literal["stop", "length", "tool_calls", "function_call", "eos", "eos_token", "stop_sequence"]
"""Any other reason, such as an abort or a filter, is a failed request and not a miss."""
_ID = "token_id:"


class _Details(BaseModel):
    cached_tokens: Count | None = None


class _Usage(BaseModel):
    prompt_tokens: Count | None = None
    prompt_tokens_details: _Details | None = None


class Choice(BaseModel):
    finish_reason: Finished | None = None

    @property
    def written(self) -> str | None:
        raise NotImplementedError


Chosen = TypeVar("Chosen", bound=Choice)


class Part(BaseModel, Generic[Chosen]):
    """A whole answer, or one event of a streamed one."""

    choices: list[Chosen]
    usage: _Usage | None = None
    system_fingerprint: str | None = None


def joined(parts: Sequence[tuple[float, Part[Chosen]]], where: str, *, dropped: bool) -> tuple[Response, list[Chosen]]:
    """The answer without its scores, and the choices that they are in."""
    timed = [(seconds, choice) for seconds, part in parts for choice in part.choices[:1]]
    if not dropped and not any(choice.finish_reason for _, choice in timed):
        raise VestigeError(f"{where} gave an answer with no finish_reason")
    usage = next((part.usage for _, part in reversed(parts) if part.usage), _Usage())
    response = Response(
        "".join(choice.written or "" for _, choice in timed),
        usage.prompt_tokens,
        (usage.prompt_tokens_details or _Details()).cached_tokens,
        # An event that only names the role may be sent before the prompt is read.
        seconds=next((seconds for seconds, choice in timed if choice.written or choice.finish_reason), 0.0),
    )
    return response, [choice for _, choice in timed]


class _Logprobs(BaseModel):
    tokens: list[str] = []
    top_logprobs: list[dict[str, float | None] | None] = []


class _Text(Choice):
    text: str
    logprobs: _Logprobs | None = None

    @property
    def written(self) -> str:
        return self.text


class _Reset(BaseModel):
    success: bool = True


class _Receipt(BaseModel):
    result: Literal["forgotten"]


class _Digests(BaseModel):
    blocks: set[str]


class Vllm(Adapter):
    kind, path = "vllm", "/v1/completions"
    engine = "vLLM"
    # `echo` and `prompt_logprobs` skip the prefix cache.
    reserved = frozenset({"echo", "prompt_logprobs", "skip_reading_prefix_cache", "n", "stop", "stream_options"})
    takes_salt = True

    def body(self, request: Request, route: Route) -> dict[str, Any]:
        body = {"model": route.lora or self.model, "prompt": request.prompt.tokens, "max_tokens": request.new_tokens}
        body |= {"temperature": 0, "cache_salt": route.salt}
        if route.session:
            body["session_id"] = route.session
        if request.ignores_eos:
            body["ignore_eos"] = True
        if request.drop_after is not None:
            body["stream"] = True
        elif self.clock and request.new_tokens > 1:
            body |= {"stream": True, "stream_options": {"include_usage": True}}
        if request.lists_steps:
            body |= {"logprobs": self.listed, "return_tokens_as_token_ids": True}
        if request.scored:
            body |= {"logprobs": 1, "logprob_token_ids": request.scored, "return_tokens_as_token_ids": True}
        return body

    def _send(self, body: dict[str, Any], drop_after: int | None = None) -> Response:
        parts = self.client.events(Part[_Text], self.path, body, drop_after)
        response, choices = joined(parts, self.client.url + self.path, dropped=drop_after is not None)
        for listed in (choice.logprobs for choice in choices if choice.logprobs):
            for chosen, top in zip_longest(listed.tokens, listed.top_logprobs):
                scores = [(token.removeprefix(_ID), logprob) for token, logprob in (top or {}).items()]
                response.steps.append(Step.of((chosen or "").removeprefix(_ID), scores))
                response.tokens.extend(map(int, re.findall(rf"^{_ID}(\d+)$", chosen or "")))
        top = response.steps[0].top if response.steps else {}
        response.scores.update({token: top.get(str(token), math.nan) for token in body.get("logprob_token_ids", ())})
        return response

    def capacity(self) -> int | None:
        with suppress(VestigeError):
            line = "".join(re.findall(r"^vllm:cache_config_info.*", self.client.send("/metrics"), re.MULTILINE)[:1])
            if len(sizes := re.findall(r'\b(?:block_size|num_gpu_blocks)="(\d+)"', line)) == 2:
                return math.prod(map(int, sizes))
        return None

    def flush(self) -> None:
        # Without `reset_external`, what a KV connector has offloaded stays.
        if not self.client.ask(_Reset, "/reset_prefix_cache?reset_external=true", {}).success:
            raise BusyError("vLLM did not reset its prefix cache: other requests hold blocks")

    def forget(self, session: str) -> None:
        self.client.ask(_Receipt, "/v1/forget", {"session_id": session})

    def block_digests(self) -> set[str]:
        return self.client.ask(_Digests, "/v1/cache_digest").blocks
