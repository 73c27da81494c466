"""The tag of a request, on a route that drops it."""

import asyncio

import httpx
import pytest
from fastapi import FastAPI, Request
from vestige_vllm import tags


def tag(passed_on=None, **sent):
    app = FastAPI()
    app.add_middleware(tags.TagMiddleware)

    @app.post("/")
    async def route(request: Request):
        await request.body()
        return await asyncio.create_task(tags.session_id(passed_on))

    async def post():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://127.0.0.1") as client:
            return (await client.post("/", **sent)).json()

    return asyncio.run(post())


@pytest.mark.parametrize(
    ("sent", "expected"),
    [
        ({"json": {"prompt": "session_id"}}, None),
        ({"json": {"session_id": "chät"}}, "chät"),
        ({"json": {"session_id": None}, "headers": {"x-session-id": "chat"}}, "chat"),
        ({"json": {"session_id": "chat"}, "headers": {"X-Session-ID": "chat"}, "passed_on": "chat"}, "chat"),
        ({"json": {"vllm_xargs": {"session_id": "chat"}}, "passed_on": "chat"}, "chat"),
        ({"data": {"session_id": "chat"}, "files": {"file": b"audio"}}, "chat"),
    ],
)
def test_it_is_found_wherever_it_was_sent(sent, expected):
    assert tag(**sent) == expected


@pytest.mark.parametrize(
    ("sent", "cause"),
    [
        ({"json": {"session_id": "one"}, "headers": {"X-Session-ID": "other"}, "passed_on": "one"}, "different"),
        ({"json": {"session_id": "one"}, "headers": {"X-Session-ID": "other"}, "passed_on": "other"}, "different"),
        ({"json": {}, "headers": [("X-Session-ID", "one"), ("X-Session-ID", "other")]}, "different"),
        ({"json": {}, "headers": {"X-Session-ID": "chät".encode()}}, "ASCII"),
        ({"json": {"session_id": 17}}, "a string"),
    ],
)
def test_one_that_is_ambiguous_is_refused(sent, cause):
    with pytest.raises(tags.BadTagError, match=cause):
        tag(**sent)
