"""Quiets transformers, which the command may do and a library should not."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def fewer_warnings() -> Iterator[None]:
    """Hides transformers' notices about slow kernels while a command runs, without importing it."""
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
