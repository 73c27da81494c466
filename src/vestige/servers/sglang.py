"""SGLang, through its own `/generate`."""

from typing import Any

from pydantic import BaseModel

from vestige.servers.adapter import Adapter, Count, Request, Response, Route
from vestige.servers.client import RefusedError, TransientError
from vestige.servers.openai import Finished


class _Finish(BaseModel):
    type: Finished


class _Meta(BaseModel):
    finish_reason: _Finish
    prompt_tokens: Count
    cached_tokens: Count | None = None
    output_token_ids_logprobs: list[list[tuple[float, int, str | None]]] = []


class _Generation(BaseModel):
    text: str
    meta_info: _Meta


class Sglang(Adapter):
    kind, path = "sglang", "/generate"
    engine = "SGLang"
    # `logprob_start_len` caps how much of the cache is reused.
    reserved = frozenset({"logprob_start_len", "text"})

    def body(self, request: Request, route: Route) -> dict[str, Any]:
        sampling = {"max_new_tokens": request.new_tokens, "temperature": 0, "ignore_eos": request.endless}
        body: dict[str, Any] = {"input_ids": request.prompt.tokens, "sampling_params": sampling}
        body |= {"cache_salt": route.salt, "stream": request.endless}
        if request.scored:
            body |= {"return_logprob": True, "token_ids_logprob": request.scored}
        return body

    def _send(self, body: dict[str, Any]) -> Response:
        found = self.client.ask(_Generation, self.path, body)
        meta = found.meta_info
        scores = {token: score for step in meta.output_token_ids_logprobs[:1] for score, token, _ in step}
        return Response(found.text, meta.prompt_tokens, meta.cached_tokens, scores)

    def flush(self) -> None:
        try:
            self.client.send("/flush_cache", {})
        except RefusedError as error:
            if error.status != 400:
                raise
            raise TransientError(f"SGLang flushes only while no request is running: {error}") from None
