"""Makes a checkpoint of the bundled models' type readable by mlx-lm. It needs no mlx."""

import json
import shutil
from pathlib import Path
from typing import Any

from vestige.errors import VestigeError
from vestige.reference import locate


def config_changes(config: dict[str, Any]) -> dict[str, Any]:
    """mlx-lm knows text-only Qwen3.5 by another name, and places its attention layers by an interval alone."""
    if config.get("model_type") not in ("qwen3_5_text", "qwen3_5_moe_text"):
        return {}
    kinds = config.get("layer_types", [])
    attention = [number for number, kind in enumerate(kinds, 1) if kind == "full_attention"]
    interval = attention[0] if attention else config.get("full_attention_interval", 4)
    if attention != list(range(interval, len(kinds) + 1, interval)):
        raise VestigeError("mlx-lm needs this model's attention layers to be evenly spaced, and they are not")
    return {"model_type": config["model_type"].removesuffix("_text"), "full_attention_interval": interval}


def export(name: str, folder: Path) -> Path:
    """Copy a bundled model into `folder`, for `mlx_lm.load` and `mlx_lm.server`."""
    shutil.copytree(locate(name), folder, dirs_exist_ok=True)
    path = folder / "config.json"
    config = json.loads(path.read_text(encoding="utf-8"))
    path.write_text(json.dumps(config | config_changes(config), indent=2), encoding="utf-8")
    return folder
