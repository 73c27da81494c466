"""What a scenario may ask of any kind of server."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, Field

from vestige.core.conversation import Conversation
from vestige.core.renderer import Renderer
from vestige.errors import VestigeError
from vestige.servers.client import Client, RateLimitError, RefusedError, retried
from vestige.servers.clock import Clock

Count = Annotated[int, Field(ge=0, le=2**31)]


@dataclass(frozen=True)
class Route:
    """Where in the server's cache a request goes."""

    salt: str
    lane: int | None
    """0 for the probe's slot, 1 for its neighbour's, None to let the server choose."""
    first: bool
    """Whether it opens a play, and so must take nothing from the cache."""
    lora: str = ""
    """One of `Adapter.list_loras`, or none for the model as it is served."""
    session: str = ""
    """The id under which the request can be forgotten."""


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
    ignores_eos: bool = False
    drop_after: int | None = None
    """The answer is streamed, and the connection closed after this many events."""


class NotFiniteError(VestigeError):
    """The server's log-probabilities are NaN."""


@dataclass(frozen=True)
class Step:
    """One token of an answer, and the log-probabilities of the likeliest ones in its place."""

    chosen: str
    top: dict[str, float]
    """By the token's id where the server takes ids, and else by its text."""

    @staticmethod
    def of(chosen: object, listed: Sequence[tuple[object, float | None]]) -> "Step":
        """JSON has no NaN, so servers write it as null or as -9999. They write an impossible token's score so too."""
        top = {str(token): logprob for token, logprob in reversed(listed) if logprob is not None and logprob > -9999}
        if (listed and not top) or any(math.isnan(logprob or 0) or logprob == math.inf for _, logprob in listed):
            raise NotFiniteError("the server's log-probabilities are NaN")
        return Step(str(chosen), top)


@dataclass(frozen=True)
class Response:
    text: str
    prompt_tokens: int | None
    reused: int | None
    """As the server reports it."""
    scores: dict[int, float] = field(default_factory=dict)
    steps: list[Step] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    """Of the answer, where steps were asked for and the server gives ids."""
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
    prompt_field: ClassVar[str] = "prompt"
    reserved: ClassVar[frozenset[str]]
    """Fields that a user's would break the probes with, beside those that `body` sets."""
    takes_tokens: ClassVar[bool] = True
    engine = ""
    gives_scores = True
    reports_reuse = False
    """Whether any answer so far said how many tokens were reused."""
    listed = 10
    """How many tokens are listed at each step."""
    takes_salt = False
    """Whether `cache_salt` keeps requests apart in the cache."""
    skips_cache = False
    """Whether `cache_prompt: false` makes it read a prompt from the start."""
    slots = 0
    slot: int | None = None
    """The one that requests are pinned to, on a server that lets them choose."""

    def __init__(self, client: Client, model: str, fields: dict[str, Any], renderer: Renderer) -> None:
        self.client, self.model, self.fields, self.renderer = client, model, dict(fields), renderer
        self.versions: dict[str, str] = {}
        self.context: int | None = None
        self.base, self.family = model, list[str]()
        """The model without a LoRA adapter, and the other listed models that share its weights."""
        self.clock: Clock | None = None
        """Set once the server is found not to report reuse."""

    @abstractmethod
    def body(self, request: Request, route: Route) -> dict[str, Any]: ...

    @abstractmethod
    def _send(self, body: dict[str, Any], drop_after: int | None = None) -> Response: ...

    @property
    def goes_cold(self) -> bool:
        """Whether a request can ask to take nothing from the cache."""
        return self.takes_salt or self.skips_cache

    def list_loras(self) -> list[str]:
        """What `Route.lora` can name."""
        return self.family

    def capacity(self) -> int | None:
        """How many tokens its cache holds, if it says."""
        return None

    def act_on_slot(self, action: str, slot: int | None = None, **fields: str) -> None:
        raise RefusedError(f"a {self.kind} server has no slots", 501)

    def flush(self) -> None:
        raise RefusedError(f"a {self.kind} server has no way to flush its cache", 501)

    def forget(self, session: str) -> None:
        raise RefusedError(f"a {self.kind} server cannot forget a conversation", 501)

    def block_digests(self) -> set[str]:
        """A hash of each block in the cache's memory, whether or not it can still be hit."""
        raise RefusedError(f"a {self.kind} server does not show its cache", 501)

    def tokenize(self, text: str) -> list[int]:
        body = {"model": self.model, "prompt": text, "add_special_tokens": False}
        return self.client.ask(Tokens, "/tokenize", body).tokens

    def require_free_fields(self) -> None:
        own = self.body(Request(Prompt([0]), scored=(0,), ignores_eos=True, drop_after=0), Route("", None, first=False))
        if taken := sorted(self.fields.keys() & {*own, *self.reserved}):
            raise VestigeError(f"the request field {taken[0]!r} is one that vestige must control: leave it out")

    def _timed(self, body: dict[str, Any], drop_after: int | None) -> Response:
        start = time.perf_counter()
        reply = self._send(body, drop_after)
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
        # A request that was turned away left the cache alone, so its play can go on.
        reply = retried(lambda: self._timed(body, request.drop_after), RateLimitError)
        if request.drop_after is not None:
            return reply
        self.reports_reuse |= reply.reused is not None
        where, sent = self.client.url + self.path, len(request.prompt.tokens)
        if self.takes_tokens and reply.prompt_tokens != sent:
            raise VestigeError(f"{where} read {reply.prompt_tokens} tokens of a prompt of {sent}")
        if (reply.reused or 0) > (counted := reply.prompt_tokens or sent):
            raise VestigeError(f"{where} claims to have reused {reply.reused} tokens of a prompt of {counted}")
        if not all(math.isfinite(reply.scores.get(token, math.nan)) for token in request.scored):
            raise VestigeError(f"{where} did not score the tokens asked for. --probes direct,indirect needs no scores")
        return replace(reply, reach=self._reach(reply, sent, route) if reply.reused or self.clock else 0)
