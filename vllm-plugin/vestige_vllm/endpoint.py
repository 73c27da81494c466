"""The routes that the plug-in adds to vLLM's API server. They lie under /v1, which vLLM guards with its API key."""

import asyncio
import os
import time
from collections import Counter
from typing import Any

from fastapi import FastAPI
from fastapi.responses import JSONResponse
from pydantic import BaseModel, ConfigDict, Field

from vestige_vllm import NAME
from vestige_vllm.internals import Engines
from vestige_vllm.tags import TagMiddleware

DIGEST_VARIABLE = "VESTIGE_CACHE_DIGEST"
_SECONDS_TO_WAIT = 30
_COUNTS = ("zeroed_blocks", "shared_blocks", "shared_with_untagged", "aborted_requests", "requests", "workers")
_SUMMED_OVER_CALLS = ("zeroed_blocks", "aborted_requests")
_FAILURES = {
    "pending": (503, "The engine is asleep, or still holds the conversation's blocks. Call again."),
    "incomplete": (
        409,
        "The conversation's blocks are zeroed, but it sent images, audio or video, and vLLM's processor and encoder "
        "caches may keep those.",
    ),
    "unknown": (
        404,
        "No block here carries this session_id, and no recent request did. The conversation may have been sent "
        "without it, or to another replica.",
    ),
}


class Forget(BaseModel):
    model_config = ConfigDict(extra="forbid")
    session_id: str = Field(min_length=1)


class Plugin:
    name = NAME
    required_tasks = ("generate",)

    def __init__(self) -> None:
        self._gives_digests = os.environ.get(DIGEST_VARIABLE) == "1"

    def attach_router(self, app: FastAPI) -> None:
        app.add_middleware(TagMiddleware)
        app.post("/v1/forget")(self.forget)
        if self._gives_digests:
            app.get("/v1/cache_digest")(self.cache_digest)

    async def init_state(self, engine_client: Any, state: Any, args: Any) -> None:
        """Runs before any request is served. An error here stops the server."""
        self._engines = Engines(engine_client)
        await self._engines.call("start", self._gives_digests)

    async def forget(self, body: Forget) -> JSONResponse:
        """Abort the conversation's requests, then evict and zero every block that no other conversation has used."""
        counts, deadline = Counter[str](), time.monotonic() + _SECONDS_TO_WAIT
        while True:
            parts = await self._engines.call("forget", body.session_id)
            counts = Counter({name: counts[name] for name in _SUMMED_OVER_CALLS})
            for part in parts:
                counts.update(part)
            if not (is_pending := any(part["pending"] for part in parts)) or time.monotonic() > deadline:
                break
            await asyncio.sleep(0.02)

        found = {"pending": is_pending, "incomplete": counts["media"], "unknown": not counts["known"]}
        result = next((name for name, holds in found.items() if holds), "forgotten")
        status, reason = _FAILURES.get(result, (200, ""))
        receipt = {"result": result, **{name: counts[name] for name in _COUNTS}}
        return JSONResponse(receipt | ({"reason": reason} if reason else {}), status)

    async def cache_digest(self) -> JSONResponse:
        """For tests only: a digest confirms a guess at what another user sent."""
        workers = [worker for engine in await self._engines.call("digests") for worker in engine]
        blocks = sorted({block for _, own in workers for block in own})
        return JSONResponse({"memory": [whole for whole, _ in workers], "blocks": blocks})
