"""Loading an mlx-lm model by bundled name, hub name or folder."""

from pathlib import Path
from typing import Any

import mlx.core as mx
from huggingface_hub import snapshot_download
from mlx.utils import tree_map_with_path
from mlx_lm import utils

from vestige.backends.mlx.export import config_changes
from vestige.errors import VestigeError
from vestige.reference import locate
from vestige.store.settings import Settings


def _folder(settings: Settings, patterns: list[str]) -> Path:
    source = locate(settings.model)
    if Path(source).is_dir():
        return Path(source)
    return Path(snapshot_download(source, revision=settings.revision, allow_patterns=patterns))


def load_config(settings: Settings) -> dict[str, Any]:
    try:
        config: dict[str, Any] = utils.load_config(_folder(settings, ["*config.json"]))
    except Exception as error:  # The hub raises kinds of its own.
        raise VestigeError(f"cannot load {settings.model!r}: {error}") from error
    return config


def load_model(settings: Settings, config: dict[str, Any]) -> tuple[Any, str | None]:
    """The model, in its checkpoint's dtype unless one was asked for, and its commit on the hub."""
    try:
        folder = _folder(settings, utils.DEFAULT_ALLOW_PATTERNS)
        changes = config_changes(config)
        model, _ = utils.load_model(folder, model_config=changes, trust_remote_code=settings.trust_remote_code)
    except Exception as error:
        raise VestigeError(f"mlx-lm cannot load {settings.model!r}: {error!s:.400}") from error
    if "dtype" in settings.model_fields_set and isinstance(dtype := getattr(mx, settings.dtype, None), mx.Dtype):
        may_cast = getattr(model, "cast_predicate", lambda path: True)

        def cast(path: str, weight: Any) -> Any:
            return weight.astype(dtype) if may_cast(path) and mx.issubdtype(weight.dtype, mx.floating) else weight

        model.update(tree_map_with_path(cast, model.parameters()))
        mx.eval(model.parameters())
    return model, folder.name if folder.parent.name == "snapshots" else None
