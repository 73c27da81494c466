"""A sequence of llama.cpp's as a value. Many exist at once, and take turns in one live context."""

import threading
import weakref
from typing import Any

import llama_cpp as llama
import torch
from torch import Tensor

from vestige.backends.llama_cpp.library import LiveContext, Model
from vestige.backends.llama_cpp.state_format import learn
from vestige.core.state import Slot
from vestige.errors import VestigeError

SEQUENCES = 4
"""Sequence 0 is the one under test, and the others are for a redaction's own use."""
BYTES = Slot(0, "bytes")
_SAMPLE = [3, 4, 5]


class SharedContext:
    """The live context, its state's format if that is known, and whose turn it is."""

    def __init__(self, model: Model, options: Any) -> None:
        options.n_seq_max, options.kv_unified, options.embeddings = SEQUENCES, True, False
        self.live, self.lock = LiveContext(model, options), threading.RLock()
        self.empty_size = len(self.live.save(0))
        self.live.read(0, _SAMPLE, 0, every=False)
        self.format = learn(self.live.save(0), _SAMPLE, self.live.log, llama.llama_model_n_swa(model.pointer))
        self.holder: weakref.ref[Sequence] | None = None

    def vacate(self) -> LiveContext:
        """Empty, and with its buffers zeroed."""
        if self.holder and (holder := self.holder()):
            holder.put_away()
        self.holder = None
        self.live.clear()
        return self.live


class Sequence:
    """A redaction's `request.cache`. `copy.deepcopy` gives a checkpoint of it.

    At any time it is in the live context, or is put away as `state_bytes`, or is being edited as tensors.
    """

    seq_id = 0

    def __init__(self, shared: SharedContext, tensors: dict[Slot, Tensor] | None = None, position: int = 0) -> None:
        self._shared, self._tensors, self._position, self._is_lent = shared, tensors, position, False
        self.state_bytes: dict[int, bytes] = {}
        """By sequence id."""

    @property
    def context(self) -> Any:
        """The live `llama_context`, holding this sequence. Ask again after each of `request`'s helpers."""
        live = self.load()
        self._is_lent = True
        return live.pointer

    @property
    def memory(self) -> Any:
        """For the `llama_memory_*` calls."""
        return llama.llama_get_memory(self.context)

    @property
    def next_position(self) -> int:
        return self._shared.live.next_position(0) if self._is_live else self._position

    @property
    def _is_live(self) -> bool:
        return self._shared.holder is not None and self._shared.holder() is self

    def _saved(self) -> dict[int, bytes]:
        live, known = self._shared.live, self._shared.format
        if self._tensors is not None:
            if not self._position:
                return self.state_bytes
            own = known.state(self._tensors, self._position) if known else self._tensors[BYTES].numpy().tobytes()
            return self.state_bytes | {0: own}
        if not self._is_live:
            return self.state_bytes
        # By its size, since a hybrid's sequence has no last position once one of its two parts is empty.
        sizes = [llama.llama_state_seq_get_size(live.pointer, seq) for seq in range(SEQUENCES)]
        held = [seq for seq, size in enumerate(sizes) if size > self._shared.empty_size]
        if self._is_lent and llama.llama_memory_can_shift(live.memory):
            # A shift rotates the keys only at the next decode, and a save before that has the old ones.
            if (spare := max({*range(SEQUENCES)} - {*held}, default=None)) is None:
                raise VestigeError(f"all {SEQUENCES} sequences are in use: leave one empty, to apply shifts with")
            live.read(spare, _SAMPLE[:1], 0, every=False)
            llama.llama_memory_seq_rm(live.memory, spare, -1, -1)
        return {seq: live.save(seq) for seq in held}

    def put_away(self) -> None:
        """Into `state_bytes`."""
        self.state_bytes, self._position = self._saved(), self.next_position
        if self._is_live:
            self._shared.holder = None
        self._tensors, self._is_lent = None, False

    def load(self) -> LiveContext:
        if not self._is_live:
            saved, live = self._saved(), self._shared.vacate()
            for seq, state in saved.items():
                live.restore(seq, state)
            # A sequence that is dropped while it is live may hold what was just erased.
            self._shared.holder = weakref.ref(self, lambda dropped: live.clear())
            self._tensors, self.state_bytes = None, {}
        return self._shared.live

    def tensors(self) -> dict[Slot, Tensor]:
        if self._tensors is not None:
            return dict(self._tensors)
        state, known = self._saved().get(0), self._shared.format
        if not known:
            return {BYTES: torch.tensor(bytearray(state or b""), dtype=torch.uint8)[None]}
        return known.tensors(state) if state else {slot: tensor.clone() for slot, tensor in known.blank.items()}

    def edited(self, position: int | None = None) -> dict[Slot, Tensor]:
        """Its tensors. What is done to them, and the `position`, count from the next call on."""
        if self._tensors is None:
            self.put_away()
            self._tensors = self.tensors()
            self.state_bytes = {seq: state for seq, state in self.state_bytes.items() if seq}
        self._position = self._position if position is None else position
        return self._tensors

    def __deepcopy__(self, memo: dict[int, Any]) -> "Sequence":
        with self._shared.lock:
            tensors = self._tensors and {slot: tensor.clone() for slot, tensor in self._tensors.items()}
            copy = Sequence(self._shared, tensors, self.next_position)
            copy.state_bytes = dict(self.state_bytes if tensors else self._saved())
        return copy
