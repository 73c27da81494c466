"""Runs an mlx-lm model in this process. No other package imports mlx."""

from importlib.util import find_spec
from typing import Any

from vestige.core.backend import BackendEntry
from vestige.errors import VestigeError


class _Entry(BackendEntry):
    def load(self) -> Any:
        if not (find_spec("mlx") and find_spec("mlx_lm")):
            raise VestigeError("the mlx backend needs mlx-lm: pip install 'vestige[mlx]'")
        return super().load()


BACKENDS = [_Entry("mlx", "an mlx-lm model in this process", f"{__name__}.engine:MlxEngine", 2)]
