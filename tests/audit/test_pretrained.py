"""The main job on a real, attention-only model from the hub."""

import os

import pytest

import vestige

pytestmark = pytest.mark.engines


def test_evict_erases_smollm2_only_when_nothing_follows_the_span():
    try:
        result = vestige.audit(
            model="HuggingFaceTB/SmolLM2-135M-Instruct",
            payloads="code",
            n=3,
            distances=[0, 16],
            probes="rank,twin",
            max_new_tokens=2,
            shape=(5, 3, 0),
        )
    except vestige.VestigeError as error:
        if os.environ.get("CI") or "cannot load" not in str(error):
            raise
        pytest.skip(f"the model cannot be downloaded: {error}")
    near, far = (result.summary.cell("code", distance, "evict") for distance in (0, 16))
    assert near.probes["rank"].valid and far.probes["rank"].valid
    assert (near.verdict, far.residue.identical) == ("erased", 0)
    assert far.verdict != "erased" and {name.split("/")[1] for name in far.residue.state} == {"kv"}
