"""The audit at Qwen3.8-27B's shape, with random weights in bf16 on one GPU: `python benchmarks/gpu.py`."""

import argparse
import gc
import json
import math
import os
import tempfile
from dataclasses import replace
from unittest.mock import patch

import torch
import user_path
import workload
from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen3_5TextConfig
from workload import timed

from vestige.backends.transformers.batched.model import BatchedModel
from vestige.reference import locate

SHAPE = {
    "vocab_size": 248320,
    "hidden_size": 5120,
    "intermediate_size": 17408,
    "num_hidden_layers": 64,
    "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 16,
    "num_attention_heads": 24,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 48,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "max_position_embeddings": 262144,
}
ITEMS, LONG_DISTANCE, CARD_BYTES = 100, 16384, 78 * 2**30


@torch.no_grad()
def build_model():
    torch.manual_seed(0)  # How many calls `invert` needs depends on the weights.
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(Qwen3_5TextConfig(**SHAPE), dtype=torch.bfloat16).eval()
    # Stock initialisation forgets at once, so that no self-check could fail. Scaled-down outputs keep 64 random
    # layers from blowing rounding errors up.
    for name, weight in model.named_parameters():
        if "A_log" in name:
            weight.fill_(math.log(0.05))
        elif "dt_bias" in name:
            weight.fill_(-1)
        elif "conv1d" in name or "embed" in name:
            weight.normal_(0, 0.5)
        elif weight.ndim == 2:
            is_output = name.split(".")[-2] in ("out_proj", "o_proj", "down_proj")
            weight.normal_(0, weight.shape[1] ** -0.5 / (math.sqrt(2 * SHAPE["num_hidden_layers"]) if is_output else 1))
    return model


def token_floor(model) -> float:
    """Seconds a token: its matrix FLOPs over the rate that this card reaches on large random matrices."""
    a, b = (torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16) for _ in range(2))
    seconds = min(timed(lambda: [(a @ b).shape for _ in range(30)])[0] for _ in range(3)) / 30
    rate = 2 * 8192**3 / seconds
    report("card", name=torch.cuda.get_device_name(), teraflops=rate / 1e12)
    return (
        2
        * sum(weight.numel() for name, weight in model.named_parameters() if weight.ndim == 2 and "embed" not in name)
        / rate
    )


def report(part: str, **figures) -> None:
    print(
        part,
        json.dumps({name: round(x, 3) if isinstance(x, float) else x for name, x in figures.items()}),
        flush=True,
    )
    gc.collect()
    torch.cuda.empty_cache()


def user_audit(part: str, model, tokenizer, floor: float, redaction: str, **settings) -> None:
    audit = user_path.audit(model, tokenizer, redaction, **settings)
    figures = {"seconds": audit.before_sweep, "floor": audit.item_tokens() * floor}
    if audit.sweep and "shape" not in settings:
        figures |= {"sweep": audit.sweep, "sweep_floor": audit.sweep_tokens() * floor}
    findings = dict(audit.result.summary.findings)
    del audit
    report(part, **figures, findings=findings)


def main_audit(model, tokenizer, floor: float) -> workload.Audit:
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    audit = workload.audit(model, tokenizer, ITEMS, arms=workload.ARMS)
    tokens = audit.distinct_tokens()
    report(
        "audit",
        tokens=tokens,
        floor=tokens * floor,
        set_up=audit.set_up,
        measure=audit.measure,
        measure_over_floor=audit.measure / (tokens * floor),
        whole_over_floor=(audit.set_up + audit.measure) / (tokens * floor),
        items_a_batch=audit.source.backend.sizes.items,
        peak_gib=torch.cuda.max_memory_allocated() / 2**30,
        kernels=audit.source.setup.kernels,
        gates={check.name: [check.passed, check.error, check.tolerance] for check in audit.source.setup.gates},
    )
    return audit


def baselines(model, audit: workload.Audit) -> None:
    prompts, arms, whole = audit.prompts(), len(audit.source.arms), audit.set_up + audit.measure
    # Stock transformers holds two copies of each item's cache, and an 80 GB card has room for half of the items.
    together = ITEMS if torch.cuda.mem_get_info()[0] > 50 * 2**30 else ITEMS // 2
    stock = min(timed(lambda: workload.batched_stock(model, prompts[:together]))[0] for _ in range(2))
    stock *= arms * ITEMS / together
    plain = min(timed(lambda at=at: workload.plain_loop(model, [prompts[at]]))[0] for at in range(2)) * ITEMS * arms
    for name, seconds in (
        ("batched stock, one arm scaled", stock),
        ("plain loop, best of 2 items scaled", plain),
    ):
        report(name, seconds=seconds, over_measure=seconds / audit.measure, over_whole=seconds / whole)


def planted_fault(audit: workload.Audit) -> None:
    real = BatchedModel.prefill_with_logits

    def forgetful(reader, state, rows, **options):
        lost = {slot: tensor * (slot.kind != "recurrent") for slot, tensor in state.linear.items()}
        return real(reader, replace(state, linear=lost), rows, **options)

    with patch.object(BatchedModel, "prefill_with_logits", forgetful):
        gates = audit.source.backend.self_checks(list(range(3, 300)))[0]
    report(
        "recurrent state dropped",
        gates={check.name: [check.passed, check.error, check.tolerance] for check in gates},
    )


def long_distance(model, tokenizer, floor: float) -> None:
    """With this process held to the memory of an 80 GB card."""
    torch.cuda.set_per_process_memory_fraction(min(1.0, CARD_BYTES / torch.cuda.mem_get_info()[1]))
    torch.cuda.reset_peak_memory_stats()
    audit = workload.audit(model, tokenizer, 2, distances=[LONG_DISTANCE])
    tokens = audit.distinct_tokens(LONG_DISTANCE)
    report(
        "distance 16384",
        tokens=tokens,
        tokens_read_with_gates=audit.source.backend.batched.tokens_read,
        tokens_a_second=tokens / audit.measure,
        floor_tokens_a_second=1 / floor,
        peak_gib=torch.cuda.max_memory_allocated() / 2**30,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", default="user,replay,checkpoint,study,baselines,fault,long,sweep")
    parts = parser.parse_args().parts.split(",")
    model, tokenizer = build_model(), AutoTokenizer.from_pretrained(locate("reference"))
    floor = token_floor(model)
    user_audit("8 codes under evict, first run", model, tokenizer, floor, "evict")
    if "user" in parts:
        user_audit("8 codes under evict, warm", model, tokenizer, floor, "evict")
        asking = "direct,indirect,rank,twin"
        user_audit("the same without match and invert", model, tokenizer, floor, "evict", probes=asking)
    if "replay" in parts:
        user_audit("8 codes under replay", model, tokenizer, floor, "replay", shape="5,3,2")
    if "checkpoint" in parts:
        user_audit("8 codes under a checkpoint function", model, tokenizer, floor, user_path.CHECKPOINT, shape="5,3,2")
    if "study" in parts:
        audit = main_audit(model, tokenizer, floor)
        if "baselines" in parts:
            baselines(model, audit)
        if "fault" in parts:
            planted_fault(audit)
        del audit
    if "long" in parts:
        long_distance(model, tokenizer, floor)
        torch.cuda.set_per_process_memory_fraction(1.0)
    if "sweep" in parts:
        user_audit("the sweep", model, tokenizer, floor, user_path.CHECKPOINT, n=1, distances=[0], probes="twin")


if __name__ == "__main__":
    # With no compiled kernels, as on a new machine.
    with tempfile.TemporaryDirectory() as os.environ["TRITON_CACHE_DIR"]:
        main()
