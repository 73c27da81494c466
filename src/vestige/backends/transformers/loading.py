"""Loading a model by bundled name, hub name or folder."""

from importlib.metadata import PackageNotFoundError, version
from typing import Any

import torch
import transformers

from vestige.backends.transformers.model import LoadedModel
from vestige.core.tokenizer import from_pretrained
from vestige.errors import VestigeError
from vestige.store.settings import Settings


def load_config(settings: Settings) -> Any:
    return from_pretrained(
        transformers.AutoConfig, settings.model, settings, revision=settings.revision
    ).get_text_config()


def load_model(settings: Settings) -> Any:
    try:
        device = torch.device(settings.device)
        torch.zeros(1, device=device).cpu()
    except (RuntimeError, AssertionError) as error:
        raise VestigeError(f"cannot use the device {settings.device!r}: {error}") from error
    model, report = from_pretrained(
        transformers.AutoModelForCausalLM,
        settings.model,
        settings,
        revision=settings.revision,
        dtype=getattr(torch, settings.dtype),
        device_map=settings.device_map,
        use_safetensors=True,
        output_loading_info=True,
    )
    if report["missing_keys"]:
        raise VestigeError(f"{settings.model!r} lacks weights, such as {min(report['missing_keys'])}")
    return model if settings.device_map else model.to(device)


def kernels(loaded: LoadedModel) -> dict[str, str]:
    """What decides the last bits of a result."""
    cuda = loaded.device.type == "cuda"
    found = {
        "device": torch.cuda.get_device_name(loaded.device) if cuda else loaded.device.type,
        "attention": str(loaded.config._attn_implementation),
        "linear": "one token a call" if loaded.stepwise else "many tokens a call",
    }
    for package in ("fla-core", "causal-conv1d", "mamba-ssm") if cuda else ():
        try:
            found[package] = version(package)
        except PackageNotFoundError:
            continue
    return found
