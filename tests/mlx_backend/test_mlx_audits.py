"""Whole audits under mlx-lm, as a user runs them."""

import json
import shlex
from pathlib import Path

import mlx.core as mx
import mlx_lm
import pytest
from commands import ROOT, vestige
from mlx.utils import tree_flatten
from mlx_tiny import COMMON, FAMILIES, build
from tiny import bundled_tokenizer

from vestige import audit
from vestige.auditing import run
from vestige.backends.mlx.export import export

EXAMPLE = ROOT / "examples" / "mlx_trim.py"
FEW = ("--backend", "mlx", "--payloads", "label", "--distances", "0", "--max-context", "20", "--out", "run")


def summary():
    return json.loads(Path("run/summary.json").read_text())


def saved(family, folder="model"):
    model = build(family)
    bundled_tokenizer().save_pretrained(folder)
    mx.save_safetensors(f"{folder}/model.safetensors", dict(tree_flatten(model.parameters())))
    Path(folder, "config.json").write_text(json.dumps({"model_type": family, **COMMON, **FAMILIES[family]}))
    return folder


@pytest.mark.engines
def test_trimming_a_hybrids_cache_leaks():
    ran = vestige("audit", "--model", "carrier", "--redaction", f"{EXAMPLE}:trim", "--n", "6", *FEW)
    assert summary()["verdict"] == "leak", ran
    assert summary()["findings"] == {"gone": "no", "intact": "no", "spoken": "yes", "readable": "yes"}


@pytest.mark.engines
def test_a_fresh_prefill_of_a_hybrid_is_erased():
    redaction = ("--redaction", f"{EXAMPLE}:prefill_again", "--require", "erased")
    ran = vestige("audit", "--model", "carrier", *redaction, "--n", "1", *FEW)
    assert (ran.status, summary()["verdict"], summary()["findings"]["intact"]) == (0, "erased", "yes"), ran


@pytest.mark.engines
def test_trimming_an_attention_only_cache_leaves_a_buffer():
    redaction = ("--redaction", f"{EXAMPLE}:trim", "--require", "erased")
    ran = vestige("audit", "--model", saved("llama"), *redaction, "--n", "1", "--probes", "twin", *FEW)
    assert ran.status and summary()["findings"]["gone"] == "no"
    assert "cache[0].keys" in ran.out


@pytest.mark.engines
def test_the_command_for_a_failing_shape_repeats_it():
    Path("edge.py").write_text(
        "def redact(request):\n"
        "    tokens, span = request.input_ids[0].tolist(), request.span\n"
        "    if len(span) != 3:\n"
        "        request.cache = request.make_cache()\n"
        "        request.read(tokens[: span.start] + tokens[span.stop :])\n"
    )
    options = ("--redaction", "edge.py:redact", "--max-kv-size", "512", "--n", "1", "--probes", "twin")
    ran = vestige("audit", "--model", saved("qwen3"), *options, *FEW)
    assert "--shape" in ran.out, ran.out + ran.err
    command = shlex.split(next(line for line in ran.out.splitlines() if "--shape" in line))
    assert {"mlx", "--max-kv-size", "0,3,0"} <= set(command)
    assert vestige(*command[command.index("audit") :]).status == 3


@pytest.mark.engines
def test_what_mlx_lm_loaded_can_be_audited_with_every_probe_of_answers():
    model, tokenizer = mlx_lm.load(saved("qwen3_5"))
    probes = ["direct", "indirect", "rank", "sample", "twin"]
    options = {"payloads": ["label"], "n": 1, "distances": [0, 8], "max_context": 16, "tries": 2, "max_new_tokens": 4}
    result = audit(
        model=model, tokenizer=tokenizer, backend="mlx", redaction="replay", arms=["evict"], probes=probes, **options
    )
    assert result.passed
    assert {cell.verdict == "erased" for cell in result.cells if cell.arm == "evict"} == {False}


def test_an_exported_model_loads_in_mlx_lm():
    model, _ = mlx_lm.load(str(export("carrier", Path("carrier"))))
    assert [layer.is_linear for layer in model.layers] == [True, False] * 4


def test_a_checkpoint_with_a_weight_that_would_go_unused_is_refused():
    path = f"{saved('llama')}/model.safetensors"
    weights = mx.load(path) | {"model.layers.0.mlp.up_proj.weight_scale": mx.ones(1)}
    mx.eval(weights)
    mx.save_safetensors(path, weights)
    ran = vestige("check", "--backend", "mlx", "--model", "./model")
    assert ran.status == 2 and "weight_scale" in ran.err


def test_a_long_run_is_announced(monkeypatch, capsys):
    monkeypatch.setattr(run, "_LONG_RUN_SECONDS", 1e-9)
    audit(model=saved("llama"), backend="mlx", payloads="label", n=1, distances=0, probes="rank")
    assert "Roughly" in capsys.readouterr().err


def test_the_cache_options_need_the_backend():
    ran = vestige("audit", "--kv-bits", "4")
    assert ran.status == 2
    assert "mlx backend" in ran.err
