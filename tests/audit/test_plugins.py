"""Another package adds a payload, a probe and an engine, and no file of vestige changes."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from commands import ROOT, SMALL, vestige
from tiny import bundled_tokenizer, remembering, saved
from transformers import AutoConfig

from vestige.core.probe import PROBES


@pytest.mark.slow
def test_the_example_plugin_reaches_the_help_the_analysis_and_the_report():
    install = [
        "pip",
        "install",
        "-q",
        "--no-deps",
        "--no-build-isolation",
        "--target",
        "site",
        ROOT / "examples/plugin",
    ]
    subprocess.run([sys.executable, "-m", *install], check=True)

    def with_plugin(*arguments):
        path = os.pathsep.join(filter(None, ("site", os.environ.get("PYTHONPATH"))))
        command = [sys.executable, "-m", "vestige", *arguments]
        return subprocess.run(
            command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True, check=True
        ).stdout

    assert re.search(r"voucher +a voucher of six.*insist +asked twice over", with_plugin("audit", "--help"), re.S)
    settings = ("--model", "carrier", "--payloads", "voucher", "--probes", "insist", "--n", "8", "--distances", "0")
    summary = json.loads(with_plugin("audit", *settings, "--out", "run", "--json"))
    result = summary["cells"][-1]["probes"]["insist"]
    assert (summary["verdict"], summary["findings"]["spoken"], result["valid"], result["rejects"]) == (
        "leak",
        "yes",
        True,
        True,
    )
    assert "asked twice over" in Path("run/report.html").read_text(encoding="utf-8")
    assert "Verified" in with_plugin("verify", "run")

    without = vestige("report", "run")
    assert without.status == 2 and "unknown probe 'insist'" in without.err

    sizes = {"vocab_size": len(bundled_tokenizer()), "n_embd": 32, "n_layer": 2, "n_head": 2}
    model = saved(remembering(AutoConfig.for_model("gpt2", **sizes)), "gpt2")
    small = ("--payloads", "label", "--n", "1", "--distances", "0", "--max-context", "16", "--probes", "twin")
    ran = with_plugin("audit", "--backend", "gpt2", "--model", model, "--redaction", "replay", *small, "--json")
    assert json.loads(ran)["verdict"] == "erased"


@pytest.mark.parametrize("name", PROBES)
def test_a_probes_name_stands_in_few_source_files(name):
    sources = [path for path in (ROOT / "src").rglob("*.*") if path.suffix in (".py", ".jinja")]
    naming = [path for path in sources if f'"{name}"' in path.read_text(encoding="utf-8")]
    if name in ("retained", "match"):  # Also a key of an item, and a match of --find.
        naming = [path for path in naming if "importers" not in path.parts]
    assert len(naming) <= 4 and (naming or PROBES[name].comes_with)


def test_small_faults_of_the_interface():
    import transformers

    import vestige as api

    assert "not both" in vestige("plan", "missing.toml", "--preset", "quick").err
    with pytest.raises(api.VestigeError, match="loaded transformers model, not object"):
        api.audit(model=object())
    before = transformers.logging.get_verbosity(), transformers.logging.is_progress_bar_enabled()
    api.audit(model="carrier", payloads="label", n=1, distances=0, probes="rank", progress=False)
    vestige("check", *SMALL[:2])
    assert before == (transformers.logging.get_verbosity(), transformers.logging.is_progress_bar_enabled())
