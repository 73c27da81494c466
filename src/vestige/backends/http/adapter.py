"""What a scenario may ask of any kind of server."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, Field

from vestige.backends.http.client import Client
from vestige.core.renderer import Renderer
from vestige.errors import VestigeError

Count = Annotated[int, Field(ge=0, le=2**31)]


@dataclass(frozen=True)
class Route:
    """Where in the server's cache a request goes."""

    salt: str
    lane: int | None
    """0 for the probe's slot, 1 for its neighbour's, None to let the server choose."""
    first: bool
    """Whether it opens an episode, and so must take nothing from what the slot held."""


@dataclass(frozen=True)
class Request:
    context: list[int]
    question: list[int]
    """Empty in a request that only has the context read."""
    new_tokens: int = 1
    scored: tuple[int, ...] = ()
    """Tokens whose log-probabilities as the next one are wanted, up to a common constant."""
    endless: bool = False
    """Streamed, and not stopped by an end-of-text token."""

    @property
    def tokens(self) -> list[int]:
        return self.context + self.question


@dataclass(frozen=True)
class Response:
    text: str
    prompt_tokens: int | None
    reused: int | None
    scores: dict[int, float]


class Tokens(BaseModel):
    tokens: list[int]


class Adapter(ABC):
    kind: ClassVar[str]
    path: ClassVar[str]
    reserved: ClassVar[frozenset[str]]
    """Fields that a user's would break the probes with, beside those that `body` sets."""
    takes_tokens: ClassVar[bool] = True
    has_slots = False
    keeps_twins_apart = True

    def __init__(self, client: Client, model: str, fields: dict[str, Any], renderer: Renderer) -> None:
        self.client, self.model, self.fields, self.renderer = client, model, dict(fields), renderer
        self.versions: dict[str, str] = {}
        self.context: int | None = None

    @abstractmethod
    def body(self, request: Request, route: Route) -> dict[str, Any]: ...

    @abstractmethod
    def _send(self, body: dict[str, Any]) -> Response: ...

    def flush(self) -> None:
        raise VestigeError(f"a {self.kind} server has no way to flush its cache")

    def tokenize(self, text: str) -> list[int]:
        body = {"model": self.model, "prompt": text, "add_special_tokens": False}
        return self.client.ask(Tokens, "/tokenize", body).tokens

    def require_free_fields(self) -> None:
        own = self.body(Request([0], [0], scored=(0,), endless=True), Route("", None, first=False))
        if taken := sorted(self.fields.keys() & {*own, *self.reserved}):
            raise VestigeError(f"the request field {taken[0]!r} is one that the audit must control: leave it out")

    def complete(self, request: Request, route: Route, **extra: Any) -> Response:
        reply = self._send(self.fields | self.body(request, route) | extra)
        where, sent = self.client.url + self.path, len(request.tokens)
        if self.takes_tokens and reply.prompt_tokens != sent:
            raise VestigeError(f"{where} read {reply.prompt_tokens} tokens of a prompt of {sent}")
        if self.takes_tokens and (reply.reused or 0) > sent:
            raise VestigeError(f"{where} claims to have reused {reply.reused} tokens of a prompt of {sent}")
        if not all(math.isfinite(reply.scores.get(token, math.nan)) for token in request.scored):
            raise VestigeError(f"{where} did not score the tokens asked for. --probes direct,indirect needs no scores")
        return reply
