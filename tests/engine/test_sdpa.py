"""An audit keeps clear of cuDNN's attention, and leaves PyTorch's settings as it found them."""

import pytest
import torch
from tiny import build
from torch.nn.attention import SDPBackend, sdpa_kernel

from vestige.backends.transformers.model.loaded import LoadedModel
from vestige.backends.transformers.model.sdpa import without_cudnn_attention

is_on = torch.backends.cuda.cudnn_sdp_enabled


def test_the_setting_comes_back_after_an_error():
    torch.backends.cuda.enable_cudnn_sdp(True)  # Other tests leave their runners open.
    with pytest.raises(KeyError, match="False"), without_cudnn_attention():
        raise KeyError(is_on())
    assert is_on()


@pytest.mark.parametrize(("backend", "expected"), [(SDPBackend.CUDNN_ATTENTION, True), (SDPBackend.MATH, False)])
def test_a_callers_own_choice_stands(backend, expected):
    with sdpa_kernel(backend):
        with without_cudnn_attention():
            assert is_on() == expected
        assert is_on() == expected


def test_the_trial_calls_on_a_new_model_do_not_plan_for_cudnn():
    model, seen = build("qwen3_5", 64), []
    torch.backends.cuda.enable_cudnn_sdp(True)
    model.get_input_embeddings().register_forward_hook(lambda *_: seen.append(is_on()))
    LoadedModel(model)
    assert seen and not any(seen)
    assert is_on()
