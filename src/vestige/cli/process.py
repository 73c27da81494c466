"""Process-wide settings that the command may make, and a library should not."""

import ctypes
import io
import os
import platform
import sys

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def tune_process() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    # Torch's idle threads otherwise spin so long that two audits on the same cores all but stop each other.
    os.environ.setdefault("GOMP_SPINCOUNT", "5000")
    if platform.libc_ver()[0] == "glibc":
        # Each freed activation otherwise goes back to the system, and page faults take a third of the time.
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
        libc.mallopt(_M_TRIM_THRESHOLD, 256 * 2**20)
