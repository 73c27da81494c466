"""Runs an mlx-lm model in this process. No other package imports mlx."""

from importlib.util import find_spec

from vestige.core.backend import Backend, BackendEntry
from vestige.errors import VestigeError


class _Entry(BackendEntry):
    def load(self) -> type[Backend]:
        if not (find_spec("mlx") and find_spec("mlx_lm")):
            raise VestigeError("the mlx backend needs mlx-lm: pip install 'vestige[mlx]'")
        return super().load()


BACKENDS = [_Entry("mlx", "an mlx-lm model in this process", f"{__name__}.backend:MlxBackend", 2)]
