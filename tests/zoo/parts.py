"""What the zoo's redactions are built from."""

import copy
import inspect

import torch
from transformers import DynamicCache


def split(request):
    ids, span = request.input_ids[0].tolist(), request.span
    return ids[: span.start], ids[span.start : span.stop], ids[span.stop :]


def kept(request, spans=None):
    """The tokens outside the spans, however many there are."""
    tokens = request.input_ids[0].tolist()
    for span in reversed(request.spans if spans is None else spans):
        del tokens[span.start : span.stop]
    return tokens


def afresh(request, *runs):
    """Start from an empty cache, and prefill each run in a call of its own."""
    request.cache, request.next_position = DynamicCache(config=request.model.config), 0
    for run in runs:
        request.read(run)


def prepared(prepare):
    def attach(redact):
        redact.prepare = prepare
        return redact

    return attach


checkpointed = prepared(lambda request: copy.deepcopy(request.cache))


def rewind(request):
    """Go back to the checkpoint. Returns the tokens after the span."""
    request.cache, request.next_position = request.saved, request.span.start
    return split(request)[2]


def chunks(tokens, size):
    return [tokens[at : at + size] for at in range(0, len(tokens), size)]


def forward(request, cache, tokens, start):
    """Call the model itself, as code that knows nothing of vestige does."""
    parameters = inspect.signature(request.model.forward).parameters
    name = next(name for name in ("cache", "past_key_values", "cache_params") if name in parameters)
    ids = torch.tensor([tokens], device=request.input_ids.device)
    positions = start + torch.arange(len(tokens), device=ids.device)[None]
    given = {"position_ids": positions} if "position_ids" in parameters else {}
    return request.model(input_ids=ids, use_cache=True, **{name: cache}, **given)[name]


def linear_copy(request):
    return {layer: copy.deepcopy(request.linear_state(layer)) for layer in request.linear_layers}


def restore_linear(request, saved, kinds=("conv", "recurrent")):
    for layer, tensors in saved.items():
        for name in tensors.keys() & kinds:
            request.linear_state(layer)[name].copy_(tensors[name])


def cut_kv(request, count):
    for layer in request.attention_layers:
        request.set_kv(layer, *(tensor[:, :, :count].clone() for tensor in request.kv(layer)))


def redactions_in(module):
    own = inspect.getmembers(module, inspect.isfunction)
    return {name: one for name, one in own if one.__module__ == module.__name__ and not name.startswith("_")}
