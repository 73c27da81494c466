"""What a plug-in package imports. `docs/extending.md` shows how to write one."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from vestige.core.arm import Arm
from vestige.core.backend import BackendEntry, Need, Prefill, Reply
from vestige.core.batch import Answer, Batch, Prompt
from vestige.core.function import UserFunction
from vestige.core.payload import Matcher, Payload
from vestige.core.probe import AnswerProbe, ChoiceProbe, Outcome, Probe
from vestige.core.state import Slot
from vestige.store.records import Row
from vestige.store.settings import Settings

if TYPE_CHECKING:
    from vestige.engine.protocol import Engine, ModelInfo

__all__ = [
    "Answer",
    "AnswerProbe",
    "Arm",
    "Engine",
    "ModelInfo",
    "Settings",
    "Slot",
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


def __getattr__(name: str) -> Any:
    """These import torch, which a command that only reads a run does not need."""
    if name not in ("Engine", "ModelInfo"):
        raise AttributeError(f"module 'vestige.plugins' has no attribute {name!r}")
    return getattr(import_module("vestige.engine.protocol"), name)
