"""Relays from the command to the findings."""

import json
import runpy
from pathlib import Path

import hand_offs
import pytest
from commands import ROOT, vestige

from vestige import audit

EXAMPLE = ROOT / "examples" / "two_agents.py"
SMALL = {"payloads": "label", "n": 3, "distances": 0, "max_new_tokens": 12, "progress": False}


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        (("--relay", "hole"), "whole"),
        (("--relay", "layers:3-1"), "from the lower to the higher"),
        (("--receiver", "carrier"), "receiver needs relay"),
        (("--relay", "whole", "--redaction", "evict"), "give relay or redaction, not both"),
        (("--relay", "whole", "--receiver", "carrier", "--backend", "mlx"), "need the transformers backend"),
    ],
)
def test_bad_input_is_refused(arguments, error):
    result = vestige("audit", *arguments)
    assert result.status == 2 and error in result.err


@pytest.mark.slow
def test_it_is_the_receiver_that_is_asked_and_the_hand_off_that_is_read():
    """`reference` was trained apart from `carrier`, and can make nothing of its cache."""
    settings = SMALL | {"model": "carrier", "relay": "whole", "probes": "twin,direct,match"}
    own, other = audit(**settings).summary, audit(**settings, receiver="reference").summary
    assert dict(own.findings) == {"gone": "no", "intact": "yes", "spoken": "yes", "readable": "yes"}
    assert dict(other.findings) == {"gone": "no", "intact": "yes", "spoken": "unknown", "readable": "yes"}


@pytest.mark.slow
def test_the_example_passes_the_release_gate_and_an_empty_hand_off_does_not(capsys):
    settings = SMALL | {"model": "carrier", "n": 1, "probes": "twin", "shape": "4,2,3"}
    assert audit(**settings, relay=f"{EXAMPLE}:hand_off").passed
    empty = audit(**settings, relay=hand_offs.only_the_prompt)
    assert (empty.summary.findings.gone, empty.summary.findings.intact) == ("yes", "no")
    assert "The receiver recalls 0 of 1 facts" in empty.unmet

    runpy.run_path(str(EXAMPLE), run_name="__main__")
    whole_room, clean_room, whole_code, clean_code = capsys.readouterr().out.splitlines()
    assert "27" in whole_room and "27" in clean_room and "JRQW3D" in whole_code and "JRQW3D" not in clean_code


@pytest.mark.slow
def test_relays_are_compared():
    result = vestige("relays", "whole", "layers:1", "--model", "carrier", "--payloads", "label", "--n", 1, "--out", "c")
    whole, layer = (json.loads(Path(f"c/{number}/summary.json").read_text()) for number in (1, 2))
    assert result.status == 0 and "layers:1" in result.out and "<svg" in Path("c/report.html").read_text()
    assert whole["handed_bytes"] > 4 * layer["handed_bytes"] > 0 and whole["drift"] < 1e-4 < layer["drift"]
    assert vestige("verify", "c/2").status == 0
