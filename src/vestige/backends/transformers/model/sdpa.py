"""Which of PyTorch's attention kernels run."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """cuDNN plans for each new shape, which takes longer than a whole forward call, and few shapes here recur.

    PyTorch then picks as it does on a card older than the H100. A caller who has ruled that out keeps cuDNN.
    """
    cuda = torch.backends.cuda
    was_on = cuda.cudnn_sdp_enabled()
    cuda.enable_cudnn_sdp(was_on and not cuda.math_sdp_enabled())
    try:
        yield
    finally:
        cuda.enable_cudnn_sdp(was_on)
