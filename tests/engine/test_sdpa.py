"""An audit keeps clear of cuDNN's attention, and leaves PyTorch's settings as it found them."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from vestige.backends.transformers.kernels.sdpa import without_cudnn_attention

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
