"""Starts real servers on 127.0.0.1, with all that phones home turned off."""

import json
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
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from vestige.backends.mlx.export import export as export_for_mlx
from vestige.cli.export import export_gguf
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


def widened(name, folder):
    """The same function with every channel of a linear head twice: vLLM's kernels need a head dim of 64 or 128."""
    shutil.copytree(locate(name), folder)
    config, weights = json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")
    for key, value in weights.items():
        if key.endswith(("in_proj_qkv.weight", "in_proj_z.weight", "conv1d.weight", "linear_attn.norm.weight")):
            weights[key] = np.repeat(value, 2, axis=0)
        elif key.endswith("linear_attn.out_proj.weight"):
            weights[key] = np.repeat(value, 2, axis=1) / 2
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config | {"linear_key_head_dim": 64, "linear_value_head_dim": 64}))
    return folder


@contextmanager
def vllm(folder, *flags):
    port = free_port()
    command = [
        *(os.environ["VLLM_PYTHON"], "-m", "vllm.entrypoints.launchers.api_server.entry"),
        *("--model", widened("carrier", folder / "carrier"), "--host", "127.0.0.1", "--port", port),
        *("--dtype", "bfloat16", "--enforce-eager", "--enable-prefix-caching", "--max-model-len", 4096),
        *("--kv-cache-memory-bytes", 2**26, "--worker-extension-cls", "faulty_vllm.Extension", *flags),
    ]
    environment = {
        "PYTHONPATH": str(FAULTS),
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_SERVER_DEV_MODE": "1",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "VLLM_CACHE_ROOT": str(folder),
    }
    with running(command, port, folder, environment) as url:
        yield url
