"""Loading a tokenizer or another part of a checkpoint, by bundled name, hub name or folder."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from vestige.core.backend import BACKENDS
from vestige.errors import VestigeError
from vestige.files import read_text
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


@contextmanager
def loading_errors(name: str) -> Iterator[None]:
    try:
        with quiet_transformers(progress_bars=locate(name) == name):
            yield
    except Exception as error:  # The hub, safetensors and tokenizers each raise kinds of their own.
        raise VestigeError(f"cannot load {name!r}: {' '.join(str(error).split())}") from error


def from_pretrained(loader: Any, name: str, settings: Settings, **options: Any) -> Any:
    with loading_errors(name):
        return loader.from_pretrained(locate(name), trust_remote_code=settings.trust_remote_code, **options)


def _file_of(name: str, file: str, revision: str | None) -> str | None:
    from transformers.utils import cached_file

    with loading_errors(name):
        found: str | None = cached_file(
            locate(name),
            file,
            revision=revision,
            _raise_exceptions_for_missing_entries=False,
            _raise_exceptions_for_connection_errors=False,
        )
    return found


def adapter_base(name: str, revision: str | None) -> str | None:
    """If `name` is a PEFT adapter, the model that it adapts. That is `name` itself if it holds both."""
    if (path := _file_of(name, "adapter_config.json", revision)) is None:
        return None
    if _file_of(name, "config.json", revision):
        return name
    with loading_errors(name):
        base = json.loads(read_text(Path(path))).get("base_model_name_or_path")
    if not base:
        raise VestigeError(
            f"the adapter {name!r} names no base model: set base_model_name_or_path in {Path(path).name}"
        )
    return str(base)


def load_tokenizer(settings: Settings) -> Any:
    if settings.server and not settings.tokenizer:
        raise VestigeError("a server needs --tokenizer: the name or folder of the served model's")
    if not settings.tokenizer and (own := BACKENDS[settings.backend].own_tokenizer(settings)) is not None:
        return own
    from transformers import AutoTokenizer

    name, revision = settings.tokenizer or settings.model, None if settings.tokenizer else settings.revision
    if (base := adapter_base(name, revision)) and not _file_of(name, "tokenizer_config.json", revision):
        name, revision = base, None
    tokenizer = from_pretrained(AutoTokenizer, name, settings, revision=revision)
    # Given a folder with no tokenizer, transformers makes up an empty one for the model's type.
    if set(tokenizer.encode("Notes, 42.", add_special_tokens=False)) <= set(tokenizer.all_special_ids):
        raise VestigeError(f"{name!r} holds no tokenizer: name one with --tokenizer")
    return tokenizer
