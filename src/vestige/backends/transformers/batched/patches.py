"""Finds a redaction that works by changing how the model attends, and not by changing the cache."""

from contextlib import suppress

import torch
from torch import Tensor

from vestige.backends.transformers.batched import calls
from vestige.backends.transformers.batched.state import NEVER, State
from vestige.backends.transformers.kernels.fusion import Fusion
from vestige.backends.transformers.model.cache import Cache
from vestige.backends.transformers.model.loaded import LoadedModel
from vestige.errors import UnsupportedModelError

_PROBE_TOKENS = 5
_LEAST_CHANGE = 1e-3
"""Relative to the size of the logits. In fewer bits, `_ROUNDING_STEPS` of the dtype."""
_ROUNDING_STEPS = 16


def _stock_logits(loaded: LoadedModel, left: Cache, state: State, ids: list[int]) -> Tensor:
    """On a plain copy of the cache, so that quantising new entries is no change, with what was added to it."""
    plain = loaded.layout.assemble(state.export(0, loaded.layout), state.next_positions[0])
    for added_to, own in zip((plain, *plain.layers), (left, *left.layers), strict=False):
        vars(added_to).update(
            {name: value for name, value in vars(own).items() if not hasattr(added_to, name) and name[0] != "_"}
        )
    return loaded.feed(ids, state.next_positions[0], plain, every=True)


def attention_is_patched(loaded: LoadedModel, left: Cache, state: State, text: list[int]) -> bool:
    """Whether the model, as it now is, reads the cache that a redaction `left` otherwise than the engine would."""
    is_ragged = len({kv.width for layer, kv in state.kv.items() if not loaded.layout.windows[layer]}) > 1
    if not state.kv or is_ragged or any((kv.positions == NEVER).any() for kv in state.kv.values()):
        return False  # Stock transformers has one mask for all layers, and cannot read such a cache at all.
    if any(
        state.kv[layer].width < min(state.next_positions[0], (loaded.layout.windows[layer] or 0) - 1)
        for layer in loaded.layout.chunked
    ):
        return False  # It would place the chunks by the count of entries, and the engine by position.
    ids, expected = text[: 1 if loaded.stepwise else _PROBE_TOKENS], None
    with suppress(RuntimeError, IndexError):  # A cache that stock code cannot read is the engine's to judge.
        expected = _stock_logits(loaded, left, state, ids).float()
    if expected is None:
        return False
    tokens = torch.tensor([[ids]], device=loaded.device)
    try:
        found = calls.branch(Fusion(loaded), state, tokens.new_zeros(1), tokens, share=False)[0, 0].float()
    except (TypeError, AttributeError, UnsupportedModelError):
        return True  # A hook edits or supplies the attention mask, where the engine gives none.
    # The median token, since rounding can send one to another expert.
    change = ((found - expected).norm(dim=1) / (expected - expected.mean(1, keepdim=True)).norm(dim=1)).median()
    return bool(change > max(_LEAST_CHANGE, _ROUNDING_STEPS * loaded.epsilon))
