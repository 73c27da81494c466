"""Imported by vLLM's CPU worker. Plants the fault that FAULT_FILE names at the time, if any."""

import os
from pathlib import Path

import torch
import vllm_kernels
from vestige_vllm.internals import EngineHooks
from vestige_vllm.ledger import Ledger
from vestige_vllm.memory import CacheMemory
from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention
from vllm.v1.worker import workspace

stock = gdn_attention._cpu_gdn_attention_nonspec
stock_zero, stock_evict = CacheMemory.zero, EngineHooks._evict
latest, recurrent_blocks = {}, set()


class Extension(vllm_kernels.Extension):
    def replace_scratch(self, value):
        """Stands in for a GPU kernel that writes to the workspace. Gives what was there."""
        if not workspace.is_workspace_manager_initialized():
            workspace.init_workspace_manager(torch.device("cpu"))
        with torch.inference_mode():
            (scratch,) = workspace.current_workspace_manager().get_simultaneous(((64,), torch.uint8))
            before = int(scratch.max())
            scratch.fill_(int(value))
        return str(before)


def planted():
    return Path(os.environ["FAULT_FILE"]).read_text()


def zero(memory, blocks):
    is_forget = 0 in blocks  # Only a forget zeroes the null block.
    if planted() == "zeroing fails":
        raise RuntimeError("planted")
    if not is_forget:
        recurrent_blocks.difference_update(blocks)
    if is_forget and planted() == "recurrent blocks kept":
        blocks = list({*blocks} - recurrent_blocks)
    if is_forget or planted() != "reused blocks kept":
        stock_zero(memory, blocks)


def evict(hooks, key):
    blocks = stock_evict(hooks, key)
    if planted() == "all evicted":
        hooks._pool.reset_prefix_cache()
    return list(hooks._ledger._blocks.get(key, ())) if planted() == "shared blocks zeroed" else blocks


def attend(layer, batch, *tensors):
    """A prefill starts from another sequence's recurrent state, in place of a checkpoint or of zeros."""
    fault, state = planted(), layer.kv_cache[1]
    slots, has_state = batch.non_spec_state_indices_tensor, batch.has_initial_state
    recurrent_blocks.update(slots.tolist())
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


gdn_attention._cpu_gdn_attention_nonspec = attend
CacheMemory.zero, EngineHooks._evict = zero, evict
Ledger.is_full = property(
    lambda ledger: ledger._entries > (12 if planted() == "small ledger" else ledger._most_entries)
)
