"""`report.html`: one file that opens offline."""

from vestige.analysis.summary import Summary
from vestige.runs.records import Manifest


def render(summary: Summary, manifest: Manifest) -> str:
    return ""
