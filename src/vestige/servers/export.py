"""Writes a bundled model as GGUF.

A Qwen3.5 text model computes exactly what a `qwen3next` one does with plain RoPE, one all-zero routed expert
and its MLP as the shared expert. It is written as that, because llama.cpp cannot shift Qwen3.5's RoPE, and so
never reuses that architecture's cache across a deletion.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file

from vestige.errors import VestigeError, unknown
from vestige.reference import BUNDLED, locate

Weights = dict[str, NDArray[Any]]

_EXPERT_WIDTH = 32
_AS_THEY_ARE = {
    "self_attn.q_proj.weight": "attn_q.weight",
    "self_attn.k_proj.weight": "attn_k.weight",
    "self_attn.v_proj.weight": "attn_v.weight",
    "self_attn.o_proj.weight": "attn_output.weight",
    "linear_attn.in_proj_qkv.weight": "attn_qkv.weight",
    "linear_attn.in_proj_z.weight": "attn_gate.weight",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.norm.weight": "ssm_norm.weight",
    "linear_attn.out_proj.weight": "ssm_out.weight",
    "mlp.gate_proj.weight": "ffn_gate_shexp.weight",
    "mlp.up_proj.weight": "ffn_up_shexp.weight",
}
# transformers adds 1 to these norms' weights as it runs; llama.cpp does not.
_PLUS_ONE = {
    "input_layernorm.weight": "attn_norm.weight",
    "post_attention_layernorm.weight": "post_attention_norm.weight",
    "self_attn.q_norm.weight": "attn_q_norm.weight",
    "self_attn.k_norm.weight": "attn_k_norm.weight",
}


def _layer(own: Weights, hidden: int) -> Iterator[tuple[str, NDArray[Any]]]:
    yield from ((new, own[old]) for old, new in _AS_THEY_ARE.items() if old in own)
    yield from ((new, own[old] + 1) for old, new in _PLUS_ONE.items() if old in own)
    if "linear_attn.A_log" in own:
        yield "ssm_a", -np.exp(own["linear_attn.A_log"])
        yield "ssm_conv1d.weight", own["linear_attn.conv1d.weight"].squeeze(1)
        # Interleaved by key head. The bundled models have one value head for each.
        pairs = np.stack([own["linear_attn.in_proj_b.weight"], own["linear_attn.in_proj_a.weight"]], axis=1)
        yield "ssm_ba.weight", pairs.reshape(-1, hidden)
    # The shared expert's gate is sigmoid(0), a half.
    yield "ffn_gate_inp_shexp.weight", np.zeros(hidden)
    yield "ffn_down_shexp.weight", 2 * own["mlp.down_proj.weight"]
    yield "ffn_gate_inp.weight", np.zeros((1, hidden))
    yield "ffn_gate_exps.weight", np.zeros((1, _EXPERT_WIDTH, hidden))
    yield "ffn_up_exps.weight", np.zeros((1, _EXPERT_WIDTH, hidden))
    yield "ffn_down_exps.weight", np.zeros((1, hidden, _EXPERT_WIDTH))


def _tensors(weights: Weights, config: dict[str, Any]) -> Iterator[tuple[str, NDArray[Any]]]:
    yield "token_embd.weight", weights["model.embed_tokens.weight"]
    yield "output_norm.weight", weights["model.norm.weight"] + 1
    for index in range(config["num_hidden_layers"]):
        start = f"model.layers.{index}."
        own = {name.removeprefix(start): value for name, value in weights.items() if name.startswith(start)}
        yield from ((f"blk.{index}.{name}", value) for name, value in _layer(own, config["hidden_size"]))


def _add_shape(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(config["head_dim"])
    writer.add_value_length(config["head_dim"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_parameters"]["rope_theta"])
    writer.add_rope_dimension_count(int(config["head_dim"] * config["partial_rotary_factor"]))
    writer.add_full_attention_interval(config["layer_types"].index("full_attention") + 1)
    writer.add_expert_count(1)
    writer.add_expert_used_count(1)
    writer.add_expert_feed_forward_length(_EXPERT_WIDTH)
    writer.add_expert_shared_feed_forward_length(config["intermediate_size"])
    writer.add_ssm_conv_kernel(config["linear_conv_kernel_dim"])
    writer.add_ssm_state_size(config["linear_key_head_dim"])
    writer.add_ssm_group_count(config["linear_num_key_heads"])
    writer.add_ssm_time_step_rank(config["linear_num_value_heads"])
    writer.add_ssm_inner_size(config["linear_value_head_dim"] * config["linear_num_value_heads"])


def _add_tokenizer(writer: gguf.GGUFWriter, source: Path, config: dict[str, Any]) -> None:
    tokenizer = json.loads((source / "tokenizer.json").read_bytes())
    vocabulary, controls = tokenizer["model"]["vocab"], {one["content"] for one in tokenizer["added_tokens"]}
    tokens = sorted(vocabulary, key=vocabulary.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if token in controls else gguf.TokenType.NORMAL for token in tokens])
    writer.add_token_merges([" ".join(pair) for pair in tokenizer["model"]["merges"]])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_bos_token_id(config["pad_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template((source / "chat_template.jinja").read_text(encoding="utf-8"))


def export(name: str, path: Path) -> None:
    if name not in BUNDLED:
        raise VestigeError(
            f"{unknown('bundled model', name, BUNDLED)}. For others, use llama.cpp's convert_hf_to_gguf.py"
        )
    if path.exists() and path.suffix != ".gguf":
        raise VestigeError(f"{path} exists and is not a .gguf file: choose another name")
    source = Path(locate(name))
    config = json.loads((source / "config.json").read_bytes())
    writer = gguf.GGUFWriter(path, "qwen3next")
    writer.add_name(name)
    _add_shape(writer, config)
    _add_tokenizer(writer, source, config)
    for tensor, value in _tensors(load_file(source / "model.safetensors"), config):
        writer.add_tensor(tensor, np.ascontiguousarray(value, dtype=np.float32))
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()
