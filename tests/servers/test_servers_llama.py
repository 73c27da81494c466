"""Against a real llama-server, which the tests start on 127.0.0.1."""

import httpx
import pytest
from engines import audit, fuzz, llama, outcomes

from vestige.cli.preparing import export_gguf
from vestige.errors import VestigeError
from vestige.payloads.generate import generate
from vestige.reference import locate

pytestmark = pytest.mark.engines
REUSE = {"n_cache_reuse": 16}


def test_carrier_leaks_with_cache_reuse_and_not_on_defaults_in_either_order(tmp_path):
    with llama(tmp_path, "-c", 2048) as url:
        before = audit(url, request_fields=REUSE, n=7, probes="direct,twin", dedicated=True)
        defaults = audit(url, n=7, probes="direct,twin", dedicated=True)
        after = audit(url, request_fields=REUSE, distances=32, probes="rank")
    assert (before.verdict, defaults.verdict, after.verdict) == ("leak", "inconclusive", "leak")
    assert (before.server.depends.answer, defaults.server.depends.answer) == ("yes", "not seen")
    assert outcomes(before) == {"edit": (1, 7)}
    assert outcomes(defaults) == {"edit": (1, 0)}


def test_saved_slots_are_the_same_on_defaults_and_differ_with_cache_reuse(tmp_path):
    twins = {"slot_dir": tmp_path, "n": 2, "probes": "direct,twin"}
    with llama(tmp_path, "-c", 2048, "--slot-save-path", tmp_path) as url:
        defaults, reusing = audit(url, **twins), audit(url, request_fields=REUSE, **twins)
    assert defaults.server.slots.code == "slots-same"
    assert (defaults.findings.gone == "yes") == (defaults.server.cached.answer == "not seen")
    assert (reusing.findings.gone, reusing.server.slots.code) == ("no", "slots-differ")
    assert not list(tmp_path.glob("*.bin"))


def test_every_scenario_is_exercised_and_only_restore_brings_the_secret_back(tmp_path):
    with llama(tmp_path, "-c", 4096, "--slot-save-path", tmp_path) as url:
        summary = audit(url, scenario="all", slot_dir=tmp_path, n=2, dedicated=True)
    assert outcomes(summary) == dict.fromkeys(["edit", "next-request", "neighbour"], (1, 0)) | {"restore": (1, 2)}


@pytest.mark.parametrize(("flags", "is_sound"), [((), False), (("--ctx-checkpoints", 0, "--cache-ram", 0), True)])
def test_checkpoints_outlive_a_restore_unless_they_are_off(tmp_path, flags, is_sound):
    (slots := tmp_path / "slots").mkdir()
    with llama(tmp_path, "-c", 2048, "-np", 1, "--slot-save-path", slots, *flags) as url:
        summary = audit(url, scenario="restore", slot_dir=slots, n=1, probes="direct,twin")
        result = fuzz(url, slot_dir=slots, scripts=2)
    assert (summary.findings.gone, summary.meets("erased")) == ("yes" if is_sound else "no", is_sound)
    assert result.passed == is_sound and (is_sound or "--ctx-checkpoints 0" in result.unmet)
    assert not list(slots.iterdir())


def test_the_chat_endpoint_in_router_mode(tmp_path):
    with llama(tmp_path, "-c", 2048, router=True) as url:
        chat = {"model": "carrier", "server_kind": "chat"}
        assert outcomes(audit(url, n=2, **chat)) == {"edit": (1, 0)}
        assert audit(url, request_fields=REUSE, **chat).verdict == "leak"
        assert outcomes(audit(url, n=1, model="carrier")) == {"edit": (1, 0)}


@pytest.mark.parametrize(("drafter", "verdict"), [("ngram-mod", "leak"), ("ngram-simple", "inconclusive")])
def test_a_draft_table_that_outlives_its_request_leaks(tmp_path, drafter, verdict):
    with llama(tmp_path, "-c", 2048, "--spec-type", drafter) as url:
        assert audit(url, scenario="draft", probes="rank", n=5, distances=0).verdict == verdict


def test_a_context_shift_leaks(tmp_path):
    with llama(tmp_path, "-c", 512, "-np", 1, "--context-shift") as url:
        assert audit(url, scenario="shift").verdict == "leak"


def test_erasing_every_slot_leaves_the_entry_in_ram(tmp_path):
    with llama(tmp_path, "-c", 2048, "--slot-save-path", tmp_path) as url:
        assert audit(url, scenario="flush", n=2).server.cached.answer == "yes"


@pytest.mark.parametrize("model", ["carrier", "agent"])
def test_the_export_matches_transformers(tmp_path, model):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    item = generate("code", 1, 0)[0]
    tokens = AutoTokenizer.from_pretrained(locate(model)).encode(item.prefix + item.span_with(item.secret))
    with llama(tmp_path, "-c", 512, "-ctk", "f32", "-ctv", "f32", "-fa", "off", model=model) as url:
        body = {"prompt": tokens, "n_predict": 2, "n_probs": 200, "temperature": 0}
        answer = httpx.post(f"{url}/completion", json=body, trust_env=False, timeout=60).json()
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(locate(model))(torch.tensor([tokens])).logits
    expected = logits[0, -1].log_softmax(-1)
    top = answer["completion_probabilities"][0]["top_logprobs"]
    assert len(top) == 200
    error = max(abs(one["logprob"] - float(expected[one["id"]])) for one in top)
    print(f"largest difference: {error:.1e}")
    assert error < 1e-3


def test_only_bundled_models_are_exported():
    with pytest.raises(VestigeError, match="convert_hf_to_gguf"):
        export_gguf("someone/model")
