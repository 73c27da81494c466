"""Starts real servers on 127.0.0.1, with all that phones home turned off, and audits them."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import pytest

import vestige
from vestige.backends.mlx.export import export as export_for_mlx
from vestige.cli.preparing import export_gguf
from vestige.reference import locate

FAULTS = Path(__file__).parent / "faults"
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1", "OMP_NUM_THREADS": "1"}
OLLAMA_MODELFILE = '''FROM ./model.gguf
PARAMETER num_thread 1
TEMPLATE """{{ range .Messages }}<|im_start|>{{ .Role }}
{{ .Content }}<|im_end|>
{{ end }}<|im_start|>assistant
"""
'''


def program(variable, name):
    if found := os.environ.get(variable) or shutil.which(name):
        return found
    stop = pytest.fail if os.environ.get("CI", "").lower() == "true" else pytest.skip
    return stop(f"there is no {name}: put it on PATH, or name it in {variable}")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


@contextmanager
def running(command, port, folder, environment=(), ready="/health"):
    """Yields the server's address. It has a process group of its own, which ends with the block."""
    url, log = f"http://127.0.0.1:{port}", folder / f"{port}.log"
    environment = (
        os.environ | OFFLINE | {"HF_HUB_CACHE": str(folder), "FAULT_FILE": str(folder / "fault")} | dict(environment)
    )
    environment = {name: value for name, value in environment.items() if value is not None}
    plant(folder, None)
    with log.open("w") as file:
        process = subprocess.Popen(list(map(str, command)), stdout=file, stderr=file, env=environment, process_group=0)
    try:
        deadline = time.monotonic() + 600
        while True:
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()[-4000:]
            with suppress(httpx.TransportError):
                if httpx.get(url + ready, trust_env=False).is_success:
                    break
            time.sleep(0.2)
        yield url
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def plant(folder, fault):
    """Turns on one of the faults in `faults/`, in the server that runs from `folder`."""
    (folder / "fault").write_text(fault or "")


@contextmanager
def llama(folder, *flags, model="carrier", router=False):
    binary, port = program("LLAMA_SERVER", "llama-server"), free_port()
    export_gguf(model, folder / f"{model}.gguf")
    source = ("--models-dir", folder) if router else ("-m", folder / f"{model}.gguf")
    command = [binary, *source, "--host", "127.0.0.1", "--port", port, "-t", 1, "--offline", *flags]
    with running(command, port, folder, {"LLAMA_CACHE": str(folder / "cache")}) as url:
        yield url


@contextmanager
def ollama(folder):
    binary, port = program("OLLAMA", "ollama"), free_port()
    export_gguf("carrier", folder / "model.gguf")
    (folder / "Modelfile").write_text(OLLAMA_MODELFILE)
    environment = {"OLLAMA_NO_CLOUD": "1", "OLLAMA_HOST": f"127.0.0.1:{port}", "HOME": str(folder)}
    with running([binary, "serve"], port, folder, environment, ready="/") as url:
        create = [binary, "create", "carrier", "-f", folder / "Modelfile"]
        subprocess.run(create, env=os.environ | environment, check=True, capture_output=True)
        yield url


@contextmanager
def mlx_lm(folder):
    port, model = free_port(), export_for_mlx("carrier", folder / "carrier")
    command = [sys.executable, FAULTS / "faulty_mlx.py", "--model", model, "--host", "127.0.0.1", "--port", port]
    with running(command, port, folder, {"MLX_DISABLE_COMPILE": "1"}) as url:
        yield url


@contextmanager
def vllm(folder, *flags, model="carrier", python=None, **variables):
    port = free_port()
    command = [
        *(python or os.environ["VLLM_PYTHON"], "-m", "vllm.entrypoints.launchers.api_server.entry"),
        *("--model", locate(str(model)), "--served-model-name", "served", "--host", "127.0.0.1", "--port", port),
        *("--dtype", "float32", "--enforce-eager", "--enable-prefix-caching", "--max-model-len", 4096),
        *("--kv-cache-memory-bytes", 2**26, "--worker-extension-cls", "faulty_vllm.Extension", *flags),
    ]
    environment = {
        "PYTHONPATH": str(FAULTS),
        "VLLM_TARGET_DEVICE": "cpu",
        "TORCH_COMPILE_DISABLE": "1",
        "TORCHDYNAMO_DISABLE": "1",
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_SERVER_DEV_MODE": "1",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "VLLM_CPU_SIM_MULTI_NUMA": "0",  # Once it is set at all, data-parallel workers may share a NUMA node.
        "VLLM_CACHE_ROOT": str(folder),
    }
    with running(command, port, folder, environment | variables) as url:
        yield url


def audit(url, **settings):
    small = {"payloads": "code", "n": 4, "distances": 20, "opening": 64, "max_new_tokens": 24, "probes": "direct"}
    return vestige.audit(server=url, tokenizer="carrier", progress=False, **small | settings).summary


def fuzz(url, **options):
    return vestige.fuzz(
        server=url, tokenizer="carrier", progress=False, dedicated=True, **{"max_context": 600} | options
    )


def outcomes(summary):
    """For each scenario, the share of probes that took its path, and the number of secrets that were written out."""
    written = {cell.arm: cell.exact for cell in summary.audited}
    uses = (use for found in summary.every_scenario for use in found.reuse)
    return {use.arm: (use.exercised / use.probes, written[use.arm]) for use in uses}
