"""A tiny configuration of any model type, from its default one. Each kind of layer that the default has is kept."""

import copy
import inspect
import json
from itertools import cycle, islice
from pathlib import Path

from tiny import CONFIGS
from transformers import CONFIG_MAPPING, AutoConfig

_FILE = json.loads((Path(__file__).parent / "shrinking.json").read_text())
_SIZES = {name: int(size) for size, names in _FILE["sizes"].items() for name in names.split()}
_BY_HAND = {settings["model_type"]: settings for settings in CONFIGS.values() if "text_config" not in settings}
_LAYERS = 4
_VOCABULARIES = ("vocab_size", "vocab_size_per_layer_input", "unpadded_vocab_size")


def _shrunk(default, vocabulary):
    """The arguments that make a configuration small."""
    model_type, accepted = default.model_type, inspect.signature(type(default)).parameters
    if model_type in _BY_HAND:
        return _BY_HAND[model_type] | {"vocab_size": vocabulary}
    sizes, settings = _SIZES | dict.fromkeys(_VOCABULARIES, vocabulary), {}
    for name in accepted:
        value = vars(default).get(name)
        if name in default.sub_configs and value is not None:
            settings[name] = _shrunk(value, vocabulary)
        elif name in sizes and type(value) is int and value > 0:
            settings[name] = sizes[name]
        elif name.endswith("_token_id") and value is not None:
            settings[name] = {"pad": 0, "bos": 1}.get(name[:3], 2)
        elif name.endswith("_types") and isinstance(value, list) and len(value) > _LAYERS:
            settings[name] = list(islice(cycle(dict.fromkeys(value)), _LAYERS))
    if "is_decoder" in accepted:
        settings["is_decoder"] = True
    if "kv_lora_rank" in settings:  # Latent attention has as many KV heads as heads.
        settings |= {name: 4 for name in ("num_key_value_heads", "head_dim") if name in settings}
    return settings | ({"model_type": model_type} if model_type else {}) | _FILE["types"].get(model_type, {})


def tiny_config(model_type, vocabulary):
    needed = _FILE["required"].get(model_type, {})
    settings = json.loads(json.dumps(_shrunk(CONFIG_MAPPING[model_type](**copy.deepcopy(needed)), vocabulary)))
    return AutoConfig.for_model(**settings | {"model_type": model_type})
