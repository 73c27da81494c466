"""Servers that speak OpenAI's protocol: vLLM with its extensions, and any chat endpoint without."""

from typing import Any, Literal

from pydantic import BaseModel, Field

from vestige.backends.http.adapter import Adapter, Count, Request, Response, Route
from vestige.backends.http.client import TransientError
from vestige.errors import VestigeError

Finished = Literal["stop", "length"]
"""Any other reason, such as an abort or a filter, is a failed request and not a miss."""


class _Details(BaseModel):
    cached_tokens: Count | None = None


class _Usage(BaseModel):
    prompt_tokens: Count | None = None
    prompt_tokens_details: _Details | None = None

    def reply(self, text: str, scores: dict[int, float]) -> Response:
        return Response(text, self.prompt_tokens, (self.prompt_tokens_details or _Details()).cached_tokens, scores)


class _Logprobs(BaseModel):
    top_logprobs: list[dict[str, float]] = Field(min_length=1)


class _Choice(BaseModel):
    text: str
    finish_reason: Finished
    logprobs: _Logprobs | None = None


class _Completion(BaseModel):
    choices: list[_Choice] = Field(min_length=1)
    usage: _Usage


class _Reset(BaseModel):
    success: bool = True


class Vllm(Adapter):
    kind, path = "vllm", "/v1/completions"
    # `echo` and `prompt_logprobs` skip the prefix cache.
    reserved = frozenset({"echo", "prompt_logprobs", "skip_reading_prefix_cache", "n", "stop"})

    def body(self, request: Request, route: Route) -> dict[str, Any]:
        body = {"model": self.model, "prompt": request.tokens, "max_tokens": request.new_tokens}
        body |= {"temperature": 0, "cache_salt": route.salt}
        if request.endless:
            body |= {"stream": True, "ignore_eos": True}
        if request.scored:
            body |= {"logprobs": 1, "logprob_token_ids": request.scored, "return_tokens_as_token_ids": True}
        return body

    def _send(self, body: dict[str, Any]) -> Response:
        found = self.client.ask(_Completion, self.path, body)
        choice = found.choices[0]
        top = choice.logprobs.top_logprobs[0] if choice.logprobs else {}
        names = {token: f"token_id:{token}" for token in body.get("logprob_token_ids", ())}
        return found.usage.reply(choice.text, {token: top[name] for token, name in names.items() if name in top})

    def flush(self) -> None:
        if not self.client.ask(_Reset, "/reset_prefix_cache", {}).success:
            raise TransientError("vLLM did not reset its prefix cache: other requests hold blocks")


class _Message(BaseModel):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None


class _ChatChoice(BaseModel):
    message: _Message
    finish_reason: Finished


class _Chat(BaseModel):
    choices: list[_ChatChoice] = Field(min_length=1)
    usage: _Usage | None = None


class Chat(Adapter):
    """The server applies its own template, so the tokens are turned back into messages."""

    kind, path = "chat", "/v1/chat/completions"
    reserved = frozenset({"max_completion_tokens", "n", "stop"})
    takes_tokens = False
    keeps_twins_apart = False

    def body(self, request: Request, route: Route) -> dict[str, Any]:
        head, foot = self.renderer.template.around("user", reply=True) if self.renderer.has_template else ("", "")
        tokens = request.tokens if self.renderer.has_template else request.tokens[len(self.renderer.start) :]
        text = self.renderer.tokenizer.decode(tokens).removeprefix(head).removesuffix(foot)
        messages = [{"role": "user", "content": text}]
        if request.question:
            # A turn of its own, as in a conversation: a hybrid's cache can be extended, but not rolled back.
            question = self.renderer.tokenizer.decode(request.question).removesuffix(foot)
            messages = [
                {"role": "user", "content": text.removesuffix(question)},
                {"role": "assistant", "content": "Noted."},
                {"role": "user", "content": question.strip()},
            ]
        body = {"model": self.model, "messages": messages, "max_tokens": request.new_tokens, "temperature": 0}
        return body | ({"stream": True} if request.endless else {})

    def _send(self, body: dict[str, Any]) -> Response:
        found = self.client.ask(_Chat, self.path, body)
        message = found.choices[0].message
        parts = [one for one in (message.reasoning_content, message.reasoning, message.content) if one is not None]
        if not parts and body["max_tokens"] > 1:
            raise VestigeError(f"{self.client.url}{self.path} answered with no text")
        return (found.usage or _Usage()).reply("\n".join(parts), {})
