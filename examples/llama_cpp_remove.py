"""Two redactions in llama.cpp's own calls. On a hybrid model the first leaks, and the second erases.

vestige audit --model FILE.gguf --redaction examples/llama_cpp_remove.py:remove
vestige audit --model FILE.gguf --redaction examples/llama_cpp_remove.py:restore --require erased
"""

import ctypes

import llama_cpp as llama

RECURRENT_ONLY = llama.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY


def remove(request):
    for span in request.spans:
        llama.llama_memory_seq_rm(request.cache.memory, request.cache.seq_id, span.start, span.stop)


def prepare(request):
    context, seq = request.cache.context, request.cache.seq_id
    checkpoint = (ctypes.c_uint8 * llama.llama_state_seq_get_size_ext(context, seq, RECURRENT_ONLY))()
    llama.llama_state_seq_get_data_ext(context, checkpoint, len(checkpoint), seq, RECURRENT_ONLY)
    return checkpoint


def restore(request):
    context, memory, seq = request.cache.context, request.cache.memory, request.cache.seq_id
    start, tokens = request.spans[0].start, request.input_ids[0].tolist()
    for span in reversed(request.spans):
        del tokens[span.start : span.stop]
    if start:
        llama.llama_state_seq_set_data_ext(context, request.saved, len(request.saved), seq, RECURRENT_ONLY)
        if not llama.llama_memory_seq_rm(memory, seq, start, -1):
            raise RuntimeError("llama.cpp refused to cut the KV cache")
    else:
        # A new sequence starts from the old state times zero, which keeps its signs, unless the buffers are cleared.
        llama.llama_memory_clear(memory, True)
    request.read(tokens[start:])


remove.prepare = None
