"""`vestige fuzz` on the stock library, and on `Context` over it."""

import json
from contextlib import closing
from pathlib import Path

import pytest
from commands import vestige
from gguf_tiny import file_of

pytestmark = pytest.mark.engines
pytest.importorskip("llama_cpp")


def test_removing_a_range_copying_a_prefix_and_rolling_back_are_reported_apart():
    options = ("--model", file_of("qwen35"), "--max-context", 32)
    failed = vestige("fuzz", "llama.cpp", *options, "--scripts", 4, "--out", "run")
    faults = json.loads(Path("run/fuzz.json").read_text())["faults"]
    assert failed.status == 3 and {fault["operations"][-1] for fault in faults} == {"erase", "fork", "truncate"}
    assert "llama_memory_seq_cp(memory, 0, 1, -1, 1)" in failed.out


def test_context_passes():
    assert vestige("fuzz", "context", "--model", file_of("qwen35"), "--scripts", 4, "--max-context", 32).status == 0


def test_an_abort_in_the_library_is_an_error_and_the_next_call_works():
    from vestige.backends.llama_cpp.child import Child, LibraryError

    with closing(Child(file_of("qwen35"), {"n_ctx": 64}, on_gpu=False)) as child:
        child.call("llama_init_from_model")
        with pytest.raises(LibraryError, match="ended the process.*GGML_ASSERT"):
            child.call("llama_memory_seq_add", 0, 0, -1, 1)  # M-RoPE cannot shift.
        child.call("llama_init_from_model")
        assert child.call("llama_memory_seq_pos_max", 0) == -1


def test_it_needs_a_gguf_file():
    refused = vestige("fuzz", "llama.cpp")
    assert refused.status == 2 and "FILE.gguf" in refused.err
