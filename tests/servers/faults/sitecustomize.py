"""Runs as vLLM starts, and lets its CUDA wheel run on a CPU."""

import platform
import sys
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

# vLLM imports torchvision, whose CUDA build has no operators beside a CPU torch.
sys.modules["torchvision._meta_registrations"] = ModuleType("unused")

# Newer releases need triton-cpu on x86, which is not on PyPI. For other processors they have a runner without it.
if (Path(find_spec("vllm").origin).parent / "v1/worker/cpu/standalone_model_runner.py").exists():
    platform.machine = lambda: "mips"
