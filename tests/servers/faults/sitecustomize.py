"""Runs as vLLM starts. It imports torchvision, whose CUDA build has no operators beside a CPU torch."""

import sys
from types import ModuleType

sys.modules["torchvision._meta_registrations"] = ModuleType("unused")
