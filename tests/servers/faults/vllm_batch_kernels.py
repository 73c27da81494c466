"""PyTorch in the place of the compiled CPU kernels that lay out a batch. Greedy decoding only, with no drafts."""

from importlib import import_module
from importlib.util import find_spec

import torch

ops = import_module("vllm._cpu_ops" if find_spec("vllm._cpu_ops") else "vllm._custom_ops")


def sequences(starts):
    edges = starts.tolist()
    return enumerate(map(slice, edges, edges[1:]))


def requests(rows, starts):
    """Each one's place in the batch, its row in the runner's tables, and its tokens in the batch."""
    return ((at, int(rows[at]), own) for at, own in sequences(starts[: len(rows) + 1]))


def slots_by_place(count, tokens, most, starts, positions, table, stride, slots, block, *_):
    slots_by_row(table, slots, range(count), starts, positions, block)


def slots_by_row(table, slots, rows, starts, positions, block, *_):
    for _, row, own in requests(rows, starts):
        slots[own] = table[row, positions[own] // block] * block + positions[own] % block


def gather_block_table(table, out, rows, counts, _):
    for at, row in enumerate(rows):
        out[at, : counts[row]] = table[row, : counts[row]]


def prefill_inputs(inputs, following, rows, starts, tokens, prompt_lengths, computed):
    for _, row, own in requests(rows, starts):
        if computed[row] < prompt_lengths[row]:
            inputs[own] = tokens[row, computed[row] :][: own.stop - own.start]


def positions_and_lengths(rows, starts, computed, positions, lengths):
    lengths.zero_()
    for at, row, own in requests(rows, starts):
        lengths[at] = computed[row] + own.stop - own.start
        positions[own] = torch.arange(computed[row], lengths[at])


def multimodal_positions(positions, of_prompts, offsets, rows, starts, prompt_lengths, computed):
    for _, row, own in requests(rows, starts):
        positions[:, own] = computed[row] + torch.arange(own.stop - own.start)


def decode_inputs(inputs, rows, sampled, starts, lengths, prompt_lengths, *_):
    for at, row, own in requests(rows, starts):
        if lengths[at] > prompt_lengths[row]:
            inputs[own.stop - 1] = sampled[row].item()
    return starts[1 : len(rows) + 1].long() - 1


def after_step(rows, computed, last, counts, sampled, sampled_counts, rejected, starts, tokens, totals):
    for at, row in enumerate(rows.tolist()):
        if row >= 0 and sampled_counts[at]:
            last[row] = tokens[row, totals[row]] = sampled[at, 0]
            totals[row] += 1
        if row >= 0 and starts is not None:
            computed[row] += starts[at + 1] - starts[at]


def install():
    if find_spec("vllm.v1.worker.block_table"):  # The older model runner.
        from vllm.v1.worker import block_table, cpu_model_runner

        block_table.ComputeSlotMappingKernel.__call__ = staticmethod(slots_by_place)
        # Its buffers for a pipeline's later stages are made only by a warm-up, which eager mode skips.
        runner = cpu_model_runner.CPUModelRunner
        runner.sync_and_gather_intermediate_tensors = lambda _, count, received, *__: received
    ops.compute_slot_mapping_cpu, ops.gather_block_table_cpu = slots_by_row, gather_block_table
    ops.prepare_prefill_inputs_cpu, ops.prepare_pos_seq_lens_cpu = prefill_inputs, positions_and_lengths
    ops.prepare_mrope_positions_cpu, ops.combine_sampled_and_draft_tokens_cpu = multimodal_positions, decode_inputs
    ops.post_update_cpu, ops.gumbel_sample_cpu = after_step, lambda logits, *_: logits.argmax(-1)
