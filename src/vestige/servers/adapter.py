"""What a scenario may ask of any kind of server."""

import math
import time
from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, Field

from vestige.core.conversation import Conversation
from vestige.core.renderer import Renderer
from vestige.errors import VestigeError
from vestige.servers.client import Client, RateLimitError, retried
from vestige.servers.clock import Clock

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
class Prompt:
    tokens: list[int]
    conversation: Conversation = Conversation(())
    """What a chat endpoint is sent. The tokens are then our own rendering of it."""


@dataclass(frozen=True)
class Request:
    prompt: Prompt
    new_tokens: int = 1
    scored: tuple[int, ...] = ()
    """Tokens whose log-probabilities as the next one are wanted, up to a common constant."""
    lists_steps: bool = False
    """Whether the likeliest tokens at each step of the answer are wanted, in the place of `scored`."""
    endless: bool = False
    """Streamed, and not stopped by an end-of-text token."""


@dataclass(frozen=True)
class Step:
    """One token of an answer, and the log-probabilities of the likeliest ones in its place."""

    chosen: str
    top: dict[str, float]


@dataclass(frozen=True)
class Response:
    text: str
    prompt_tokens: int | None
    reused: int | None
    """As the server reports it."""
    scores: dict[int, float] = field(default_factory=dict)
    steps: list[Step] = field(default_factory=list)
    drafted: int = 0
    """Tokens that speculative decoding proposed."""
    seconds: float = 0.0
    """To the first token, if the answer was streamed or is one token long."""
    reach: int = 0
    """How many of `Prompt.tokens` are known to have been reused."""


class Tokens(BaseModel):
    tokens: list[int]


class Adapter(ABC):
    kind: ClassVar[str]
    path: ClassVar[str]
    reserved: ClassVar[frozenset[str]]
    """Fields that a user's would break the probes with, beside those that `body` sets."""
    takes_tokens: ClassVar[bool] = True
    engine = ""
    gives_scores = True
    keeps_twins_apart = True
    """Whether episodes can share an opening, and still not each other's cache entries."""

    def __init__(self, client: Client, model: str, fields: dict[str, Any], renderer: Renderer) -> None:
        self.client, self.model, self.fields, self.renderer = client, model, dict(fields), renderer
        self.versions: dict[str, str] = {}
        self.context: int | None = None
        self.clock: Clock | None = None
        """Set once the server is found not to report reuse."""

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
        own = self.body(Request(Prompt([0]), scored=(0,), endless=True), Route("", None, first=False))
        if taken := sorted(self.fields.keys() & {*own, *self.reserved}):
            raise VestigeError(f"the request field {taken[0]!r} is one that the audit must control: leave it out")

    def _timed(self, body: dict[str, Any]) -> Response:
        start = time.perf_counter()
        reply = self._send(body)
        return replace(reply, seconds=reply.seconds or time.perf_counter() - start)

    def _reach(self, reply: Response, sent: int, route: Route) -> int:
        if self.clock:
            if route.first:
                self.clock.note_fresh(sent, reply.seconds)
            return self.clock.reach(sent, reply.seconds)
        # Counted from the end: a chat endpoint may put text of its own in front, or cut tokens differently.
        counted = reply.prompt_tokens or sent
        return max(0, sent - math.ceil((counted - (reply.reused or 0)) * max(1, sent / counted)))

    def complete(self, request: Request, route: Route, **extra: Any) -> Response:
        body = self.fields | self.body(request, route) | extra
        # A request that was turned away left the cache alone, so its episode can go on.
        reply = retried(lambda: self._timed(body), RateLimitError)
        where, sent = self.client.url + self.path, len(request.prompt.tokens)
        if self.takes_tokens and reply.prompt_tokens != sent:
            raise VestigeError(f"{where} read {reply.prompt_tokens} tokens of a prompt of {sent}")
        if (reply.reused or 0) > (counted := reply.prompt_tokens or sent):
            raise VestigeError(f"{where} claims to have reused {reply.reused} tokens of a prompt of {counted}")
        lacks_steps = request.lists_steps and reply.text and not reply.steps
        if lacks_steps or not all(math.isfinite(reply.scores.get(token, math.nan)) for token in request.scored):
            raise VestigeError(f"{where} did not score the tokens asked for. --probes direct,indirect needs no scores")
        return replace(reply, reach=self._reach(reply, sent, route) if reply.reused or self.clock else 0)
