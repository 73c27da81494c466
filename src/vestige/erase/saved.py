"""A context as one safetensors file: tokens, state and checkpoints as tensors, the rest as metadata."""

import os
import tempfile
from pathlib import Path
from typing import Literal, cast
from uuid import UUID

import numpy as np
import torch
from pydantic import BaseModel, Field
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from vestige.engine.cache import Slot, new_cache, tensors_of
from vestige.engine.host import Host
from vestige.erase.log import Piece, Sampling
from vestige.erase.replay import Replayer
from vestige.erase.tape import Checkpoint, wipe
from vestige.errors import VestigeError
from vestige.files import parse


class _SavedPiece(BaseModel):
    length: int = Field(ge=0)
    key: UUID | None
    private: bool
    role: str | None
    sampling: Sampling | None
    stepped: bool


class Header(BaseModel):
    format: Literal[1]
    weights: str
    vocabulary: str | None
    interval: int = Field(ge=1)
    budget: int = Field(ge=0)
    pieces: list[_SavedPiece]
    checkpoints: list[tuple[int, bool]]


def _canary(host: Host) -> Tensor:
    """Logits on fixed tokens: they tell equal weights under different settings apart, whatever those are named."""
    return (
        host.feed([token % host.vocabulary for token in range(3, 51)], 0, new_cache(host.model))[-1]
        .float()
        .cpu()
    )


def _name(group: str, slot: Slot) -> str:
    return f"{group}/{slot.layer}/{slot.kind}/{slot.part}"


def save(replayer: Replayer, vocabulary: str | None, path: Path) -> None:
    tape, pieces = replayer.tape, replayer.pieces
    header = Header(
        format=1,
        weights=tape.host.fingerprint(),
        vocabulary=vocabulary,
        interval=replayer.interval,
        budget=tape.budget,
        pieces=[_SavedPiece(length=len(piece.tokens), **vars(piece)) for piece in pieces],
        checkpoints=[(kept.position, kept.private) for kept in tape.checkpoints],
    )
    groups = {"state": (tensors_of(tape.cache), tape.logits)}
    groups |= {f"checkpoint{kept.position}": (kept.tensors, kept.logits) for kept in tape.checkpoints}
    tokens = np.concatenate([np.empty(0, np.int64), *(piece.tokens for piece in pieces)])
    copies = {"tokens": torch.from_numpy(tokens), "canary": _canary(tape.host)}
    for group, (tensors, logits) in groups.items():
        named = {_name(group, slot): tensor for slot, tensor in tensors.items()} | {f"{group}/logits": logits}
        copies |= {
            name: t.to("cpu", copy=True, memory_format=torch.contiguous_format) for name, t in named.items()
        }
    try:
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder) / "draft"
            save_file(copies, draft, {"vestige": header.model_dump_json()})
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
            header = (file.metadata() or {}).get("vestige")
            if header is None:
                raise VestigeError(f"{path}: not a saved context")
            # Copied, so that wiping them cannot touch the mapped file.
            return parse(Header, header, path), {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except (OSError, SafetensorError) as error:
        raise VestigeError(f"cannot read {path}: {error}") from error


def restore(replayer: Replayer, vocabulary: str | None, header: Header, stored: dict[str, Tensor]) -> None:
    """Fill an empty `replayer`. Mutates `stored`."""
    tape, host = replayer.tape, replayer.tape.host
    lengths = [piece.length for piece in header.pieces]
    if header.weights != host.fingerprint():
        raise VestigeError("it was saved with another model, or in another dtype")
    if None not in (vocabulary, header.vocabulary) and vocabulary != header.vocabulary:
        raise VestigeError("it was saved with another tokenizer")
    if not {"tokens", "canary"} <= stored.keys() or stored["tokens"].shape != (sum(lengths),):
        raise VestigeError("its tokens are damaged")
    tolerance = 1e-2 if host.dtype == torch.float32 else 0.1 * float(stored["canary"].abs().max())
    if not torch.allclose(stored["canary"], _canary(host), rtol=0, atol=tolerance):
        raise VestigeError("it was saved with another model: the weights are the same, but not the settings")
    pieces = [
        Piece(tokens.numpy().copy(), saved.key, saved.private, saved.role, saved.sampling, saved.stepped)
        for saved, tokens in zip(
            header.pieces, stored["tokens"].split(lengths) if lengths else (), strict=True
        )
    ]
    blank = host.layout.blank()

    def fits(slot: Slot) -> bool:
        found, sample = stored.get(_name("state", slot)), blank[slot]
        axes = range(sample.ndim) if slot.is_linear else (0, 1, 3)
        same_rank = found is not None and (found.dtype, found.ndim) == (sample.dtype, sample.ndim)
        return same_rank and all(cast(Tensor, found).shape[axis] == sample.shape[axis] for axis in axes)

    def group(name: str, device: torch.device | str | None) -> tuple[dict[Slot, Tensor], Tensor]:
        slots = [slot for slot in blank if _name(name, slot) in stored]
        tensors = {
            slot: stored[_name(name, slot)].to(device or blank[slot].device, copy=True) for slot in slots
        }
        return tensors, stored[f"{name}/logits"].to(device or host.device, copy=True)

    # Where another transformers release lays its state out differently, the tokens are read again.
    if usable := all(map(fits, blank)):
        for position, private in header.checkpoints:
            tape.checkpoints.append(
                Checkpoint(position, private, *group(f"checkpoint{position}", tape.device))
            )
        tensors, logits = group("state", None)
        tape.adopt(tensors, sum(lengths), logits)
    replayer.journal = (pieces, None if usable else 0)
    wipe(stored.values())
