"""Loading a tokenizer or another part of a checkpoint, by bundled name, hub name or folder."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from vestige.errors import VestigeError
from vestige.reference import locate
from vestige.store.settings import Settings


@contextmanager
def quiet_transformers(*, progress_bars: bool = False) -> Iterator[None]:
    """For a while, since the settings are the whole process's."""
    from transformers.utils import logging

    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    if had_bars and not progress_bars:
        logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars and not progress_bars:
            logging.enable_progress_bar()


def from_pretrained(loader: Any, name: str, settings: Settings, **options: Any) -> Any:
    source = locate(name)
    try:
        with quiet_transformers(progress_bars=source == name):
            return loader.from_pretrained(source, trust_remote_code=settings.trust_remote_code, **options)
    except Exception as error:  # The hub, safetensors and tokenizers each raise kinds of their own.
        raise VestigeError(f"cannot load {name!r}: {error}") from error


def load_tokenizer(settings: Settings) -> Any:
    if settings.server and not settings.tokenizer:
        raise VestigeError("a server audit needs --tokenizer: the name or folder of the served model's")
    from transformers import AutoTokenizer

    revision = None if settings.tokenizer else settings.revision
    return from_pretrained(AutoTokenizer, settings.tokenizer or settings.model, settings, revision=revision)
