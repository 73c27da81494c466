"""What a plug-in package imports. `docs/plugins.md` shows how to write one."""

from vestige.core.arm import Arm
from vestige.core.backend import Backend, BackendEntry, Need, Prefill, Reply
from vestige.core.batch import Answer, Batch, Prompt
from vestige.core.function import UserFunction
from vestige.core.payload import Matcher, Payload
from vestige.core.probe import AnswerProbe, ChoiceProbe, Outcome, Probe
from vestige.store.records import Row

__all__ = [
    "Answer",
    "AnswerProbe",
    "Arm",
    "Backend",
    "BackendEntry",
    "Batch",
    "ChoiceProbe",
    "Matcher",
    "Need",
    "Outcome",
    "Payload",
    "Prefill",
    "Probe",
    "Prompt",
    "Reply",
    "Row",
    "UserFunction",
]
