"""Loading a model by bundled name, hub name or folder."""

from importlib.metadata import PackageNotFoundError, version
from typing import Any

import torch
import transformers

from vestige.engine.host import Host
from vestige.errors import VestigeError
from vestige.reference import locate
from vestige.study.study import Study


def _load(loader: Any, name: str, study: Study, **options: Any) -> Any:
    transformers.logging.set_verbosity_error()
    source = locate(name)
    if source != name:
        transformers.logging.disable_progress_bar()
    try:
        return loader.from_pretrained(source, trust_remote_code=study.trust_remote_code, **options)
    except Exception as error:  # The hub, safetensors and tokenizers each raise kinds of their own.
        raise VestigeError(f"cannot load {name!r}: {error}") from error


def load_tokenizer(study: Study) -> Any:
    revision = None if study.tokenizer else study.revision
    return _load(transformers.AutoTokenizer, study.tokenizer or study.model, study, revision=revision)


def load_config(study: Study) -> Any:
    return _load(transformers.AutoConfig, study.model, study, revision=study.revision).get_text_config()


def load_model(study: Study) -> Any:
    try:
        device = torch.device(study.device)
        torch.zeros(1, device=device).cpu()
    except (RuntimeError, AssertionError) as error:
        raise VestigeError(f"cannot use the device {study.device!r}: {error}") from error
    model, report = _load(
        transformers.AutoModelForCausalLM,
        study.model,
        study,
        revision=study.revision,
        dtype=getattr(torch, study.dtype),
        device_map=study.device_map,
        use_safetensors=True,
        output_loading_info=True,
    )
    if report["missing_keys"]:
        raise VestigeError(f"{study.model!r} lacks weights, such as {min(report['missing_keys'])}")
    return model if study.device_map else model.to(device)


def kernels(host: Host) -> dict[str, str]:
    """What decides the last bits of a result."""
    cuda = host.device.type == "cuda"
    found = {
        "device": torch.cuda.get_device_name(host.device) if cuda else host.device.type,
        "attention": str(host.config._attn_implementation),
        "linear": "one token a call" if host.stepwise else "many tokens a call",
    }
    for package in ("fla-core", "causal-conv1d", "mamba-ssm") if cuda else ():
        try:
            found[package] = version(package)
        except PackageNotFoundError:
            continue
    return found
