"""Small models as GGUF files, each beside the transformers model with the same weights."""

import json
import re
import tempfile
from functools import cache
from pathlib import Path
from unittest.mock import Mock

import gguf
import numpy as np
import pytest
import torch
from tiny import bundled, bundled_tokenizer, remembering
from transformers import AutoConfig

from vestige.reference import locate
from vestige.servers import export
from vestige.store.settings import Settings

pytest.importorskip("llama_cpp")
from vestige.backends.llama_cpp.engine import LlamaCppEngine  # noqa: E402

_FOLDER = tempfile.TemporaryDirectory()
_SOURCE = Path(locate("carrier"))
_CARRIER = json.loads((_SOURCE / "config.json").read_bytes())
_SIZES = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
_MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 32, "mamba_d_state": 16, "mamba_n_groups": 1, "mamba_d_conv": 4}
_CONFIGS = {
    "llama": ("llama", {"num_hidden_layers": 2}),
    "gemma3": (
        "gemma3_text",
        {"num_hidden_layers": 6, "head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 16},
    ),
    "granitehybrid": (
        "granitemoehybrid",
        {"num_hidden_layers": 3, "layer_types": ["mamba", "attention", "mamba"], "num_local_experts": 0}
        | {"shared_intermediate_size": 64, "position_embedding_type": "nope", **_MAMBA},
    ),
}
FAMILIES = ("qwen3next", "qwen35", *_CONFIGS)


@cache
def stock(family):
    if family not in _CONFIGS:
        return bundled("carrier")
    model_type, own = _CONFIGS[family]
    sizes = _SIZES | {"vocab_size": len(bundled_tokenizer()), "max_position_embeddings": 4096}
    return remembering(AutoConfig.for_model(model_type, **sizes, **own))


def _qwen35(writer):
    """`carrier` in the architecture that has M-RoPE and rollback, with its MLP in the shared expert's place."""
    without_experts = Mock(wraps=writer, **{name: Mock() for name in dir(writer) if name.startswith("add_expert")})
    export._add_shape(without_experts, _CARRIER)
    writer.add_rope_dimension_sections([2, 1, 1, 0])
    weights = {name: tensor.numpy() for name, tensor in bundled("carrier").state_dict().items()}
    for name, value in export._tensors(weights, _CARRIER):
        if "ssm_ba" in name:
            yield from ((name.replace("_ba", part), value[at::2]) for at, part in enumerate(("_beta", "_alpha")))
        elif not re.search("_exps|gate_inp", name):
            yield name.replace("_shexp", ""), value / (1 + ("down_shexp" in name))


def _add_sizes(writer, family, config):
    layers = config.num_hidden_layers
    writer.add_block_count(layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv([0, 1, 0] if family == "granitehybrid" else 1)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    if family == "gemma3":
        writer.add_sliding_window(config.sliding_window)
        writer.add_rope_freq_base(1e6)
    if family == "granitehybrid":
        writer.add_ssm_conv_kernel(4)
        writer.add_ssm_state_size(16)
        writer.add_ssm_group_count(1)
        writer.add_ssm_time_step_rank(4)
        writer.add_ssm_inner_size(128)
        writer.add_attention_scale(config.attention_multiplier)
        writer.add_rope_scaling_finetuned(False)


def _random(writer, family):
    model, architecture = stock(family), next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == family)
    _add_sizes(writer, family, model.config)
    names = gguf.get_tensor_name_map(architecture, model.config.num_hidden_layers)
    for name, value in model.named_parameters():
        start, value = ".".join(["blk", *name.split(".")[2:3]]), value.detach()
        if "shared_mlp.input" in name:
            yield from zip((f"{start}.ffn_gate.weight", f"{start}.ffn_up.weight"), value.chunk(2), strict=True)
            continue
        if "shared_mlp.output" in name:
            yield f"{start}.ffn_down.weight", value
            continue
        if family == "llama" and re.search("[qk]_proj", name):  # llama.cpp rotates neighbouring channels.
            value = value.view(-1, 2, 16, 64).transpose(1, 2).reshape(value.shape)
        if family == "gemma3" and "norm" in name:
            value = value + 1
        if name.endswith(("A_log", ".D")):
            value = (-torch.exp(value) if "A_log" in name else value)[:, None]
        value = value.squeeze(1) if value.ndim == 3 else value[None] if "mamba.norm" in name else value
        yield names.get_name(name.replace("dt_bias", "dt_proj.bias"), (".weight", ".bias")), value


@cache
def file_of(family, quantised=False):
    path = Path(_FOLDER.name, f"{family}{'-q8' * quantised}.gguf")
    if family == "qwen3next":
        export.export("carrier", path)
        return str(path)
    writer = gguf.GGUFWriter(path, family)
    export._add_tokenizer(writer, _SOURCE, _CARRIER)
    for name, value in list(_qwen35(writer) if family == "qwen35" else _random(writer, family)):
        array, q8 = np.ascontiguousarray(value, np.float32), gguf.GGMLQuantizationType.Q8_0
        if quantised and array.ndim == 2 and min(array.shape) >= 32 and not array.shape[1] % 32:
            writer.add_tensor(name, gguf.quantize(array, q8), raw_dtype=q8)
        else:
            writer.add_tensor(name, array)
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close):
        step()
    return str(path)


def engine_of(family, quantised=False, dtype="float32", **settings):
    return LlamaCppEngine.load(Settings(model=file_of(family, quantised), dtype=dtype, **settings))
