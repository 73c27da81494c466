"""Keeps absolute paths, chats' text and noise out of what the command prints, which often ends up in a CI log."""

import logging
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import TracebackType
from typing import Annotated

from vestige.cli.options import flag

ShowText = Annotated[bool, flag("--show-text", "Show your chats' text, ids and answers, on this terminal only.")]


def relative(path: str | Path) -> str:
    """The same file, by way of the working directory."""
    is_on_this_drive = Path(path).is_absolute() and Path(path).drive == Path.cwd().drive
    return os.path.relpath(path) if is_on_this_drive else str(path)


def without_folders(message: str) -> str:
    """Without the working directory, the home folder, and the folders that the command line names."""
    from vestige.store.withheld import WITHHELD, frames_without_folders

    named = [Path(word.rpartition("=")[2]) for word in sys.argv[1:]]
    short = {path.parent: f"{WITHHELD}{os.sep}" for path in named if path.is_absolute()}
    short |= {Path.home(): f"~{os.sep}", Path.cwd(): ""}
    message = frames_without_folders(message)
    for folder in sorted(short, key=lambda folder: -len(folder.parts)):
        if len(folder.parts) > 2 or folder == Path.home():  # A short one, such as /tmp, may be part of a URL.
            message = message.replace(f"{folder}{os.sep}", short[folder])
    return message


def _print_crash(kind: type[BaseException], error: BaseException, frames: TracebackType | None) -> None:
    told = without_folders("".join(traceback.format_tb(frames)))
    print(
        f"Traceback (most recent call last):\n{told}{kind.__name__}: "
        "its message is withheld, since it may quote a chat. --show-text shows it",
        file=sys.stderr,
    )


def withhold_crash_messages() -> None:
    sys.excepthook = _print_crash


@contextmanager
def fewer_warnings() -> Iterator[None]:
    """Hides transformers' notices about slow kernels, without importing it. A command may; a library should not."""
    logger = logging.getLogger("transformers")
    level, variable = logger.level, os.environ.get("TRANSFORMERS_VERBOSITY")
    if variable is None:
        os.environ["TRANSFORMERS_VERBOSITY"] = "error"  # Read when it is imported.
        logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        if variable is None:
            del os.environ["TRANSFORMERS_VERBOSITY"]
            logger.setLevel(level or logging.WARNING)
