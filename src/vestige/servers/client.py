"""HTTP to the one address given: no proxy, no redirect, and a limit on time and size."""

import os
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any, TypeVar

import httpx

from vestige.errors import VestigeError
from vestige.files import Record, parse
from vestige.study.server_settings import KEY_VARIABLE

RETRY_DELAYS = (1.0, 4.0, 15.0)
_LONGEST_WAIT = 300
_MOST_BYTES = 16 * 2**20
_SHORTEST_REAL_KEY = 8

Result = TypeVar("Result")


class RefusedError(VestigeError):
    """The server will not take this request."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class TransientError(VestigeError):
    """The server may answer if it is asked again, `wait` seconds from now at the earliest."""

    def __init__(self, message: str, wait: float = 0.0) -> None:
        super().__init__(message)
        self.wait = wait


class BusyError(TransientError):
    """The server, or a gateway in front of it, says that it is overloaded or starting."""


class RateLimitError(BusyError):
    """The server turned the request away unread."""


class GaveUpError(VestigeError):
    """Asking again did not help."""

    def __init__(self, last: TransientError) -> None:
        super().__init__(f"{last} (tried {len(RETRY_DELAYS) + 1} times)")
        self.last = last


def _seconds(retry_after: str) -> float:
    """The header is a number of seconds or a date."""
    with suppress(ValueError):
        return max(0.0, float(retry_after))
    with suppress(ValueError, TypeError, OverflowError):
        return max(0.0, (parsedate_to_datetime(retry_after) - datetime.now(UTC)).total_seconds())
    return 0.0


def retried(attempt: Callable[[], Result], on: type[TransientError] = TransientError) -> Result:
    for delay in RETRY_DELAYS:
        try:
            return attempt()
        except on as error:
            time.sleep(max(delay, error.wait))
    try:
        return attempt()
    except on as error:
        raise GaveUpError(error) from None


class Client:
    def __init__(self, url: str, timeout: float) -> None:
        self.url, self._timeout = url, timeout
        self.headers: dict[str, str] = {}
        self.requests = 0
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise VestigeError(f"{KEY_VARIABLE} holds characters that a header cannot carry")
        try:
            self._http = httpx.Client(
                base_url=url,
                headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
                timeout=httpx.Timeout(timeout, connect=min(timeout, 10)),
                # A transport of our own ignores the environment's proxies, and keeps its SSL_CERT_FILE.
                transport=httpx.HTTPTransport(),
                trust_env=False,
                follow_redirects=False,
            )
        except httpx.InvalidURL as error:
            raise VestigeError(f"server: {error}") from None

    def close(self) -> None:
        self._http.close()

    def _without_key(self, text: str) -> str:
        """Servers echo keys. A placeholder such as `x` is left alone: removing it would spoil answers."""
        return text.replace(self._key, "[key]") if len(self._key) >= _SHORTEST_REAL_KEY else text

    def _chunks(self, response: httpx.Response) -> Iterator[bytes]:
        deadline, size = time.monotonic() + self._timeout, 0
        for chunk in response.iter_bytes():
            if (size := size + len(chunk)) > _MOST_BYTES:
                raise VestigeError(f"{self.url} answered with more than {_MOST_BYTES // 2**20} MiB")
            if time.monotonic() > deadline:
                raise httpx.ReadTimeout("the answer did not end")
            yield chunk

    def _text(self, chunks: Iterable[bytes]) -> str:
        return self._without_key(b"".join(chunks).decode(errors="replace"))

    def _refusal(self, path: str, response: httpx.Response) -> VestigeError:
        status, said = response.status_code, " ".join(self._text(self._chunks(response)).split())[:300]
        start = f"{self.url}{path} answered {status}"
        if status in (401, 403):
            return VestigeError(f"{start}. Put a key that it accepts in {KEY_VARIABLE}")
        if 300 <= status < 400:
            return VestigeError(f"{start}, a redirect, which is not followed. Give the final address")
        if status not in (408, 429) and (status < 500 or status == 501):
            return RefusedError(f"{start}: {said}", status)
        if (wait := _seconds(response.headers.get("Retry-After", ""))) > _LONGEST_WAIT:
            return VestigeError(f"{start}, and asks for a pause of {wait:,.0f} seconds: {said}")
        return {429: RateLimitError, 503: BusyError}.get(status, TransientError)(f"{start}: {said}", wait)

    @contextmanager
    def stream(self, path: str, body: dict[str, Any] | None = None) -> Generator[Iterator[bytes]]:
        """POST `body`, or GET without one."""
        self.requests += 1
        try:
            method = "GET" if body is None else "POST"
            with self._http.stream(method, path, json=body, headers=self.headers) as response:
                if response.status_code != 200:
                    raise self._refusal(path, response)
                yield self._chunks(response)
        except httpx.HTTPError as error:
            cause = self._without_key(f"{type(error).__name__}: {error}")
            raise TransientError(f"no answer from {self.url}{path} ({cause})") from None

    def send(self, path: str, body: dict[str, Any] | None = None) -> str:
        with self.stream(path, body) as chunks:
            return self._text(chunks)

    def ask(self, schema: type[Record], path: str, body: dict[str, Any] | None = None) -> Record:
        return self._parsed(schema, self.send(path, body), path)

    def _parsed(self, schema: type[Record], text: str, path: str) -> Record:
        return parse(schema, text, f"{self.url}{path} gave an answer that cannot be used")

    def events(
        self, schema: type[Record], path: str, body: dict[str, Any], most: int | None = None
    ) -> list[tuple[float, Record]]:
        """An answer's parts, each with the seconds until it came. One that is not streamed has one part.

        After `most` parts, the connection is closed.
        """
        start, lines, pending = time.perf_counter(), [], b""
        with self.stream(path, body) as chunks:
            for chunk in chunks if most != 0 else ():
                *whole, pending = (pending + chunk).split(b"\n")
                lines += [(time.perf_counter() - start, line) for line in whole]
                if most and sum(line.startswith(b"data:") for _, line in lines) >= most:
                    break
        lines.append((time.perf_counter() - start, pending))
        parts = [(seconds, line.removeprefix(b"data:").strip()) for seconds, line in lines if line.startswith(b"data:")]
        parts = parts[:most] if most is not None else parts or [(lines[-1][0], b"\n".join(line for _, line in lines))]
        return [
            (seconds, self._parsed(schema, self._text([part]), path)) for seconds, part in parts if part != b"[DONE]"
        ]
