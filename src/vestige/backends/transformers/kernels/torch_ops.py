"""The gated delta rule in few torch operations, for a CPU. Stock transformers pads every call to 64 tokens."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from vestige.backends.transformers.kernels.delta import DeltaLayer, DeltaState

_CHUNK = 32


def fits(layer: DeltaLayer) -> bool:
    return layer.value_heads % layer.key_heads == 0


def _convolved(mixed: Tensor, weight: Tensor, last_inputs: Tensor, lengths: Tensor | None) -> tuple[Tensor, Tensor]:
    """The output after SiLU, and the new last inputs. Channels stay innermost, which spares two transposes."""
    tokens, taps = mixed.shape[1], weight.T.contiguous().float()
    padded = torch.cat([last_inputs.transpose(1, 2), mixed], 1)
    output = padded[:, 1 : 1 + tokens] * taps[0]
    for tap in range(1, len(taps)):
        output.addcmul_(padded[:, 1 + tap : 1 + tap + tokens], taps[tap])
    kept = padded[:, tokens:]
    if lengths is not None:
        sequence, tap_offsets = (torch.arange(count, device=mixed.device) for count in (len(mixed), len(taps)))
        kept = padded[sequence[:, None], lengths[:, None] + tap_offsets]
    return functional.silu(output, inplace=True), kept.transpose(1, 2)


def _one_token(query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor, memory: Tensor) -> Tensor:
    memory.mul_(log_decay.exp()[..., None])
    memory.addcmul_(key.mT, (value - key @ memory).mul_(beta[..., None]))
    return query @ memory


def _in_chunks(
    query: Tensor | None, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor, memory: Tensor
) -> Tensor:
    """Arguments are [chunks, sequences, tokens, ...]. Only the last loop goes through the chunks in turn.

    Without `query`, only `memory` is brought up to date.
    """
    size = key.shape[2]
    total = log_decay.cumsum(2)
    causal = torch.ones(size, size, dtype=torch.bool, device=key.device).tril()
    between = (total[..., None] - total[..., None, :]).masked_fill_(~causal, -80).clamp_(min=-80).exp_().mul_(causal)
    transposed = key.mT.contiguous()
    # Each token's write corrects for the earlier ones in its chunk: a triangular system.
    system = (key @ transposed).mul_(between).mul_(beta[..., None])
    inverse = torch.linalg.solve_triangular(system, torch.diag_embed(beta), upper=False, unitriangular=True)
    from_start = total.clamp(min=-80).exp_()[..., None]
    if query is not None:
        attention, query = (query @ transposed).mul_(between), query * from_start
    to_end = transposed.mul_(between[:, :, -1, None, :])
    key = key * from_start

    output = torch.empty_like(value)
    for chunk in range(len(key)):
        written = inverse[chunk] @ torch.baddbmm(value[chunk], key[chunk], memory, alpha=-1)
        if query is not None:
            torch.bmm(query[chunk], memory, out=output[chunk]).baddbmm_(attention[chunk], written)
        memory.mul_(from_start[chunk, :, -1:]).baddbmm_(to_end[chunk], written)
    return output


def gated_delta(mixed: Tensor, decay: Tensor, strength: Tensor, layer: DeltaLayer, state: DeltaState) -> Tensor:
    """As `plain_gated_delta`."""
    (batch, tokens, _), heads, sequences = mixed.shape, layer.value_heads, state.sequences
    index, lengths = (one if one is None else one.to(mixed.device) for one in (sequences.index, sequences.lengths))
    conv, memory = (one if index is None else one.index_select(0, index) for one in (state.conv, state.recurrent))
    memory = memory.to(torch.float32, copy=index is None and not sequences.writes)
    activated, last_inputs = _convolved(mixed, layer.conv_weight, conv, lengths)

    both, value = activated.split([2 * layer.key_heads * layer.key_size, heads * layer.value_size], 2)
    both = both.unflatten(2, (-1, layer.key_size))
    scale = torch.linalg.vector_norm(both, dim=3, keepdim=True).square_().add_(1e-6).rsqrt_()
    scale[:, :, : layer.key_heads] *= layer.key_size**-0.5
    query, key = both.mul_(scale).chunk(2, 2)
    if heads != layer.key_heads:
        query, key = (one.repeat_interleave(heads // layer.key_heads, 2) for one in (query, key))
    log_decay = functional.softplus(decay.float() + layer.time_bias).mul_(-layer.log_rate.float().exp())
    beta = strength.float().sigmoid()
    if lengths is not None:
        is_real = (torch.arange(tokens, device=mixed.device) < lengths[:, None])[..., None]
        log_decay, beta = log_decay * is_real, beta * is_real

    chunks = math.ceil(tokens / _CHUNK)
    size = math.ceil(tokens / chunks)

    def chunked(tensor: Tensor) -> Tensor:
        """Zeros pad the end: they neither decay the state nor write to it."""
        if chunks * size > tokens:
            tensor = functional.pad(tensor, (0, 0) * (tensor.ndim - 2) + (0, chunks * size - tokens))
        by_head: Tensor = tensor.unflatten(1, (chunks, size)).transpose(0, 1).transpose(2, 3)
        return by_head.reshape(chunks, batch * heads, size, *tensor.shape[3:]).contiguous()

    key, value, log_decay, beta = map(chunked, (key, value.unflatten(2, (heads, -1)), log_decay, beta))
    flat = memory.view(batch * heads, layer.key_size, layer.value_size)
    if tokens == 1:
        output = _one_token(chunked(query)[0], key[0], value[0], log_decay[0], beta[0], flat)
    else:
        output = _in_chunks(chunked(query) if state.needs_output else None, key, value, log_decay, beta, flat)

    for held, new in ((state.conv, last_inputs), (state.recurrent, memory)) if sequences.writes else ():
        if index is not None:
            held.index_copy_(0, index, new.to(held.dtype))
        elif new is not held:
            held.copy_(new)
    if not state.needs_output:
        return output
    by_token: Tensor = output.view(chunks, batch, heads, size, -1).permute(1, 0, 3, 2, 4).flatten(1, 2)
    return by_token[:, :tokens].to(mixed.dtype)
