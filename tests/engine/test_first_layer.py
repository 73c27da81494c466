"""The shortcut to the first layer's recurrent state, against stock transformers."""

import random

import pytest
import torch
from tiny import build, tiny

from vestige.backends.transformers.batched.first_layer import shortcut_for
from vestige.backends.transformers.batched.model import BatchedModel
from vestige.backends.transformers.model.loaded import LoadedModel


def texts_like(before, after, count=6, seed=0):
    common, rng = random.Random(0).choices(range(3, 128), k=before + after), random.Random(seed)
    return [[*common[:before], *rng.choices(range(3, 128), k=5), *common[before:]] for _ in range(count)]


@torch.no_grad()
def stock_states(model, texts):
    return model(torch.tensor(texts), use_cache=True).past_key_values.layers[0].recurrent_states[0]


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_next"])
@pytest.mark.parametrize(("before", "after"), [(9, 40), (0, 40), (9, 2), (9, 0)])
def test_it_gives_the_stock_models_state_from_a_few_tokens(family, before, after):
    model = tiny(family)
    engine = BatchedModel(LoadedModel(model))
    shortcut, texts = shortcut_for(engine, texts_like(before, after)), texts_like(before, after, seed=1)
    shortcut.together, engine.tokens_read = 4, 0
    torch.testing.assert_close(torch.cat([*shortcut(texts)]), stock_states(model, texts), atol=1e-5, rtol=1e-4)
    assert engine.tokens_read <= 9 * len(texts)


@pytest.mark.parametrize("place", [0, 8, 14, 20, -1])
def test_a_text_that_differs_elsewhere_is_prefilled_whole(place):
    model, texts = tiny("qwen3_5"), texts_like(9, 12, seed=1)
    texts[2][place] = 2
    shortcut = shortcut_for(BatchedModel(LoadedModel(model)), texts_like(9, 12))
    torch.testing.assert_close(torch.cat([*shortcut(texts)]), stock_states(model, texts), atol=1e-5, rtol=1e-4)


def test_it_is_not_used_where_a_tokens_write_depends_on_tokens_far_before_it():
    model = build("qwen3_5")
    model.get_input_embeddings().register_forward_hook(lambda module, args, embedded: embedded.cumsum(1))
    assert shortcut_for(BatchedModel(LoadedModel(model)), texts_like(9, 12)) is None


@pytest.mark.parametrize("family", ["llama", "lfm2", "jamba"])
def test_it_is_not_used_without_a_matrix_of_state_in_the_first_layer(family):
    assert shortcut_for(BatchedModel(LoadedModel(tiny(family))), texts_like(9, 12)) is None
