"""Imported by vLLM's CPU worker. Plants the fault that FAULT_FILE names at the time, if any."""

import os
from pathlib import Path

import vllm_kernels
from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention

stock = gdn_attention._cpu_gdn_attention_nonspec
latest = {}


class Extension:
    """What --worker-extension-cls asks for."""


def attend(layer, batch, *tensors):
    """A prefill starts from another sequence's recurrent state, in place of a checkpoint or of zeros."""
    fault, state = Path(os.environ["FAULT_FILE"]).read_text(), layer.kv_cache[1]
    slots, has_state = batch.non_spec_state_indices_tensor, batch.has_initial_state
    had_state = has_state.clone() if batch.num_prefills else None
    for at in range(batch.num_decodes, batch.num_decodes + batch.num_prefills):
        if fault == "neighbour" and batch.num_decodes:
            state[slots[at]], has_state[at] = state[slots[0]], True
        elif layer.prefix in latest and fault == ("edit" if has_state[at] else "next-request"):
            state[slots[at]], has_state[at] = latest[layer.prefix], True
    stock(layer, batch, *tensors)
    if batch.num_prefills:
        has_state.copy_(had_state)  # The layers share it.
    latest[layer.prefix] = state[slots[0]].clone()


vllm_kernels.install()
gdn_attention._cpu_gdn_attention_nonspec = attend
