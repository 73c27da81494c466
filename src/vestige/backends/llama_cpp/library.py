"""llama.cpp's model and context, with its failures turned into errors that quote its log."""

import ctypes
import re
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import llama_cpp as llama
import numpy as np
from numpy.typing import NDArray

from vestige.errors import VestigeError

Logits = NDArray[np.float32]
_ROPE_SECTIONS = 4
"""M-RoPE reads this many positions for each embedding."""
_callbacks = [llama._logger.llama_log_callback]


@contextmanager
def logged() -> Iterator[list[str]]:
    """The library's log goes to a list for a while, and then to the binding's logger again."""
    lines: list[str] = []
    callback = llama.llama_log_callback(lambda level, text, data: lines.append(text.decode(errors="replace")))
    _callbacks.append(callback)
    llama.llama_log_set(callback, None)
    try:
        yield lines
    finally:
        # Calls nest where the garbage collector frees a context in the middle of one.
        _callbacks.remove(callback)
        llama.llama_log_set(_callbacks[-1], None)


def _failure(what: str, log: list[str]) -> VestigeError:
    causes = [line.strip() for line in log if re.search("error|fail|invalid|inconsistent", line, re.I)]
    return VestigeError(f"llama.cpp {what}: {' '.join((causes or log[-1:] or ['it gave no reason'])[0].split()):.400}")


class Model:
    """`owner` is the binding's object that frees `pointer`, if there is one."""

    def __init__(self, pointer: Any, owner: object = None) -> None:
        self.pointer, self._owner, self.vocab = pointer, owner, llama.llama_model_get_vocab(pointer)
        self.vocabulary: int = llama.llama_vocab_n_tokens(self.vocab)
        if owner is None:
            weakref.finalize(self, llama.llama_model_free, pointer).atexit = False

    @classmethod
    def load(cls, path: str, *, on_gpu: bool = False, vocab_only: bool = False) -> Self:
        if not Path(path).is_file():
            raise VestigeError(f"there is no file {path!r}: the llama.cpp backend takes --model FILE.gguf")
        options = llama.llama_model_default_params()
        options.n_gpu_layers, options.vocab_only = 999 * on_gpu, vocab_only
        with logged() as log:
            llama.llama_backend_init()
            pointer = llama.llama_model_load_from_file(str(path).encode(), options)
        if not pointer:
            raise _failure(f"cannot load {path!r}", log)
        return cls(pointer)

    def metadata(self, key: str) -> str:
        size = llama.llama_model_meta_val_str(self.pointer, key.encode(), ctypes.create_string_buffer(1), 1)
        buffer = ctypes.create_string_buffer(max(0, size) + 1)
        llama.llama_model_meta_val_str(self.pointer, key.encode(), buffer, len(buffer))
        return buffer.value.decode(errors="replace")


def _free_context(pointer: Any, model: Model) -> None:
    """The model is an argument, so that it is freed after the context."""
    with logged():
        llama.llama_free(pointer)


class LiveContext:
    """A `llama_context`, and the memory that its sequences share."""

    def __init__(self, model: Model, options: Any) -> None:
        with logged() as self.log:
            self.pointer = llama.llama_init_from_model(model.pointer, options)
        if not self.pointer:
            raise _failure(f"cannot make a context of {options.n_ctx:,} tokens", self.log)
        weakref.finalize(self, _free_context, self.pointer, model).atexit = False
        self.model, self.memory = model, llama.llama_get_memory(self.pointer)
        if not self.memory:
            raise VestigeError("this model keeps no cache in llama.cpp: it is not a causal language model")

    def clear(self) -> None:
        """Every sequence, and the buffers too."""
        llama.llama_memory_clear(self.memory, True)

    def next_position(self, seq: int) -> int:
        return int(llama.llama_memory_seq_pos_max(self.memory, seq)) + 1

    def save(self, seq: int, *, only_recurrent: bool = False) -> bytes:
        flags = llama.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY * only_recurrent
        size = llama.llama_state_seq_get_size_ext(self.pointer, seq, flags)
        buffer = (ctypes.c_uint8 * size)()
        with logged() as log:
            if llama.llama_state_seq_get_data_ext(self.pointer, buffer, size, seq, flags) != size:
                raise _failure("cannot save a sequence", log)
        return bytes(buffer)

    def restore(self, seq: int, state: bytes, *, only_recurrent: bool = False) -> None:
        flags = llama.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY * only_recurrent
        source = ctypes.cast(ctypes.c_char_p(state), ctypes.POINTER(ctypes.c_uint8))
        with logged() as log:
            if not llama.llama_state_seq_set_data_ext(self.pointer, source, len(state), seq, flags):
                raise _failure("cannot restore a sequence", log)

    def decode(self, entries: Sequence[tuple[int, int, int, bool]], *, as_nan: bool = False) -> Logits:
        """One `llama_decode` of (sequence, token, position, wants logits). `as_nan` feeds NaN in the tokens' place."""
        count, width = len(entries), llama.llama_model_n_embd_inp(self.model.pointer) * as_nan
        batch = llama.llama_batch_init(count * _ROPE_SECTIONS, width, 1)
        try:
            batch.n_tokens = count
            for index, (seq, token, position, has_logits) in enumerate(entries):
                batch.n_seq_id[index], batch.seq_id[index][0] = 1, seq
                batch.pos[index], batch.logits[index] = position, has_logits
                if not as_nan:
                    batch.token[index] = token
            if as_nan:
                positions = np.ctypeslib.as_array(batch.pos, (_ROPE_SECTIONS, count))
                positions[1:] = positions[0]
                np.ctypeslib.as_array(batch.embd, (count, width)).fill(np.nan)
            with logged() as log:
                if llama.llama_decode(self.pointer, batch):
                    raise _failure("cannot decode", log)
        finally:
            llama.llama_batch_free(batch)
        rows = [llama.llama_get_logits_ith(self.pointer, index) for index, entry in enumerate(entries) if entry[3]]
        found = [np.ctypeslib.as_array(row, (self.model.vocabulary,)) for row in rows]
        return np.array(found, np.float32).reshape(len(found), self.model.vocabulary)

    def read(self, seq: int, tokens: Sequence[int], position: int, *, every: bool, as_nan: bool = False) -> Logits:
        """In calls that fit the batch. The logits after the last token, or after `every` one."""
        last, size = len(tokens) - 1, llama.llama_n_batch(self.pointer)
        entries = [(seq, token, position + at, every or at == last) for at, token in enumerate(tokens)]
        return np.concatenate([self.decode(entries[at : at + size], as_nan=as_nan) for at in range(0, last + 1, size)])
