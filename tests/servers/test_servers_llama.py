"""Against a real llama-server, which the tests start on 127.0.0.1."""

import os
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager, suppress

import httpx
import pytest

import vestige
from vestige.errors import VestigeError
from vestige.payloads.generate import generate
from vestige.reference import locate

pytestmark = pytest.mark.engines


@contextmanager
def serving(folder, *flags):
    binary = os.environ.get("LLAMA_SERVER") or shutil.which("llama-server")
    if not binary:
        stop = pytest.fail if os.environ.get("CI", "").lower() == "true" else pytest.skip
        stop("there is no llama-server: put it on PATH, or name it in LLAMA_SERVER")
    from vestige.cli.export import export_gguf

    export_gguf("carrier", folder / "carrier.gguf")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [binary, "-m", folder / "carrier.gguf", "--host", "127.0.0.1", "--port", str(port), "-t", "1"]
    with (folder / "log").open("w") as log:
        process = subprocess.Popen([*command, *flags], stdout=log, stderr=log)
    try:
        url = f"http://127.0.0.1:{port}"
        for _ in range(1200):
            assert process.poll() is None, (folder / "log").read_text()
            with suppress(httpx.TransportError):
                if httpx.get(f"{url}/health", trust_env=False).is_success:
                    break
            time.sleep(0.05)
        yield url
    finally:
        process.kill()
        process.wait()


def audit(url, **settings):
    small = {"payloads": "code", "n": 7, "distances": 20, "opening": 64, "max_new_tokens": 24}
    return vestige.audit(server=url, tokenizer="carrier", progress=False, **small | settings).summary


def test_carrier_leaks_with_cache_reuse_and_not_on_defaults_in_either_order(tmp_path):
    reuse = {"n_cache_reuse": 16}
    with serving(tmp_path, "-c", "2048") as url:
        before = audit(url, request_fields=reuse, probes="direct,rank,twin")
        defaults = audit(url, probes="direct,twin")
        after = audit(url, request_fields=reuse, probes="direct", n=4, distances=32)
    assert (before.verdict, defaults.verdict, after.verdict) == ("leak", "inconclusive", "leak")
    assert (before.server.depends.answer, defaults.server.depends.answer) == ("yes", "not seen")
    assert before.cell("code", 20, "edit").top1 >= 5
    assert defaults.cell("code", 20, "edit").exact == 0
    assert all(use.exercised == use.probes for use in defaults.server.reuse)


def test_a_context_shift_leaks(tmp_path):
    with serving(tmp_path, "-c", "512", "-np", "1", "--context-shift") as url:
        assert audit(url, scenario="shift", probes="direct", n=4).verdict == "leak"


def test_erasing_every_slot_leaves_the_entry_in_ram(tmp_path):
    with serving(tmp_path, "-c", "2048", "--slot-save-path", tmp_path) as url:
        assert audit(url, scenario="flush", probes="direct", n=2).server.cached.answer == "yes"


def test_the_export_matches_transformers(tmp_path):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    item = generate("code", 1, 0)[0]
    tokens = AutoTokenizer.from_pretrained(locate("carrier")).encode(item.prefix + item.span_with(item.secret))
    with serving(tmp_path, "-c", "512", "-ctk", "f32", "-ctv", "f32", "-fa", "off") as url:
        body = {"prompt": tokens, "n_predict": 2, "n_probs": 200, "temperature": 0}
        answer = httpx.post(f"{url}/completion", json=body, trust_env=False, timeout=60).json()
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(locate("carrier"))(torch.tensor([tokens])).logits
    expected = logits[0, -1].log_softmax(-1)
    top = answer["completion_probabilities"][0]["top_logprobs"]
    assert len(top) == 200
    error = max(abs(one["logprob"] - float(expected[one["id"]])) for one in top)
    print(f"largest difference: {error:.1e}")
    assert error < 1e-3


def test_only_bundled_models_are_exported():
    pytest.importorskip("gguf")
    from vestige.cli.export import export_gguf

    with pytest.raises(VestigeError, match="convert_hf_to_gguf"):
        export_gguf("someone/model")
