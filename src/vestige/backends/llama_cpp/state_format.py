"""Splits the bytes of `llama_state_seq_get_data` into tensors, and joins them again. It knows versions 2 and 4.

The bytes are a header; a section for each KV cache (a model with sliding windows has two); and a section of
recurrent state. They name neither their version nor their layers, so the format is learned from a sample.
"""

import re
import struct
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import product
from typing import Any, Literal

import gguf
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from vestige.core.state import Slot
from vestige.errors import VestigeError

_TYPES = gguf.GGMLQuantizationType
_PLAIN: dict[int, Any] = {_TYPES.F32: np.float32, _TYPES.F16: np.float16}
_PACKED = (_TYPES.BF16, _TYPES.Q8_0, _TYPES.Q4_0)
"""Unpacking and packing these gives the same bytes back."""
_HEADER_BYTES = 8
_NO_TOKEN = -1


class _Reader:
    def __init__(self, state: bytes) -> None:
        self.state, self.at = state, _HEADER_BYTES

    def take(self, kinds: str) -> tuple[int, ...]:
        found = struct.unpack_from(f"<{kinds}", self.state, self.at)
        self.at += struct.calcsize(f"<{kinds}")
        return found

    def array(self, dtype: Any, *shape: int) -> NDArray[Any]:
        found = np.frombuffer(self.state, dtype, int(np.prod(shape)), self.at).reshape(shape)
        self.at += found.nbytes
        return found

    def rows(self, count: int, *, transposed: bool = False) -> tuple[int, NDArray[Any]]:
        """Their ggml type, and [count, width] numbers."""
        if transposed:
            kind, _, width = self.take("iII")
            return kind, self.array(_PLAIN[kind], width, count).T
        kind, size = self.take("iQ")
        raw = self.array(np.uint8, count, size)
        if kind in _PACKED:
            return kind, gguf.dequantize(raw, _TYPES(kind))
        return kind, raw.view(_PLAIN[kind]) if size else np.empty((count, 0), _PLAIN[kind])


def _rows(kind: int, rows: NDArray[Any], *, transposed: bool = False) -> Iterator[bytes]:
    stored = gguf.quantize(rows.astype(np.float32), _TYPES(kind)) if kind in _PACKED else rows.astype(_PLAIN[kind])
    if transposed:
        yield from (struct.pack("<iII", kind, stored.itemsize, rows.shape[1]), stored.T.tobytes())
    else:
        yield from (struct.pack("<iQ", kind, stored[0].nbytes), stored.tobytes())


def _slots(layers: list[int], *kinds: Literal["keys", "values", "conv", "recurrent"]) -> list[Slot]:
    return [Slot(layer, kind) for kind in kinds for layer in layers]


@dataclass
class StateFormat:
    caches: list[list[int]]
    """The layers of each KV cache."""
    recurrent: list[int]
    window: int
    """Of the second KV cache."""
    cell_extras: int
    """Numbers beside a cell's position: M-RoPE's two, and in version 4 the token too."""
    data_header: int
    """Numbers before a KV cache's tensors."""
    constants: dict[object, Any] = field(default_factory=dict)
    """What every state of this context has alike: headers, and each tensor's type."""
    blank: dict[Slot, Tensor] = field(default_factory=dict)

    @property
    def windows(self) -> dict[int, int | None]:
        found = {layer: self.window if at else None for at, layers in enumerate(self.caches) for layer in layers}
        return dict(sorted(found.items()))

    def _note(self, key: object, value: object) -> None:
        if self.constants.setdefault(key, value) != value:
            raise ValueError(f"{key} is {value}, and was {self.constants[key]}")

    def _read_cache(self, reader: _Reader, index: int) -> Iterator[tuple[Slot, NDArray[Any]]]:
        streams, count = reader.take("II")
        self._note("streams", streams)
        if not count:
            return
        positions = reader.array(np.int32, count, 3 + self.cell_extras)[:, 0]
        self._note(index, header := reader.take("I" * self.data_header))
        # Cells come in the order of memory. Those that have left a window are not read by the next token.
        order = np.argsort(positions, kind="stable")
        order = order[positions[order] > positions.max() + 1 - self.window] if index else order
        for slot in _slots(self.caches[index], "keys", "values"):
            kind, rows = reader.rows(count, transposed=bool(header[0]) and slot.kind == "values")
            self._note(slot, (kind, rows.shape[1]))
            yield slot, rows[order][None, None]

    def _read_recurrent(self, reader: _Reader) -> Iterator[tuple[Slot, NDArray[Any]]]:
        (count,) = reader.take("I")
        reader.take("iI" * min(count, 1))
        self._note("recurrent", reader.take("II"))
        for slot in _slots(self.recurrent, "conv", "recurrent"):
            kind, rows = reader.rows(count)
            self._note(slot, (kind, rows.shape[1]))
            if rows.size:
                yield slot, rows.reshape(1, 1, self.constants[slot][1]).copy()

    def tensors(self, state: bytes) -> dict[Slot, Tensor]:
        """Each has one head, as wide as all of a layer's. Raises `VestigeError` unless every byte is accounted for."""
        reader = _Reader(state)
        try:
            self._note("magic", state[:4])
            found = [pair for index in range(len(self.caches)) for pair in self._read_cache(reader, index)]
            found += self._read_recurrent(reader) if self.recurrent else ()
            if reader.at != len(state):
                raise ValueError("bytes are left over")
        except (ValueError, KeyError, OverflowError, struct.error) as error:
            raise VestigeError(f"llama.cpp's state is not in the format that it had at first: {error}") from error
        blank = {slot: tensor.clone() for slot, tensor in self.blank.items()}
        return blank | {slot: torch.from_numpy(array) for slot, array in found}

    def _write_cache(self, index: int, tensors: dict[Slot, Tensor], position: int) -> Iterator[bytes]:
        slots = _slots(self.caches[index], "keys", "values")
        count, *others = {tensors[slot].shape[2] for slot in slots}
        if others or count > position:
            raise VestigeError("llama.cpp's layers share their cells: each needs the same entries, one to a position")
        yield struct.pack("<II", self.constants["streams"], count)
        if not count:
            return
        # Keys carry their rotation. The positions only order the cells, and must run up to the next token's.
        places = np.arange(position - count, position)
        cells = np.broadcast_arrays(places, 1, *(places, places, _NO_TOKEN)[: self.cell_extras], 0)
        header = self.constants[index]
        yield from (np.stack(cells, 1).astype(np.int32).tobytes(), struct.pack(f"<{len(header)}I", *header))
        for slot in slots:
            transposed = bool(header[0]) and slot.kind == "values"
            yield from _rows(self.constants[slot][0], tensors[slot][0, 0].numpy(), transposed=transposed)

    def state(self, tensors: dict[Slot, Tensor], position: int) -> bytes:
        """Of sequence 0, which has read at least one token."""
        parts = [self.constants["magic"], bytes(4)]
        for index in range(len(self.caches)):
            parts += self._write_cache(index, tensors, position)
        if self.recurrent:
            parts.append(struct.pack("<IiIII", 1, position - 1, 0, *self.constants["recurrent"]))
        for slot in _slots(self.recurrent, "conv", "recurrent"):
            rows = tensors[slot].reshape(1, -1).numpy() if slot in tensors else np.empty((1, 0))
            parts += _rows(self.constants[slot][0], rows)
        return b"".join(parts)


def _layers_in(log: list[str]) -> tuple[list[list[int]], list[int]]:
    """A new context logs each layer that it makes memory for, and then that memory's size."""
    caches: list[list[int]] = [[]]
    recurrent: list[int] = []
    for line in log:
        if found := re.match(r"(llama_kv_cache|llama_memory_recurrent)[:,] layer +(\d+): dev", line):
            (caches[-1] if found[1] == "llama_kv_cache" else recurrent).append(int(found[2]))
        elif line.startswith("llama_kv_cache: size"):
            caches.append([])
    return caches[:-1], recurrent


def learn(sample: bytes, tokens: list[int], log: list[str], window: int) -> StateFormat | None:
    """From the state of sequence 0 after `tokens`. None unless some known format gives those very bytes back."""
    caches, recurrent = _layers_in(log)
    if not all(caches) or len(caches) > 1 + bool(window):
        return None
    for cell_extras, data_header in product((0, 2, 3), (2, 4)):
        known = StateFormat(caches, recurrent, window, cell_extras, data_header)
        with suppress(VestigeError):
            tensors = known.tensors(sample)
            again = np.frombuffer(known.state(tensors, len(tokens)), np.int32 if len(sample) % 4 == 0 else np.uint8)
            original = np.frombuffer(sample, again.dtype)
            # Version 4 notes the token in an M-RoPE cell, where no model of that kind reads it.
            if tensors and again.shape == original.shape and set(original[again != original]) <= {*tokens}:
                for slot, tensor in sorted(tensors.items()):
                    known.blank[slot] = torch.zeros_like(tensor[:, :, :0] if slot.is_kv else tensor)
                return known
    return None
