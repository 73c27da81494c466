"""What the tests of `Context` compare it with: stock transformers, and whole storages."""

import torch

from vestige import Context
from vestige.backends.transformers.model.cache import tensors_of
from vestige.engine.storage import whole_storage


def context_of(model, *parts, private=(), **options):
    """A context that has appended `parts`, those whose index is in `private` marked, and their handles."""
    context = Context(model, **options)
    return context, [context.append(part, private=index in private) for index, part in enumerate(parts)]


@torch.no_grad()
def stock_logits(model, ids):
    """After each token, from one call with no cache."""
    return model(input_ids=torch.tensor([ids]), use_cache=False).logits[0]


def assert_matches_stock(context, model, ids):
    assert context.ids == ids
    torch.testing.assert_close(context.logits, stock_logits(model, ids)[-1], rtol=0, atol=1e-3)


def bits(context):
    """Its token ids, and the bytes of its logits and state."""
    tensors = {"logits": context.logits, **tensors_of(context.cache)}
    return context.ids, {
        name: (tensor.shape, tensor.contiguous().view(torch.uint8).numpy().tobytes())
        for name, tensor in tensors.items()
    }


def is_wiped(tensor):
    return not whole_storage(tensor).any()


def buffers(context):
    """Every tensor that it holds now: live state, logits and checkpoints."""
    state = context._state
    return [*tensors_of(state.cache).values(), state.logits, *(t for c in state.checkpoints for t in c.held)]
