"""Makes llama.cpp's calls in a child process, so that an abort in the library is an error and not our own crash."""

import os
import pickle
import subprocess
import sys
import tempfile
from contextlib import suppress
from typing import Any

import llama_cpp as llama

from vestige.backends.llama_cpp.library import LiveContext, Model
from vestige.errors import VestigeError

_CONTEXT_CALLS = {"llama_decode": "decode", "llama_state_seq_get_data": "save", "llama_state_seq_set_data": "restore"}


class LibraryError(Exception):
    """A call failed, or the library ended its process."""


class Child:
    """Holds one context at a time, with `fields` laid over the library's default parameters."""

    def __init__(self, path: str, fields: dict[str, Any], *, on_gpu: bool) -> None:
        self._start = path, on_gpu, fields
        self._process: subprocess.Popen[bytes] | None = None

    def call(self, name: str, *arguments: Any) -> Any:
        """`llama_init_from_model`, one of `_CONTEXT_CALLS`, or a function of the context's memory."""
        if self._process is None:
            self._log = tempfile.TemporaryFile()  # noqa: SIM115
            self._process = subprocess.Popen(
                [sys.executable, "-m", __name__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                env=os.environ | {"GGML_NO_BACKTRACE": "1"},  # It would start a debugger.
            )
            self.call("load", *self._start)
        assert self._process.stdin and self._process.stdout
        try:
            pickle.dump((name, arguments), self._process.stdin)
            self._process.stdin.flush()
            result = pickle.load(self._process.stdout)
        except (EOFError, OSError):
            status = self._process.wait()
            self._log.seek(0)
            said = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
            self.close()
            raise LibraryError(f"{name} ended the process with status {status}: {said}") from None
        if isinstance(result, VestigeError):
            raise LibraryError(str(result))
        return result

    def close(self) -> None:
        if self._process:
            with suppress(OSError), self._process, self._log:
                self._process.kill()
        self._process = None


def _serve() -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What the library prints must not reach the answers.
    options, live = llama.llama_context_default_params(), list[LiveContext]()
    while sys.stdin.buffer.peek():  # type: ignore[union-attr]
        (name, arguments), result = pickle.load(sys.stdin.buffer), None
        try:
            if name == "load":
                model = Model.load(arguments[0], on_gpu=arguments[1])
                for field, value in arguments[2].items():
                    setattr(options, field, value)
            elif name == "llama_init_from_model":
                live.clear()
                live.append(LiveContext(model, options))
            elif name in _CONTEXT_CALLS:
                result = getattr(live[0], _CONTEXT_CALLS[name])(*arguments)
            else:
                result = getattr(llama, name)(live[0].memory, *arguments)
        except VestigeError as error:
            result = error
        pickle.dump(result, answers)
        answers.flush()


if __name__ == "__main__":
    _serve()
