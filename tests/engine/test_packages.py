"""Checkpoints and caches made by the real packages. `make test-engines` installs them."""

import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
import transformers
from batched_arms import engine_for, failed_self_checks
from faults import FAULTS
from safetensors.torch import load_file, save_file
from tiny import build, bundled_tokenizer, saved, started_from

import vestige
from vestige.errors import VestigeError
from vestige.reference import locate

pytestmark = pytest.mark.engines
QUICK = {"payloads": "label", "n": 2, "distances": 0, "probes": "twin", "shape": (5, 3, 2), "progress": False}
IDS = torch.tensor([[5, 6, 7, 8]])


def quantised(config, dtype, name="carrier"):
    load = transformers.AutoModelForCausalLM.from_pretrained
    return load(locate(name), quantization_config=config, dtype=dtype, device_map="cpu")


def assert_tells_replay_from_evict(**options):
    assert vestige.audit(redaction="replay", **options, **QUICK).verdict == "erased"
    assert vestige.audit(redaction="evict", **options, **QUICK).summary.findings.gone == "no"


@pytest.mark.parametrize(
    ("bits", "dtype"),
    [
        pytest.param(8, torch.float32, marks=pytest.mark.exhaustive),
        pytest.param(8, torch.bfloat16, marks=pytest.mark.exhaustive),
        (4, torch.bfloat16),
    ],
)
def test_bitsandbytes(bits, dtype):
    functional = pytest.importorskip("bitsandbytes.functional")
    # On a CPU with AVX512-BF16, bitsandbytes runs no 4-bit layer whose width is not a multiple of 32.
    skipped = ["in_proj_a", "in_proj_b", "lm_head"] if bits == 4 and functional.has_avx512bf16() else None
    config = transformers.BitsAndBytesConfig(**{f"load_in_{bits}bit": True}, llm_int8_skip_modules=skipped)
    model = quantised(config, dtype)
    assert_tells_replay_from_evict(model=saved(model, "model"))


def test_in_8_bits_the_self_checks_pass_until_a_fault_is_planted():
    pytest.importorskip("bitsandbytes")
    config = transformers.BitsAndBytesConfig(load_in_8bit=True)
    engine = engine_for(quantised(config, torch.bfloat16, saved(build("qwen3_5_moe"), "model")))
    assert failed_self_checks(engine) == []
    for name in ("recurrent state lost", "the mask misses one token", "eviction misses one token"):
        with FAULTS[name]():
            assert failed_self_checks(engine), name


def test_torchao():
    config = pytest.importorskip("torchao.quantization").Int8WeightOnlyConfig(version=2)
    model = quantised(transformers.TorchAoConfig(config), torch.bfloat16)
    assert_tells_replay_from_evict(model=saved(model, "model"))


def adapted():
    peft = pytest.importorskip("peft")
    base = transformers.AutoModelForCausalLM.from_pretrained(saved(build("qwen3_5", len(bundled_tokenizer())), "base"))
    return peft.get_peft_model(base, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)).eval()


def test_a_peft_adapter_is_audited_with_its_base_as_a_folder_or_loaded():
    model = adapted()
    model.save_pretrained("adapter")
    torch.testing.assert_close(started_from("./adapter")[0].loaded.model(IDS).logits, model(IDS).logits)
    assert_tells_replay_from_evict(model=model)


def test_an_adapter_whose_weights_fit_no_module_is_refused():
    adapted().save_pretrained("adapter")
    weights = load_file("adapter/adapter_model.safetensors")
    save_file(
        {name.replace(".layers.", ".decoder."): one for name, one in weights.items()},
        "adapter/adapter_model.safetensors",
    )
    with pytest.raises(VestigeError, match="lacks weights.*lora"):
        started_from("./adapter")


def test_a_prompt_tuning_adapter_is_refused():
    peft = pytest.importorskip("peft")
    base = transformers.AutoModelForCausalLM.from_pretrained(saved(build("llama", len(bundled_tokenizer())), "base"))
    model = peft.get_peft_model(base, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    model.save_pretrained("adapter")
    for given in (model, "./adapter"):
        with pytest.raises(VestigeError, match="(?i)prompt"):
            vestige.audit(model=given, **QUICK)


def test_a_cache_quantised_by_hqq_is_gone_only_without_the_span():
    pytest.importorskip("hqq")

    def refill(request, keeps_span):
        ids, span = request.input_ids[0].tolist(), request.span
        request.cache = transformers.QuantizedCache("hqq", request.model.config, nbits=8, q_group_size=8)
        request.next_position = 0
        request.read(ids if keeps_span else ids[: span.start] + ids[span.stop :])

    model = saved(build("llama", len(bundled_tokenizer())), "model")
    for keeps_span, gone in ((False, "yes"), (True, "no")):
        result = vestige.audit(model=model, redaction=lambda request, kept=keeps_span: refill(request, kept), **QUICK)
        assert result.summary.findings.gone == gone


PRESSED = """
import runpy, torch
runpy.run_path({patch!r})["patch_attention_functions"]()

def drop(request):
    request.drop_rows(request.span)

def mask(request):
    heads = request.model.config.num_key_value_heads
    at = torch.cartesian_prod(torch.tensor([0]), torch.arange(heads), torch.tensor(request.span)).unbind(1)
    for layer in request.model.model.layers:
        layer.self_attn.masked_key_indices = at
"""


@pytest.mark.parametrize(
    ("function", "status", "said"), [("drop", 0, ""), ("mask", 2, "changes how the model attends")]
)
def test_kvpress(function, status, said):
    """Its patch alone, as importing the package applies it, and in a process of its own."""
    if not (spec := find_spec("kvpress")):
        pytest.skip("needs kvpress")
    Path("pressed.py").write_text(PRESSED.format(patch=str(Path(spec.origin).parent / "attention_patch.py")))
    model = saved(build("llama", len(bundled_tokenizer())), "model")
    options = f"--redaction pressed.py:{function} --payloads label --n 2 --distances 0 --probes twin --max-context 64"
    done = subprocess.run(
        [sys.executable, "-m", "vestige", "audit", "--model", model, *options.split()], capture_output=True, text=True
    )
    assert (done.returncode, said in " ".join(done.stderr.split())) == (status, True), done.stderr
