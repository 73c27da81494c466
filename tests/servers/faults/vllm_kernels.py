"""PyTorch in the place of the compiled CPU kernels, which vLLM's wheel on PyPI lacks.

They do arithmetic on the blocks and states that they are given. Which those are, and what is cached, copied or zeroed,
is vLLM's own doing. They cover the bundled models and Llama, in float32.
"""

import torch
import torch.nn.functional as F
import vllm_batch_kernels
from torch import Tensor
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule, torch_recurrent_gated_delta_rule
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.mamba.ops.cpu import causal_conv1d, gdn_attention
from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbedding
from vllm.utils.torch_utils import LayerNameType, _resolve_layer_name
from vllm_batch_kernels import ops, sequences


def write_entries(key, value, key_cache, value_cache, slots, *_, **__):
    block = key_cache.shape[2]
    for new, cache in ((key, key_cache), (value, value_cache)):
        cache[slots // block, :, slots % block] = new[: len(slots)]


def attention(query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **_):
    for at, own in sequences(query_start_loc):
        length, queries = int(seq_lens[at]), query[own].transpose(0, 1)
        blocks = block_table[at, : -(-length // key_cache.shape[2])]
        keys, values = (cache[blocks].transpose(0, 1).flatten(1, 2)[:, :length] for cache in (key_cache, value_cache))
        mask = torch.ones(queries.shape[1], length, dtype=torch.bool).tril(length - queries.shape[1])
        read = F.scaled_dot_product_attention(
            queries[None], keys[None], values[None], mask, scale=scale, enable_gqa=True
        )
        output[own] = read[0].transpose(0, 1)


def conv_step(x, conv_state, weight, bias, activation, conv_state_indices):
    state = conv_state[conv_state_indices]
    out = causal_conv1d.causal_conv1d_update_torch(x[..., None], state, weight, bias, activation)
    conv_state[conv_state_indices] = state
    return out[..., 0]


def gates(A_log, a, b, dt_bias):
    return (-A_log.exp() * F.softplus(a + dt_bias))[None], b.sigmoid()[None]


def delta_rule(query, key, value, g, beta, initial_state, cu_seqlens, initial_state_indices, **checkpoints):
    """From vLLM 0.36, a prefill also leaves the state at one offset in a block of its own."""
    out, offsets = torch.empty_like(value), checkpoints.get("checkpoint_offsets")
    for at, own in sequences(cu_seqlens):
        slot, cut = initial_state_indices[at, None], own.start + (0 if offsets is None else int(offsets[at]))
        for part in (slice(own.start, cut), slice(cut, own.stop)):
            if length := part.stop - part.start:
                rule = torch_chunk_gated_delta_rule if length > 1 else torch_recurrent_gated_delta_rule
                out[:, part], initial_state[slot] = rule(
                    *(one[:, part] for one in (query, key, value, g, beta)),
                    initial_state=initial_state[slot],
                    output_final_state=True,
                    use_qk_l2norm_in_kernel=True,
                )
            if own.start < cut == part.stop:
                initial_state[checkpoints["checkpoint_slots"][at]] = initial_state[slot][0]
    return out, None


def delta_step(A_log, dt_bias, q, k, v, a, b, initial_state_source, initial_state_indices, cu_seqlens, **_):
    out, _ = delta_rule(q, k, v, *gates(A_log, a, b, dt_bias), initial_state_source, cu_seqlens, initial_state_indices)
    return out.transpose(0, 1)


def linear_attention(mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor, layer_name: LayerNameType) -> None:
    """As vLLM's, which takes bfloat16 alone."""
    context = get_forward_context()
    layer = context.no_compile_layers[_resolve_layer_name(layer_name)]
    if context.attn_metadata:
        batch = context.attn_metadata[layer.prefix]
        gdn_attention._cpu_gdn_attention_nonspec(layer, batch, mixed_qkv, b, a, core_attn_out)


class Extension:
    """For --worker-extension-cls, which makes each worker import this file."""


def install():
    torch.cpu._is_avx512_bf16_supported = lambda: False
    torch.ops._C.init_cpu_memory_env = lambda nodes: None
    vllm_batch_kernels.install()
    torch.ops._C.silu_and_mul = None
    torch.ops._C.greedy_argmax = lambda logits: logits.argmax(-1)
    torch.ops._C.fused_gumbel_argmax = lambda logits, seeds: logits.softmax(-1).multinomial(1)[:, 0]
    SiluAndMul.forward_cpu = staticmethod(SiluAndMul.forward_native)
    RotaryEmbedding.forward_cpu = RotaryEmbedding.forward_native
    ops.cpu_attn_get_scheduler_metadata = lambda **_: None
    ops.cpu_attn_reshape_and_cache, ops.cpu_attention_with_kv_cache = write_entries, attention
    ops.fused_gdn_gating_cpu, ops.chunk_gated_delta_rule_cpu = gates, delta_rule
    ops.fused_sigmoid_gating_delta_rule_update_cpu = delta_step
    gdn_attention.causal_conv1d_update_cpu = conv_step
    gdn_attention.cpu_gdn_attention_core = linear_attention


install()
