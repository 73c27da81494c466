"""Loading a model by bundled name, hub name or folder, onto the device where it is to run."""

from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from typing import Any

import torch
import transformers
from transformers.utils.hub import cached_file, extract_commit_hash

from vestige.backends.transformers.model import weights
from vestige.backends.transformers.model.loaded import LoadedModel
from vestige.backends.transformers.model.memory import room_for_weights
from vestige.core.tokenizer import adapter_base, from_pretrained, loading_errors
from vestige.errors import UnsupportedModelError, VestigeError
from vestige.reference import locate
from vestige.store.settings import AUTO, Settings

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class Checkpoint:
    """A model, or a PEFT adapter on its base model. Creating one reads the configuration and no weights."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        base = adapter_base(settings.model, settings.revision)
        if base and not find_spec("peft"):
            raise VestigeError(f"{settings.model!r} is a PEFT adapter: run `pip install peft`")
        self.is_adapter, self.name = bool(base), base or settings.model
        revision = settings.revision if self.name == settings.model else None
        self.config = from_pretrained(transformers.AutoConfig, self.name, settings, revision=revision)
        self.commit = _commit(settings.model, "adapter_config.json" if base else "config.json", settings.revision)
        """On the hub. The weights are then loaded from that commit, so that it is the one that was audited."""
        self._revision = (self.commit or revision) if self.name == settings.model else None
        self._loader = self._auto_class()
        stored = (getattr(one, "dtype", None) for one in (self.config, self.config.get_text_config()))
        self.stored_dtype = next((dtype for one in stored for dtype in _DTYPES if one == dtype), None)
        self.quantisation = weights.quantisation_of(self.name, self.config)

    def _auto_class(self) -> Any:
        """Some multimodal checkpoints, such as Ministral 3, have no class for text alone. Emu3's finds no weights."""
        if getattr(self.config, "is_encoder_decoder", False):
            raise UnsupportedModelError(f"{self.name!r} is an encoder-decoder model, and vestige audits decoders")
        for_text = [] if self.config.model_type == "emu3" else [transformers.AutoModelForCausalLM]
        for loader in (*for_text, transformers.AutoModelForImageTextToText):
            if type(self.config) in loader._model_mapping or loader.__name__ in getattr(self.config, "auto_map", ()):
                return loader
        raise UnsupportedModelError(f"{self.name!r} is a {self.config.model_type} model, which generates no text")

    def _device(self) -> torch.device:
        name = self.settings.device
        return _usable(name if name != AUTO else "cuda" if torch.cuda.is_available() else "cpu")

    def _dtype(self, device: torch.device, count: int) -> torch.dtype:
        """The checkpoint's own. But on a CPU float32 if it fits: it is faster, and the self-checks are tighter."""
        if self.settings.dtype != AUTO:
            dtype: torch.dtype = getattr(torch, self.settings.dtype)
            return dtype
        if device.type == "cpu" and not self.quantisation and 4 * count < room_for_weights(device) // 2:
            return torch.float32
        return self.stored_dtype or (torch.bfloat16 if self.quantisation else torch.float32)

    def _require_room(self, device: torch.device, dtype: torch.dtype, count: int) -> None:
        # Quantised weights are counted at their smallest, so that no model which fits is refused.
        needed = count // 4 if self.quantisation else count * dtype.itemsize
        if needed > (room := room_for_weights(device)):
            ways = ["--dtype bfloat16"] * (dtype.itemsize > 2) + ["--device-map auto"]
            raise VestigeError(
                f"{self.name!r} needs at least {needed / 2**30:,.1f} GiB for its weights, and {device} has "
                f"{room / 2**30:,.1f} GiB. Try {', '.join(ways)} or a smaller model of the same family"
            )

    def load(self) -> Any:
        settings, device = self.settings, self._device()
        count = weights.parameter_count(self._loader, self.config, settings.trust_remote_code)
        dtype = self._dtype(device, count)
        if not settings.device_map:
            self._require_room(device, dtype, count)
        model, report = from_pretrained(
            self._loader,
            self.name,
            settings,
            revision=self._revision,
            dtype=dtype,
            # With a device map, each weight goes straight to its device. Quantisers would pick a GPU if given none.
            device_map=settings.device_map or {"": device},
            use_safetensors=True,
            output_loading_info=True,
        )
        weights.require_all_used(self.name, report, model.config)
        # An adapter that lies beside a whole model has been loaded with it.
        if self.is_adapter and self.name != settings.model:
            with loading_errors(settings.model):
                pinned = {"revision": self.commit or settings.revision}
                report = model.load_adapter(settings.model, adapter_kwargs=pinned, use_safetensors=True)
            weights.require_all_used(settings.model, vars(report), model.config)
        return model


def _usable(name: str) -> torch.device:
    try:
        torch.zeros(1, device=name).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise VestigeError(f"cannot use the device {name!r}: {str(error).splitlines()[0]}") from error
    return torch.device(name)


def _commit(name: str, file: str, revision: str | None) -> str | None:
    with loading_errors(name):
        commit: str | None = extract_commit_hash(cached_file(locate(name), file, revision=revision), None)
    return commit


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
