"""The `session_id` that an HTTP request was sent with. Only some of vLLM's routes pass it on to the engine."""

import json
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send


class BadTagError(ValueError):
    """The request would be cached under another id than the one that its sender will forget."""


class _Sent:
    def __init__(self, scope: Scope) -> None:
        self.headers, self.chunks = Headers(scope=scope), list[bytes]()

    async def fields(self) -> Mapping[str, Any]:
        async def receive() -> Message:
            return {"type": "http.request", "body": b"".join(self.chunks)}

        if "multipart/" in self.headers.get("content-type", "").lower():
            async with Request({"type": "http", "headers": self.headers.raw}, receive).form() as form:
                return form
        fields: dict[str, Any] = json.loads(b"".join(self.chunks) or "{}")
        return fields


_sent: ContextVar[_Sent | None] = ContextVar("vestige_sent", default=None)


class TagMiddleware:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        _sent.set(sent := _Sent(scope))

        async def recording() -> Message:
            if (message := await receive())["type"] == "http.request":
                sent.chunks.append(message.get("body", b""))
            return message

        try:
            await self._app(scope, recording, send)
        finally:
            sent.chunks.clear()  # A task that vLLM started during this request keeps `sent` for as long as it runs.


async def session_id(passed_on: str | None) -> str | None:
    """Of the request that is being served. `passed_on` is what its route gave the engine."""
    if not (sent := _sent.get()):
        return passed_on
    headers = sent.headers.getlist("X-Session-ID")
    if not all(header.isascii() for header in headers):
        raise BadTagError("X-Session-ID must be ASCII, since headers have no agreed encoding. Use the field session_id")
    field = passed_on if passed_on and passed_on not in headers else (await sent.fields()).get("session_id")
    if not isinstance(field, str | None):
        raise BadTagError("session_id must be a string")
    if len(tags := {tag for tag in (field, *headers) if tag}) > 1:
        raise BadTagError("session_id and X-Session-ID name different conversations")
    return next(iter(tags), None)
