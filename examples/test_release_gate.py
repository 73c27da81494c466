"""An audit as a test: `pytest examples/test_release_gate.py`."""

from checkpoint import redact

import vestige


def test_our_redaction_erases(tmp_path):
    result = vestige.audit(model="carrier", redaction=redact, payloads=["label"], n=8, require="erased", out=tmp_path)
    assert result.passed, result.summary.sentence
