"""Runs a GGUF model in this process, on the user's build of llama-cpp-python. No other backend imports that."""

from importlib import import_module
from typing import Any

from vestige.core.backend import BackendEntry
from vestige.errors import VestigeError
from vestige.store.settings import Settings


class _Entry(BackendEntry):
    def load(self) -> Any:
        try:
            import_module("llama_cpp"), import_module("gguf")
        except Exception as error:  # A library that does not match the binding raises kinds of its own.
            raise VestigeError(
                f"the llama.cpp backend needs a working llama-cpp-python: pip install 'vestige[llama-cpp]' ({error})"
            ) from error
        return super().load()

    def own_tokenizer(self, settings: Settings) -> Any:
        return self.load().tokenizer_in(settings)


BACKENDS = [_Entry("llama.cpp", "a GGUF file in this process", f"{__name__}.engine:LlamaCppEngine", 3)]
