"""Against real Ollama and mlx-lm servers, through their chat endpoints."""

import pytest
from engines import audit, mlx_lm, ollama, outcomes, plant

pytestmark = pytest.mark.engines


def test_ollama_is_timed_and_brings_nothing_back(tmp_path):
    with ollama(tmp_path) as url:
        summary = audit(url, model="carrier", n=2, scenario="next-request")
    assert summary.cell("code", 20, "visible").exact == 2
    assert outcomes(summary)["next-request"][1] == 0 and summary.findings.gone == "unknown"


@pytest.mark.parametrize("scenario", ["edit", "next-request"])
def test_a_fault_planted_in_mlx_lm_leaks_and_the_stock_server_does_not(tmp_path, scenario):
    with mlx_lm(tmp_path) as url:
        assert outcomes(audit(url, scenario=scenario, n=1)) == {scenario: (1, 0)}
        plant(tmp_path, scenario)
        assert audit(url, scenario=scenario, n=1).verdict == "leak"
