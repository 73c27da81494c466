"""Process-wide settings that the command may make, and a library should not."""

import ctypes
import gc
import io
import logging
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def tune_process() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    # Torch's idle threads otherwise spin so long that two audits on the same cores all but stop each other.
    os.environ.setdefault("GOMP_SPINCOUNT", "5000")
    # Full collections walk all of torch and transformers again and again while those load. Young ones stay as often.
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    if platform.libc_ver()[0] == "glibc":
        # Each freed activation otherwise goes back to the system, and page faults take a third of the time.
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
        libc.mallopt(_M_TRIM_THRESHOLD, 256 * 2**20)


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
