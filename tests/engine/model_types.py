"""What becomes of a tiny checkpoint of one model type. `benchmarks/models.py` asks that of them all."""

import re

import torch
from batched_arms import check_arms, check_greedy_answers, check_request_helpers, with_runner
from model_table import PASSED, REFUSED
from safetensors.torch import save_file
from shrinking import tiny_config
from tiny import bundled_tokenizer, remembering, saved, started_from
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import vestige
from vestige.errors import VestigeError

CAUSAL_TYPES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
_QUICK = {"payloads": "label", "n": 1, "distances": 0, "probes": "twin", "shape": "3,5,20", "progress": False}


def checkpoint_of(model_type, folder):
    """With its towers, if the type has any."""
    config = tiny_config(model_type, len(bundled_tokenizer()))
    if config.is_encoder_decoder:
        return saved(config, folder)
    is_multimodal = type(config) in AutoModelForImageTextToText._model_mapping
    try:
        model = remembering(config, loader=AutoModelForImageTextToText if is_multimodal else AutoModelForCausalLM)
    except ImportError:  # A tower from another package. The audit must then name that package.
        saved(config, folder)
        save_file({}, folder / "model.safetensors")
        return str(folder)
    # Gates and biases often start at 0, which would hide that they are ignored. Dory's `sqk` scales channels after
    # RoPE, and must stay uniform for positions to be relative, as the contract's `evict-shift` takes them to be.
    for name, weight in model.named_parameters():
        if weight.ndim < 2 and not name.endswith(("A_log", "sqk")):
            weight.data += 0.1 * torch.randn_like(weight) * weight.where(weight != 0, 1)
    return saved(model, folder)


def _state_of(loaded):
    layout = loaded.layout
    has = {
        "KV entries": layout.attention_layers,
        "conv state": any(slot.kind == "conv" for slot in layout.linear),
        "recurrent state": any(slot.kind == "recurrent" for slot in layout.linear),
        "indexer keys": layout.indexers,
    }
    return ", ".join(filter(has.get, has)) + "; fed one token a call" * loaded.stepwise


def outcome_of(model_type, folder):
    """Raises unless the type is refused at the start, or else passes the contract and two audits."""
    path = checkpoint_of(model_type, folder / "model")
    try:
        backend, setup = started_from(path)
    except VestigeError as error:
        return REFUSED + re.sub(r"^\w+[A-Z]\w* ", "it ", str(error).replace(repr(path), "it")).split(". ")[0]
    if failed := [check.name for check in setup.gates if not check.passed]:
        return f"{REFUSED}self-checks fail: {', '.join(failed)}"

    engine = with_runner(backend.batched)
    check_arms(engine)
    check_greedy_answers(engine)
    check_request_helpers(engine)

    def findings(redaction, out):
        found = vestige.audit(model=path, redaction=redaction, out=folder / out, **_QUICK).summary.findings
        return found.gone, found.intact

    assert findings("replay", "right") == ("yes", "yes")
    assert findings(lambda request: None, "wrong") == ("no", "no")
    return PASSED + _state_of(backend.loaded)
