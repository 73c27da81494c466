"""OpenAI's protocol, and vLLM's completions endpoint, which extends it."""

from collections.abc import Sequence
from typing import Any, Generic, Literal, TypeVar

from pydantic import BaseModel

from vestige.errors import VestigeError
from vestige.servers.adapter import Adapter, Count, Request, Response, Route
from vestige.servers.client import TransientError

Finished = Literal["stop", "length", "tool_calls"]
"""Any other reason, such as an abort or a filter, is a failed request and not a miss."""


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


def joined(parts: Sequence[tuple[float, Part[Chosen]]], where: str) -> tuple[Response, list[Chosen]]:
    """The answer without its scores, and the choices that they are in."""
    timed = [(seconds, choice) for seconds, part in parts for choice in part.choices[:1]]
    if not any(choice.finish_reason for _, choice in timed):
        raise VestigeError(f"{where} gave an answer with no finish_reason")
    usage = next((part.usage for _, part in reversed(parts) if part.usage), _Usage())
    response = Response(
        "".join(choice.written or "" for _, choice in timed),
        usage.prompt_tokens,
        (usage.prompt_tokens_details or _Details()).cached_tokens,
        # An event that only names the role may be sent before the prompt is read.
        seconds=next(seconds for seconds, choice in timed if choice.written or choice.finish_reason),
    )
    return response, [choice for _, choice in timed]


class _Logprobs(BaseModel):
    top_logprobs: list[dict[str, float]] = []


class _Text(Choice):
    text: str
    logprobs: _Logprobs | None = None

    @property
    def written(self) -> str:
        return self.text


class _Reset(BaseModel):
    success: bool = True


class Vllm(Adapter):
    kind, path = "vllm", "/v1/completions"
    engine = "vLLM"
    # `echo` and `prompt_logprobs` skip the prefix cache.
    reserved = frozenset({"echo", "prompt_logprobs", "skip_reading_prefix_cache", "n", "stop", "stream_options"})

    def body(self, request: Request, route: Route) -> dict[str, Any]:
        body = {"model": self.model, "prompt": request.prompt.tokens, "max_tokens": request.new_tokens}
        body |= {"temperature": 0, "cache_salt": route.salt}
        if request.endless:
            body |= {"stream": True, "ignore_eos": True}
        elif self.clock and request.new_tokens > 1:
            body |= {"stream": True, "stream_options": {"include_usage": True}}
        if request.scored:
            body |= {"logprobs": 1, "logprob_token_ids": request.scored, "return_tokens_as_token_ids": True}
        return body

    def _send(self, body: dict[str, Any]) -> Response:
        response, choices = joined(self.client.events(Part[_Text], self.path, body), self.client.url + self.path)
        top = next((top for choice in choices if choice.logprobs for top in choice.logprobs.top_logprobs), {})
        names = {token: f"token_id:{token}" for token in body.get("logprob_token_ids", ())}
        response.scores.update({token: top[name] for token, name in names.items() if name in top})
        return response

    def flush(self) -> None:
        if not self.client.ask(_Reset, "/reset_prefix_cache", {}).success:
            raise TransientError("vLLM did not reset its prefix cache: other requests hold blocks")
