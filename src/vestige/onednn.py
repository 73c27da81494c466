"""Float32 matrix products on x86 through oneDNN. PyTorch uses MKL, which runs at half the speed or less on AMD."""

import torch
from torch import Tensor
from torch.nn import functional

_FEWEST_PRODUCTS = 2**21
"""Below this, oneDNN's overhead for a call outweighs its gain."""
_IS_THERE = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()


def takes(tensor: Tensor) -> bool:
    """Quantised weights are subclasses, with a product of their own."""
    is_plain = type(tensor) in (Tensor, torch.nn.Parameter)
    return _IS_THERE and is_plain and tensor.is_cpu and tensor.dtype == torch.float32


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As `functional.linear`, without gradients."""
    if inputs.numel() * len(weight) < _FEWEST_PRODUCTS or not (takes(inputs) and takes(weight)):
        return functional.linear(inputs, weight, bias)
    product: Tensor = torch.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, "none", [], "")
    return product
