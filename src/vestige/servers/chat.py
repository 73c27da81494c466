"""Any chat endpoint. Which optional fields it takes is found out by trying them."""

import re
from typing import Any

from pydantic import AliasChoices, BaseModel, Field, JsonValue

from vestige.core.conversation import Conversation, strings_in
from vestige.core.renderer import Renderer
from vestige.core.system_turns import with_system_turns_fitted
from vestige.errors import VestigeError
from vestige.servers.adapter import Adapter, Prompt, Request, Response, Route, Step
from vestige.servers.client import Client, RefusedError
from vestige.servers.openai import Choice, Part, joined

_NO_THINKING: dict[str, Any] = {"chat_template_kwargs": {"enable_thinking": False}, "reasoning_effort": "none"}
_TOP_COUNTS = (20, 10, 5)
_FINGERPRINTS = {"Ollama": r"fp_ollama", "llama-server": r"b\d+-\w+", "vLLM": r"vllm.*", "mlx-lm": r"[\d.]+-[\d.]+-.+"}
_RAW_SPACES = str.maketrans({"Ġ": " ", "▁": " ", "Ċ": "\n"})
"""mlx-lm lists tokens as the vocabulary spells them."""


class _Call(BaseModel):
    function: JsonValue = None


class _Message(BaseModel):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_Call] | None = None


class _Token(BaseModel):
    token: str = ""
    logprob: float | None = None


class _Step(_Token):
    top_logprobs: list[_Token] | None = None

    def step(self) -> Step:
        listed = [(one.token.translate(_RAW_SPACES), one.logprob) for one in self.top_logprobs or ()]
        return Step.of(self.token.translate(_RAW_SPACES), listed)


class _Logprobs(BaseModel):
    content: list[_Step] | None = None


class _Turn(Choice):
    message: _Message = Field(_Message(), validation_alias=AliasChoices("message", "delta"))
    logprobs: _Logprobs | None = None

    @property
    def written(self) -> str | None:
        """A secret counts wherever it is written: in reasoning and in a tool call too."""
        own = self.message
        calls = strings_in([call.function for call in own.tool_calls or ()])
        parts = [one for one in (own.reasoning_content or own.reasoning, own.content, *calls) if one is not None]
        return "\n".join(filter(None, parts)) if parts else None


class Chat(Adapter):
    kind, path, prompt_field = "chat", "/v1/chat/completions", "messages"
    reserved = frozenset({"max_completion_tokens", "n", "stop", "logprobs", "top_logprobs", "logit_bias"})
    takes_tokens = False

    def __init__(self, client: Client, model: str, fields: dict[str, Any], renderer: Renderer) -> None:
        super().__init__(client, model, fields, renderer)
        self._limit = "max_tokens"
        self._listing: dict[str, Any] = {}
        self._never_ending: dict[str, Any] = {}

    def _tried(self, **fields: Any) -> Response | None:
        """None if the server refuses the fields."""
        hello = Prompt([0], Conversation(({"role": "user", "content": "Say hello."},)))
        try:
            return self._send(self.fields | self.body(Request(hello, 2), Route("", None, first=True)) | fields)
        except RefusedError as error:
            if error.status not in (400, 422) or not (fields or "max_completion_tokens" in str(error)):
                raise
            return None

    def negotiate(self) -> None:
        if not self._tried():
            self._limit = "max_completion_tokens"
        for name, value in _NO_THINKING.items():
            given = self.fields.get(name)
            wanted = value | given if isinstance(value, dict) and isinstance(given, dict) else given or value
            if wanted != given and self._tried(**{name: wanted}):
                self.fields[name] = wanted
        for count in _TOP_COUNTS:
            listing = {"logprobs": True, "top_logprobs": count}
            if reply := self._tried(**listing):
                self._listing = listing if reply.steps else {}
                break
        self.gives_scores = bool(self._listing)
        # Other endpoints may take the field and ignore it. A trial shows that later.
        if self.engine in ("vLLM", "SGLang") and "cache_salt" not in self.fields:
            self.takes_salt = bool(self._tried(cache_salt="vestige"))
        end = self.renderer.tokenizer.eos_token_id
        if end is not None and self._tried(logit_bias={str(end): -100}):
            self._never_ending = {"logit_bias": {str(end): -100}}

    def _named(self, model: str) -> str:
        return f"{self.base}:{model}" if self.engine == "SGLang" and model != self.base else model

    def body(self, request: Request, route: Route) -> dict[str, Any]:
        conversation = request.prompt.conversation
        body = {
            "model": self._named(route.lora or self.model),
            "messages": with_system_turns_fitted(conversation.openai_messages(), self.renderer.template.takes),
            "temperature": 0,
        }
        body[self._limit] = request.new_tokens
        if conversation.tools:
            body["tools"] = list(conversation.tools)
        if self.takes_salt:
            body["cache_salt"] = route.salt
        if self.skips_cache and route.first:
            body["cache_prompt"] = False
        if request.drop_after is not None or (self.clock and request.new_tokens > 1):
            body["stream"] = True
        return (
            body | (self._never_ending if request.ignores_eos else {}) | (self._listing if request.lists_steps else {})
        )

    def _send(self, body: dict[str, Any], drop_after: int | None = None) -> Response:
        parts, where = self.client.events(Part[_Turn], self.path, body, drop_after), self.client.url + self.path
        response, choices = joined(parts, where, dropped=drop_after is not None)
        if body[self._limit] > 2 and not body.get("stream") and choices[0].written is None and not choices[0].logprobs:
            raise VestigeError(f"{where} answered with no text")
        fingerprint = next((part.system_fingerprint for _, part in parts), "") or ""
        self.engine = self.engine or next(
            (engine for engine, form in _FINGERPRINTS.items() if re.fullmatch(form, fingerprint)), ""
        )
        listed = [step for choice in choices if choice.logprobs for step in choice.logprobs.content or ()]
        response.steps.extend(step.step() for step in listed if step.top_logprobs)
        return response
