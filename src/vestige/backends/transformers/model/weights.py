"""What a checkpoint holds. Transformers only warns of a weight that it cannot place, and then answers wrongly."""

import copy
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from transformers.quantizers.auto import AutoHfQuantizer

from vestige.core.tokenizer import quiet_transformers
from vestige.errors import UnsupportedModelError, VestigeError

_NOT_READ_FOR_TEXT = re.compile(
    # Towers and projectors for other modalities, and heads that only draft tokens.
    r"^(\w*model\.)*(visual|(embed_)?(vision|audio)\w*|(multi_modal|mm)_projector|mtp\w*)\."
    # Constants that older releases of transformers saved.
    r"|\.(inv_freq|position_ids|masked_bias)$|\.(attn|attention)\.bias$"
)
_USE_ANOTHER = "Audit the unquantised checkpoint, or serve this one and use --server"


def quantisation_of(name: str, config: Any) -> str | None:
    """The method. One that transformers does not know is refused: it would load the weights without their scales."""
    stated_by = (getattr(one, "quantization_config", None) for one in (config, config.get_text_config()))
    if not (found := next(filter(None, stated_by), None)):
        return None
    stated = found if isinstance(found, dict) else found.to_dict()
    method = stated.get("quant_method") or ("bitsandbytes" if {"load_in_4bit", "load_in_8bit"} & stated.keys() else "")
    if not method and {"bits", "group_size"} <= stated.keys():
        raise UnsupportedModelError(f"{name!r} is quantised for mlx-lm: use --backend mlx")
    with quiet_transformers():
        if not method or not AutoHfQuantizer.supports_quant_method(stated):
            method = method or "an unnamed method"
            raise UnsupportedModelError(
                f"{name!r} is quantised by {method}, which transformers cannot run. {_USE_ANOTHER}"
            )
    return str(method)


def _is_extra(key: str, config: Any) -> bool:
    if _NOT_READ_FOR_TEXT.search(key):
        return True
    # DeepSeek and GLM store their multi-token prediction heads as layers after the last.
    layer = re.match(r"(?:\w*model\.)*layers\.(\d+)\.", key)
    drafting = getattr(config, "num_nextn_predict_layers", 0) or getattr(config, "num_mtp_layers", 0) or 0
    return bool(layer and drafting and 0 <= int(layer[1]) - config.num_hidden_layers < drafting)


def require_all_used(name: str, report: Mapping[str, Any], config: Any) -> None:
    """`report` is what `from_pretrained` found."""
    unused = sorted(key for key in report["unexpected_keys"] if not _is_extra(key, config.get_text_config()))
    if scales := [key for key in unused if re.search(r"scale|zero_point|qweight|_packed|_amax", key)]:
        raise UnsupportedModelError(
            f"{name!r} is quantised in a way that transformers ignores: it would not use {scales[0]}. {_USE_ANOTHER}"
        )
    if missing := sorted(key for key in report["missing_keys"] if not _NOT_READ_FOR_TEXT.search(key)):
        raise VestigeError(f"{name!r} lacks weights, such as {missing[0]}")
    if unused:
        raise VestigeError(
            f"{name!r} has weights that the model would not use, such as {unused[0]}, so it would not be the model "
            "that was trained. Check its config.json, or upgrade transformers"
        )


def parameter_count(loader: Any, config: Any, trust_remote_code: bool) -> int:
    """From the configuration alone. 0 if that cannot be told: loading will then say what is wrong."""
    try:
        with quiet_transformers(), torch.device("meta"):
            empty = loader.from_config(copy.deepcopy(config), trust_remote_code=trust_remote_code)
    except Exception:  # The model's own code.
        return 0
    return sum(weight.numel() for weight in empty.parameters())


def stored_tensors(weight: Tensor) -> Iterator[Tensor]:
    """The plain tensors that hold a weight. Quantisers such as torchao wrap several in one."""
    if hasattr(weight, "__tensor_flatten__"):
        for name in weight.__tensor_flatten__()[0]:
            yield from stored_tensors(getattr(weight, name))
    else:
        yield weight.data
