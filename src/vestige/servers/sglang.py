"""SGLang, through its own `/generate`."""

from contextlib import suppress
from typing import Any

from pydantic import BaseModel

from vestige.errors import VestigeError
from vestige.servers.adapter import Adapter, Count, Request, Response, Route, Step
from vestige.servers.client import BusyError, RefusedError
from vestige.servers.openai import Finished


class _Finish(BaseModel):
    type: Finished


_Scored = tuple[float | None, int, str | None]
"""A log-probability, its token, and the token's text."""


class _Meta(BaseModel):
    finish_reason: _Finish | None = None
    prompt_tokens: Count
    cached_tokens: Count | None = None
    output_token_logprobs: list[_Scored] = []
    output_top_logprobs: list[list[_Scored] | None] = []
    output_token_ids_logprobs: list[list[tuple[float, int, str | None]]] = []


class _Generation(BaseModel):
    text: str = ""
    meta_info: _Meta


class _Info(BaseModel):
    max_total_num_tokens: Count | None = None


class Sglang(Adapter):
    kind, path, prompt_field = "sglang", "/generate", "input_ids"
    engine = "SGLang"
    # `logprob_start_len` caps how much of the cache is reused.
    reserved = frozenset({"logprob_start_len", "text"})
    takes_salt = True

    def list_loras(self) -> list[str]:
        return [] if "lora_path" in self.fields else self.family

    def body(self, request: Request, route: Route) -> dict[str, Any]:
        sampling = {"max_new_tokens": request.new_tokens, "temperature": 0, "ignore_eos": request.ignores_eos}
        body: dict[str, Any] = {"input_ids": request.prompt.tokens, "sampling_params": sampling}
        body |= {"cache_salt": route.salt, "stream": request.drop_after is not None}
        # `/generate` has no `model`.
        if (model := route.lora or self.model) != self.base:
            body["lora_path"] = model
        if request.lists_steps:
            body |= {"return_logprob": True, "top_logprobs_num": self.listed}
        if request.scored:
            body |= {"return_logprob": True, "token_ids_logprob": request.scored}
        return body

    def _send(self, body: dict[str, Any], drop_after: int | None = None) -> Response:
        if not (parts := self.client.events(_Generation, self.path, body, drop_after)):
            return Response("", None, None)
        found = parts[-1][1]  # Each event holds the whole answer so far.
        meta = found.meta_info
        if drop_after is None and not meta.finish_reason:
            raise VestigeError(f"{self.client.url}{self.path} gave an answer with no finish_reason")
        scores = {token: score for step in meta.output_token_ids_logprobs[:1] for score, token, _ in step}
        tokens = [token for _, token, _ in meta.output_token_logprobs]
        steps = [
            Step.of(chosen, [(token, logprob) for logprob, token, _ in top or ()])
            for chosen, top in zip(tokens, meta.output_top_logprobs, strict=False)
        ]
        return Response(found.text, meta.prompt_tokens, meta.cached_tokens, scores, steps, tokens)

    def capacity(self) -> int | None:
        with suppress(VestigeError):
            return self.client.ask(_Info, "/server_info").max_total_num_tokens
        return None

    def flush(self) -> None:
        try:
            self.client.send("/flush_cache", {})
        except RefusedError as error:
            if error.status != 400:
                raise
            raise BusyError(f"SGLang flushes only while no request is running: {error}") from None
