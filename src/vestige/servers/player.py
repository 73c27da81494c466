"""The one way to talk to a server. The audit's scenarios and the fuzzer's scripts both go through it."""

import secrets
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from threading import Barrier, Event
from typing import Any, NamedTuple, Self, TypeVar

from vestige.servers.adapter import Adapter, Prompt, Request, Response, Route
from vestige.servers.prompts import Prompts
from vestige.servers.slots import SlotFiles
from vestige.store.records import ServerFit

NEIGHBOUR_TOKENS = 256

Result = TypeVar("Result")


def new_salt() -> str:
    return secrets.token_hex(16)


def long_stream(prompt: Prompt, new_tokens: int = 0) -> Request:
    return Request(prompt, new_tokens + NEIGHBOUR_TOKENS, ignores_eos=True, drop_after=NEIGHBOUR_TOKENS)


@dataclass(frozen=True)
class Server:
    adapter: Adapter
    fit: ServerFit
    slots: SlotFiles | None = None
    is_pinned: bool = False
    """Whether requests name a slot of llama-server. Otherwise the server chooses, as it does for applications."""

    def pinned(self, is_pinned: bool) -> Self:
        return replace(self, is_pinned=is_pinned and self.adapter.slot is not None)

    @property
    def keeps_twins_apart(self) -> bool:
        """Whether two plays can share an opening, and still not each other's cache entries."""
        return self.adapter.takes_salt or self.is_pinned


class Sent(NamedTuple):
    request: Request
    response: Response


@dataclass
class Player:
    """Sends the requests of one play. They may share the server's cache with each other, and with no other play's."""

    server: Server
    salt: str = field(default_factory=new_salt)
    started: bool = False
    lists_steps: bool = False
    """Whether every request asks for log-probabilities."""
    follow_up: Prompt | None = None
    """A prompt that would reuse the latest history, were that still cached."""
    sent: list[Sent] = field(default_factory=list)

    def route(self, *, salt: str = "", lora: str = "", cold: bool = False) -> Route:
        """For the next request. A `cold` one takes nothing from the cache, if the server has a way to ask for that."""
        first, self.started = cold or not self.started, True
        return Route(new_salt() if cold else self.salt + salt, 0 if self.server.is_pinned else None, first, lora)

    def send(self, request: Request, route: Route | None = None, **extra: Any) -> Response:
        request = replace(request, lists_steps=True) if self.lists_steps else request
        response = self.server.adapter.complete(request, route or self.route(), **extra)
        self.sent.append(Sent(request, response))
        return response

    def together(self, sends: Sequence[Callable[[], Result]], pause: float = 0.0) -> list[Result]:
        """Start each `pause` seconds after the one before, without waiting for its answer."""
        ready = Barrier(len(sends))

        def start(index: int) -> Result:
            ready.wait()
            time.sleep(index * pause)
            return sends[index]()

        with ThreadPoolExecutor(len(sends)) as pool:
            return list(pool.map(start, range(len(sends))))

    def beside(
        self, prompt: Prompt, act: Callable[[], Result], new_tokens: int = 0, route: Route | None = None
    ) -> tuple[Result, bool]:
        """Call `act` while `prompt` is being answered. Also gives whether that answer outlasted it."""
        adapter, running, enough = self.server.adapter, Event(), Event()
        route = route or Route(self.salt, 1 if self.server.is_pinned else None, True)
        body = adapter.fields | adapter.body(long_stream(prompt, new_tokens), route)

        def listen() -> bool:
            try:
                with adapter.client.stream(adapter.path, body) as chunks:
                    for _ in chunks:
                        running.set()
                        if enough.is_set():
                            # What was already on its way proves nothing, so more must follow.
                            return sum(1 for _ in zip(range(4), chunks, strict=False)) == 4
                return False
            finally:
                running.set()

        with ThreadPoolExecutor(1) as pool:
            listening = pool.submit(listen)
            try:
                running.wait()
                result = act()
            finally:
                enough.set()
            return result, listening.result()

    def act_on_slot(self, action: str, **fields: str) -> None:
        """`save`, `restore` or `erase` the slot that requests are pinned to."""
        self.server.adapter.act_on_slot(action, None, **fields)

    def flush(self) -> None:
        self.server.adapter.flush()

    def read(self, prompt: Prompt) -> Response:
        """With one new token, which is not read back: the cache then ends where the prompt does."""
        return self.send(Request(prompt))

    def read_on(self, prompts: Prompts) -> Response:
        """Send the history, or go on from its latest sending."""
        prompt = self.follow_up or prompts.history
        reply = self.read(prompt)
        self.follow_up = prompts.continued(prompt, reply.text)
        return reply

    def store(self, prompts: Prompts) -> tuple[Response, bool]:
        """Send the history until the server reuses all of its span. Gives the first reply, and whether it did."""
        fit, first = self.server.fit, self.read_on(prompts)
        tries = 0 if fit.evidence == "none" else fit.sendings + 1
        return first, any(self.read_on(prompts).reach >= prompts.span.stop for _ in range(tries))
