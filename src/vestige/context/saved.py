"""A context as one safetensors file: tokens, state and checkpoints as tensors, the rest as metadata."""

import hashlib
import os
import tempfile
from pathlib import Path
from typing import Any
from uuid import UUID

import numpy as np
import torch
from pydantic import BaseModel
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from vestige.context.checkpoints import Checkpoint, Device, wipe
from vestige.context.compose import Composer
from vestige.context.gaps import Gaps
from vestige.context.replay import Replayer
from vestige.context.sampling import Sampling
from vestige.context.segments import Author, FinishReason, Log, Segment, as_tokens
from vestige.context.state import ordinary_tensors
from vestige.core.state import Slot
from vestige.engine.protocol import Engine
from vestige.errors import VestigeError
from vestige.files import parse

FORMAT = "2"
_READABLE = ("1", FORMAT)


class _SavedPiece(BaseModel):
    length: int
    key: UUID | None
    author: Author
    opening: tuple[int, ...]
    private: bool
    role: str | None
    sampling: Sampling | None
    stepped: bool
    finish_reason: FinishReason | None = None
    source_bytes: int | None = None


class Header(BaseModel):
    """Fields with a default are those that format 1 lacks."""

    weights: str
    windows: dict[int, int | None]
    vocabulary: str | None
    transformers: str
    """The version of the engine's library, whichever that is."""
    interval: int
    budget: int
    pieces: list[_SavedPiece]
    checkpoints: list[tuple[int, bool]]
    spacing: int = 1
    host_budget: int | None = None
    spilled: int = 0
    """How many of the oldest checkpoints lie in host memory."""
    thinking: bool = False
    fast_kernels: bool = False
    gaps: tuple[Gaps, ...] = ()
    """Where `erase_text` cut. Earlier files of format 2 lack it too."""

    @property
    def needs_tokenizer(self) -> bool:
        return any(piece.source_bytes or (piece.sampling and piece.sampling.stop_strings) for piece in self.pieces)

    def options(self) -> dict[str, Any]:
        """Those of `Context`."""
        return {
            "thinking": self.thinking,
            "fast_kernels": self.fast_kernels,
            "checkpoint_bytes": self.budget,
            "checkpoint_interval": self.interval,
            "checkpoint_spacing": self.spacing,
            "host_checkpoint_bytes": self.host_budget,
        }


def _canary(engine: Engine) -> Tensor:
    """Logits on fixed tokens: they tell equal weights under other settings apart, whatever their names."""
    ids = [token % engine.info.vocabulary for token in range(3, 51)]
    return engine.extend(engine.empty(), ids, 0)[-1].float().cpu()


def _checksum(header: str, tensors: dict[str, Tensor]) -> str:
    """Safetensors has none, and state that is not that of the tokens would answer wrongly without a sign."""
    hashed = hashlib.sha256(header.encode())
    for name, tensor in sorted(tensors.items()):
        hashed.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        if tensor.numel():
            hashed.update(tensor.flatten().view(torch.uint8).numpy().data)
    return hashed.hexdigest()


def _name(group: str, slot: Slot) -> str:
    return f"{group}/{slot.layer}/{slot.kind}/{slot.part}"


def _piece(segment: Segment) -> _SavedPiece:
    size = None if segment.source is None else len(segment.source)
    return _SavedPiece(length=len(segment.tokens), source_bytes=size, **vars(segment))


def save(replayer: Replayer, composer: Composer, gaps: tuple[Gaps, ...], path: Path) -> None:
    state, segments = replayer.state, replayer.log
    path = path.resolve()  # Replacing a link would leave the erased text in the file behind it.
    header = Header(
        weights=state.engine.fingerprint(),
        windows=state.engine.info.windows,
        vocabulary=composer.vocabulary_digest(),
        transformers=state.engine.version,
        interval=replayer.sizes.interval,
        spacing=replayer.sizes.spacing,
        budget=state.budget.device_bytes,
        host_budget=state.budget.host_bytes,
        thinking=composer.thinking,
        fast_kernels=state.is_fast,
        gaps=gaps,
        pieces=list(map(_piece, segments)),
        spilled=sum(kept.spilled for kept in state.checkpoints),
        checkpoints=[(kept.position, kept.private) for kept in state.checkpoints],
    ).model_dump_json()
    for kept in state.checkpoints:
        kept.wait()
    groups = {"state": (state.tensors(), state.logits)}
    groups |= {f"checkpoint{kept.position}": (kept.tensors, kept.logits) for kept in state.checkpoints}
    copies = {"canary": _canary(state.engine)}
    try:
        copies["tokens"] = torch.from_numpy(np.concatenate([as_tokens(), *(p.tokens for p in segments)]))
        sources = (segment.source for segment in segments if segment.source is not None)
        copies["messages"] = torch.from_numpy(np.concatenate([np.empty(0, np.uint8), *sources]))
        for group, (tensors, logits) in groups.items():
            named = {_name(group, slot): tensor for slot, tensor in tensors.items()}
            for name, tensor in (named | {f"{group}/logits": logits}).items():
                copies[name] = tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
        metadata = {"vestige": FORMAT, "header": header, "checksum": _checksum(header, copies)}
        # The folder is its owner's alone, so the draft is never readable by others.
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder) / "draft"
            save_file(copies, draft, metadata)
            draft.chmod(0o600)
            with draft.open("r+b") as file:
                os.fsync(file.fileno())
            draft.replace(path)
    except (OSError, SafetensorError) as error:
        raise VestigeError(f"cannot write {path}: {error}") from error
    finally:
        wipe(copies.values())


def read(path: Path) -> tuple[Header, dict[str, Tensor]]:
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if "vestige" not in metadata:
                raise VestigeError(f"{path}: not a saved context")
            if metadata["vestige"] not in _READABLE:
                raise VestigeError(f"{path}: in format {metadata['vestige']!r}; this release reads up to {FORMAT}")
            # Copied, so that wiping them cannot touch the mapped file.
            stored = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except (OSError, SafetensorError) as error:
        raise VestigeError(f"cannot read {path}: {error}") from error
    header = metadata.get("header", "")
    if metadata.get("checksum") != _checksum(header, stored):
        wipe(stored.values())
        raise VestigeError(f"{path}: damaged, since its checksum does not match")
    return parse(Header, header, path), stored


def mismatch(header: Header, stored: dict[str, Tensor], engine: Engine, vocabulary: str | None) -> str | None:
    """What the file was saved with, if that is not this model and tokenizer."""
    if header.weights != engine.fingerprint():
        return "another model, or in another dtype"
    if None not in (vocabulary, header.vocabulary) and vocabulary != header.vocabulary:
        return "another tokenizer"
    canary = stored["canary"]
    tolerance = 1e-2 if engine.info.dtype == torch.float32 else 0.1 * float(canary.abs().max())
    # A window is mostly longer than the canary.
    if header.windows != engine.info.windows or not canary.allclose(_canary(engine), rtol=0, atol=tolerance):
        return "another model: the weights are the same, but not the settings"
    return None


@ordinary_tensors
def restore(replayer: Replayer, header: Header, stored: dict[str, Tensor]) -> None:
    """Fill an empty `replayer` with copies of `stored`."""
    state, segments, start, offset = replayer.state, [], 0, 0
    for entry in header.pieces:
        tokens = stored["tokens"][start : start + entry.length].numpy().copy()
        size = entry.source_bytes or 0
        source = stored["messages"][offset : offset + size].numpy().copy() if size else None
        fields = {name: value for name, value in entry if name not in ("length", "source_bytes")}
        segments.append(Segment(tokens, source=source, **fields))
        start, offset = start + entry.length, offset + size
    if header.transformers != state.engine.version:
        # Another release can lay its state out differently, even in the same shapes: read the tokens again.
        replayer.journal = (Log(segments), 0)
        return
    homes = {slot: tensor.device for slot, tensor in state.tensors().items()}

    def group(name: str, device: Device) -> tuple[dict[Slot, Tensor], Tensor]:
        slots = [slot for slot in homes if _name(name, slot) in stored]
        tensors = {slot: stored[_name(name, slot)].to(device or homes[slot], copy=True) for slot in slots}
        return tensors, stored[f"{name}/logits"].to(device or state.engine.info.device, copy=True)

    for index, (position, private) in enumerate(header.checkpoints):
        spilled = index < header.spilled
        held = group(f"checkpoint{position}", "cpu" if spilled else state.budget.device)
        state.checkpoints.append(Checkpoint(position, private, *held, spilled))
    tensors, logits = group("state", None)
    state.adopt(tensors, start, logits)
    replayer.journal = (Log(segments), None)
