"""vestige's own audit of `sync`, on the built-in conversations with tool calls."""

import pytest
import sync_redaction

import vestige
from vestige.context.state import CheckpointedCache

pytestmark = pytest.mark.slow


def findings():
    sync_redaction.routes.clear()
    result = vestige.audit(
        model="agent",
        redaction=sync_redaction.redact,
        payloads="card",
        distances="0",
        n=3,
        probes="rank,twin",
        max_context=40,
        progress=False,
    )
    return dict(result.summary.findings)


def test_what_sync_took_out_is_gone_and_the_rest_is_intact():
    found = findings()
    assert (found["gone"], found["intact"]) == ("yes", "yes")
    assert sync_redaction.routes["chat"] >= 3 * 4 and sync_redaction.routes["other"], "each item, and its three twins"


def test_the_audit_would_find_a_checkpoint_that_sync_forgot_to_wipe(monkeypatch):
    scrub = CheckpointedCache.scrub

    def keeping_a_copy(self, limit):
        if self.checkpoints and not hasattr(self.checkpoints[0], "stale"):
            self.checkpoints[0].stale = self.checkpoints[-1].copy()
        scrub(self, limit)

    monkeypatch.setattr(CheckpointedCache, "scrub", keeping_a_copy)
    assert findings()["gone"] == "no"
