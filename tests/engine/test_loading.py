"""Tiny checkpoints, saved in the layouts of real ones."""

import copy
import json
import re
import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny import CONFIGS, build, bundled_tokenizer, saved, started_from
from transformers import AutoConfig, AutoModelForImageTextToText

import vestige
from vestige.auditing import run
from vestige.auditing.cluster import shares
from vestige.backends.transformers.model import loading
from vestige.backends.transformers.model.loaded import LoadedModel, context_limit
from vestige.core.tokenizer import load_tokenizer
from vestige.errors import VestigeError
from vestige.store.settings import Settings
from vestige.study.study import make_study

VOCABULARY = len(bundled_tokenizer())


def checkpoint(family="llama", change_weights=None, dtype=torch.float32, **config):
    folder = Path(saved(build(family, VOCABULARY, num_hidden_layers=4).to(dtype), "model"))
    if change_weights:
        save_file(change_weights(load_file(folder / "model.safetensors")), folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))
    return str(folder)


def load(folder, **options):
    return loading.Checkpoint(make_study(None, {"model": folder, **options})).load()


def adding(*names):
    return lambda weights: weights | {name: torch.ones(2) for name in names}


def in_fp8(pattern):
    """As ModelOpt exports: each matrix divided by a scale that is stored beside it."""

    def quantise(weights):
        for name in [name for name in weights if re.search(pattern, name)]:
            scale = weights[name].abs().max() / 448
            weights[name] = (weights[name] / scale).to(torch.float8_e4m3fn)
            weights |= {f"{name}_scale": scale, name.replace(".weight", ".input_scale"): torch.tensor(1.0)}
        return weights

    return quantise


@pytest.mark.parametrize(
    ("family", "pattern", "config"),
    [
        ("llama", r"_proj\.weight", {}),
        ("llama", r"_proj\.weight", {"quantization_config": {"quant_method": "modelopt", "quant_algo": "FP8"}}),
        ("qwen3_next", r"experts\.\d+\.\w+\.weight", {}),
    ],
)
def test_weights_whose_scales_would_be_ignored_are_refused(family, pattern, config):
    with pytest.raises(VestigeError, match="is quantised .* unquantised checkpoint"):
        load(checkpoint(family, in_fp8(pattern), **config))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"change_weights": adding("model.layers.0.self_attn.q_proj.bias")}, "would not use.*q_proj.bias"),
        (
            {"change_weights": lambda weights: {k: v for k, v in weights.items() if "3.mlp.up" not in k}},
            "lacks.*up_proj",
        ),
        ({"num_hidden_layers": 3}, r"would not use.*layers\.3"),
        ({"num_hidden_layers": 2, "num_nextn_predict_layers": 1}, r"would not use.*layers\.3"),
        ({"quantization_config": {"bits": 4, "group_size": 64}}, "--backend mlx"),
    ],
)
def test_a_checkpoint_that_does_not_match_its_model_is_refused(changes, message):
    with pytest.raises(VestigeError, match=message):
        load(checkpoint(**changes))


def test_towers_and_draft_heads_may_go_unused():
    extras = adding("model.visual.blocks.0.attn.qkv.weight_scale", "vision_model.class_embedding", "mtp.fc.weight")
    model = load(checkpoint(change_weights=extras, num_hidden_layers=3, num_nextn_predict_layers=1))
    assert len(model.model.layers) == 3


def multimodal(model_type, text, vision, **options):
    config = AutoConfig.for_model(
        model_type, text_config=text | {"vocab_size": VOCABULARY}, vision_config=vision, **options
    )
    return AutoModelForImageTextToText.from_config(config).eval()


TOWER = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 28,
    "patch_size": 14,
}


@pytest.mark.parametrize(
    ("model_type", "text", "vision"),
    [
        ("qwen3_5", CONFIGS["qwen3_5"], CONFIGS["qwen3_5_mm"]["vision_config"]),
        ("gemma3", CONFIGS["gemma3"], TOWER),
        (
            "llama4",
            CONFIGS["llama4"],
            TOWER | {"vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16},
        ),
        ("mistral3", CONFIGS["llama"] | {"model_type": "mistral"}, TOWER | {"model_type": "pixtral"}),
    ],
)
def test_a_multimodal_checkpoint_loads_as_the_same_text_model(model_type, text, vision):
    whole, ids = multimodal(model_type, text, vision), torch.tensor([[5, 6, 7]])
    backend, setup = started_from(saved(whole, "model"))
    torch.testing.assert_close(backend.loaded.model(input_ids=ids).logits, whole(input_ids=ids).logits)
    assert all(check.passed for check in setup.gates if check.name != "carry")  # Stock weights forget at once.


def test_only_control_tokens_may_lack_an_embedding():
    tokenizer, model = copy.deepcopy(bundled_tokenizer()), build("gemma3", VOCABULARY)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<image_soft_token>"]})
    result = vestige.audit(
        model=saved(model, "model", tokenizer), payloads="label", n=2, distances=0, probes="twin", max_context=64
    )
    assert result.summary.findings.gone == "no"
    tokenizer.add_tokens(["ordinary word"])
    with pytest.raises(VestigeError, match="belongs to another model"):
        started_from(saved(model, "model", tokenizer))


def test_a_folder_with_no_tokenizer_is_refused():
    build("gemma3").save_pretrained("model")
    with pytest.raises(VestigeError, match="tokenizer"):
        load_tokenizer(Settings(model="./model"))


def test_the_commit_of_a_hub_model_is_recorded(tmp_path, monkeypatch):
    commit, repository = "0123456789" * 4, tmp_path / "hub" / "models--maker--tiny"
    shutil.copytree(checkpoint(), repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert started_from("maker/tiny")[1].revision == commit


@pytest.mark.parametrize(
    ("options", "earlier", "expected"),
    [
        ({"model": "maker/model"}, None, ("auto", "auto")),
        ({"model": "maker/model", "device": "cuda"}, None, ("cuda", "auto")),
        ({"model": "maker/model"}, {"device": "auto", "dtype": "auto"}, ("auto", "auto")),
        ({"model": "maker/model"}, {"model": "maker/model"}, ("cpu", "float32")),
        ({"model": "maker/model", "device": "cuda"}, {"device": "cuda", "dtype": "bfloat16"}, ("cuda", "bfloat16")),
        ({"model": "carrier"}, None, ("cpu", "float32")),
    ],
)
def test_only_new_studies_of_users_models_choose_device_and_dtype(options, earlier, expected):
    study = make_study(None, options | {"probes": "twin"}, earlier)
    assert (study.device, study.dtype) == expected


def test_a_cpu_takes_float32_if_it_fits_and_a_model_that_cannot_fit_is_refused_unread(monkeypatch):
    folder = checkpoint(dtype=torch.float16)
    count = load(folder, device="cpu").num_parameters()
    for room, dtype in ((9 * count, torch.float32), (2 * count, torch.float16)):
        monkeypatch.setattr(loading, "room_for_weights", lambda device, room=room: room)
        assert load(folder, device="cpu").dtype == dtype
    (Path(folder) / "model.safetensors").unlink()
    with pytest.raises(VestigeError, match="needs at least .* --dtype bfloat16, --device-map auto"):
        load(folder, device="cpu", dtype="float32")


def test_a_gpu_is_taken_and_gets_the_weights_directly_in_their_own_dtype(monkeypatch):
    folder, real, asked = checkpoint(dtype=torch.bfloat16), loading.from_pretrained, {}

    def on_the_cpu_instead(loader, name, settings, **options):
        asked.update(options)
        return real(loader, name, settings, **{key: one for key, one in options.items() if key != "device_map"})

    study = loading.Checkpoint(make_study(None, {"model": folder}))
    monkeypatch.setattr(loading, "from_pretrained", on_the_cpu_instead)
    monkeypatch.setattr(loading, "room_for_weights", lambda device: 2**40)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(loading, "_usable", torch.device)
    assert study.load().dtype == torch.bfloat16
    assert asked["device_map"] == {"": torch.device("cuda")}


@pytest.mark.skipif(bool(find_spec("bitsandbytes")), reason="needs a machine without bitsandbytes")
def test_a_checkpoint_whose_quantiser_is_not_installed_says_what_to_install():
    with pytest.raises(VestigeError, match=r"^[^\n]*pip install[^\n]*bitsandbytes[^\n]*$"):
        load(checkpoint(quantization_config={"quant_method": "bitsandbytes", "load_in_8bit": True}))


@pytest.mark.skipif(torch.backends.mps.is_available(), reason="needs a machine without that device")
def test_a_missing_device_is_one_line():
    with pytest.raises(VestigeError, match=r"^cannot use the device 'mps': [^\n]*$"):
        load(checkpoint(), device="mps")


def test_an_adapter_without_peft_says_what_to_install(monkeypatch):
    Path("adapter").mkdir()
    Path("adapter/adapter_config.json").write_text(json.dumps({"base_model_name_or_path": checkpoint()}))
    monkeypatch.setattr(loading, "find_spec", lambda name: None)
    with pytest.raises(VestigeError, match="pip install peft"):
        started_from("./adapter")


def test_llama4_is_audited_only_below_the_length_from_which_it_scales_queries():
    assert context_limit(build("llama4").config) == 8191


def test_a_name_in_the_place_of_a_model_is_refused():
    with pytest.raises(VestigeError, match="expected a loaded transformers model, not str"):
        LoadedModel("carrier")


def test_a_long_run_is_announced(monkeypatch, capsys):
    settings = {"model": checkpoint(), "payloads": "label", "n": 2, "distances": 0, "probes": "rank"}
    vestige.audit(**settings)
    assert "Roughly" not in capsys.readouterr().err
    monkeypatch.setattr(run, "_LONG_RUN_SECONDS", 1e-9)
    vestige.audit(**settings)
    assert re.search(r"Roughly \d+ min for 2 items", capsys.readouterr().err)


GPU_NODE, HEAD = {"CPU": 16, "GPU": 4}, {"CPU": 2}


@pytest.mark.parametrize(
    ("nodes", "options", "expected"),
    [
        ([GPU_NODE] * 2, {"device_map": "auto", "workers": 1}, (1, 16, 4)),
        ([GPU_NODE] * 3, {"device_map": "auto", "workers": 4}, (4, 8, 2)),
        ([HEAD, GPU_NODE, GPU_NODE], {"device_map": "auto"}, (2, 16, 4)),
        ([HEAD, GPU_NODE], {"device": "auto"}, (4, 4, 1)),
        ([{"CPU": 8}] * 2, {"device": "auto", "workers": 3}, (3, 4, 0)),
    ],
)
def test_every_ray_worker_fits_on_one_node(nodes, options, expected):
    assert shares(nodes, Settings(**options)) == expected


def test_more_ray_workers_than_gpus_are_refused():
    with pytest.raises(VestigeError, match="5 workers need as many GPUs, and Ray has 4"):
        shares([GPU_NODE], Settings(device="cuda", workers=5))
