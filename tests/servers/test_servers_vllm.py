"""Against a real vLLM server, with PyTorch in the place of its CPU kernels. `make test-vllm` runs these."""

import os

import pytest
from engines import audit, fuzz, outcomes, plant, vllm

pytestmark = [
    pytest.mark.engines,
    pytest.mark.exhaustive,
    pytest.mark.skipif("VLLM_PYTHON" not in os.environ, reason="run make test-vllm"),
]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vllm")
    with vllm(folder, "--enable-prompt-tokens-details") as url:
        yield url, folder


@pytest.mark.parametrize("scenario", ["edit", "next-request", "neighbour"])
def test_a_planted_fault_leaks_and_the_stock_server_does_not(served, scenario):
    url, folder = served
    plant(folder, None)
    assert outcomes(audit(url, scenario=scenario, n=2)) == {scenario: (1, 0)}
    plant(folder, scenario)
    assert audit(url, scenario=scenario, n=2).verdict == "leak"


def test_the_fuzzer_finds_a_planted_fault_and_passes_the_stock_server(served):
    url, folder = served
    plant(folder, None)
    assert fuzz(url, scripts=7).passed
    plant(folder, "edit")
    assert fuzz(url, scripts=2).summary.faults


def test_a_flush_drops_the_entry(served):
    url, folder = served
    plant(folder, None)
    summary = audit(url, scenario="flush", n=2)
    assert outcomes(summary) == {"flush": (1, 0)} and summary.server.cached.answer == "not seen"
