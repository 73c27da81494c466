"""A real local Ray, in a network namespace that has only loopback."""

import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from commands import SMALL, assert_same_rows, vestige

REDACTION = """
import os, signal, time
from pathlib import Path

def redact(request):
    if os.environ.get("IN_RAY"):
        Path(f"worker-{os.getpid()}").touch()
        while len(list(Path().glob("worker-*"))) < 2:
            time.sleep(0.1)
        try:
            Path("killed").touch(exist_ok=False)
            os.kill(os.getpid(), signal.SIGKILL)
        except FileExistsError:
            pass
    request.drop_rows(request.span)
"""


@pytest.mark.engines
def test_two_workers_give_the_same_rows_when_one_is_killed():
    isolated = ["unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    if not (find_spec("ray") and shutil.which("unshare") and subprocess.run([*isolated, "true"]).returncode == 0):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs Ray, and unshare and ip to isolate it")
    Path("own.py").write_text(REDACTION)
    audit = ["audit", *SMALL, "--redaction", "own.py:redact", "--batch-size", "2"]
    assert vestige(*audit, "--out", "alone").status == 0
    command = [*isolated, sys.executable, "-m", "vestige", *audit, "--workers", "2", "--out", "shared"]
    done = subprocess.run(command, env=os.environ | {"IN_RAY": "1"}, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr
    assert Path("killed").exists() and len(list(Path().glob("worker-*"))) >= 2
    assert_same_rows("alone", "shared")


def test_ray_is_not_started_if_its_dashboard_cannot_be_held_back(monkeypatch):
    ray = pytest.importorskip("ray")
    monkeypatch.delattr("ray._private.node.Node.start_api_server")
    monkeypatch.setattr(ray, "init", lambda *args, **options: pytest.fail("Ray was started"))
    done = vestige("audit", *SMALL, "--workers", 2)
    assert done.status == 2 and "has moved `Node.start_api_server`" in done.err
