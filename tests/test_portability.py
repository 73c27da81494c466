"""The source avoids what Windows or Apple's GPUs lack. Neither is at hand, so it is read and not run."""

import re
from pathlib import Path

import pytest

import vestige

ROOT = Path(vestige.__file__).parent
LACKING = {
    "a module that Windows lacks": r"^\s*(import|from) (fcntl|grp|pty|pwd|resource|termios)\b",
    "a call that Windows lacks": r"\bos\.(sysconf|fork|getuid|getloadavg|sched_\w+|uname|killpg)\b|SIGALRM",
    "float64 before the move off an mps device": r"\.double\(\)\.cpu\(\)",
}


@pytest.mark.parametrize("pattern", LACKING.values(), ids=LACKING)
def test_the_source_has_no_use_of(pattern):
    sources = {path.relative_to(ROOT): path.read_text(encoding="utf-8") for path in ROOT.rglob("*.py")}
    assert [str(path) for path, text in sources.items() if re.search(pattern, text, re.MULTILINE)] == []
