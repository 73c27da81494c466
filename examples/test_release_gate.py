"""An audit as a test: `pytest examples/test_release_gate.py`."""

from checkpoint import redact

import vestige


def test_our_redaction_erases(tmp_path):
    # Set max_context to the longest context that you serve.
    settings = {"payloads": ["label"], "n": 8, "max_context": 70, "out": tmp_path}
    result = vestige.audit(model="carrier", redaction=redact, require="erased", **settings)
    assert result.passed, result.unmet
