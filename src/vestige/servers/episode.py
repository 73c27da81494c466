"""Requests that may share the server's cache with each other, and with no others."""

import secrets
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from threading import Event
from typing import Any, TypeVar

from vestige.servers.adapter import Adapter, Prompt, Request, Response, Route
from vestige.servers.script import Script
from vestige.servers.slots import SlotFiles
from vestige.store.records import ServerFit

NEIGHBOUR_TOKENS = 256

Result = TypeVar("Result")


@dataclass(frozen=True)
class Server:
    adapter: Adapter
    fit: ServerFit
    slots: SlotFiles | None = None


@dataclass
class Episode:
    server: Server
    pinned: bool = True
    salt: str = field(default_factory=lambda: secrets.token_hex(16))
    started: bool = False
    follow_up: Prompt | None = None
    """A prompt that would reuse the latest history, were that still cached."""

    def send(self, request: Request, **extra: Any) -> Response:
        first, self.started = not self.started, True
        return self.server.adapter.complete(request, Route(self.salt, 0 if self.pinned else None, first), **extra)

    def read(self, prompt: Prompt) -> Response:
        """With one new token, which is not read back: the cache then ends where the prompt does."""
        return self.send(Request(prompt))

    def read_on(self, script: Script) -> Response:
        """Send the history, or go on from its latest sending."""
        prompt = self.follow_up or script.history
        reply = self.read(prompt)
        self.follow_up = script.continued(prompt, reply.text)
        return reply

    def store(self, script: Script) -> tuple[Response, bool]:
        """Send the history until the server reuses all of its span. Gives the first reply, and whether it did."""
        fit, first = self.server.fit, self.read_on(script)
        tries = 0 if fit.evidence == "none" else fit.sendings + 1
        return first, any(self.read_on(script).reach >= script.span.stop for _ in range(tries))

    def beside(self, prompt: Prompt, act: Callable[[], Result], new_tokens: int = 0) -> tuple[Result, bool]:
        """Call `act` while `prompt` is being answered. Also gives whether that answer outlasted it."""
        adapter, running, enough = self.server.adapter, Event(), Event()
        request = Request(prompt, new_tokens + NEIGHBOUR_TOKENS, endless=True)
        body = adapter.fields | adapter.body(request, Route(self.salt, 1 if self.pinned else None, first=True))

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
