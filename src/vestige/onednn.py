"""Float32 matrix products on x86 through oneDNN. PyTorch uses MKL, which is about half as fast on AMD."""

from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

_FEWEST_PRODUCTS = 2**21
"""Below this, oneDNN's overhead for a call outweighs its gain."""


def _product(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    product: Tensor = torch.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, "none", [], "")
    return product


@cache
def _works() -> bool:
    """The operator is private to PyTorch, so a release may drop or change it."""
    generator, shapes = torch.Generator().manual_seed(0), ((2, 7, 40), (24, 40), (24,))
    inputs, weight, bias = (torch.randn(one, generator=generator, dtype=torch.float32, device="cpu") for one in shapes)
    try:
        return torch.allclose(_product(inputs, weight, bias), functional.linear(inputs, weight, bias), atol=1e-4)
    except Exception:
        return False


def takes(tensor: Tensor) -> bool:
    """Quantised weights are subclasses, with a product of their own."""
    is_plain = type(tensor) in (Tensor, torch.nn.Parameter)
    return (
        is_plain and tensor.is_cpu and tensor.dtype == torch.float32 and torch.backends.mkl.is_available() and _works()
    )


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As `functional.linear`, without gradients."""
    is_worth_it = inputs.numel() * len(weight) >= _FEWEST_PRODUCTS and takes(inputs) and takes(weight)
    return _product(inputs, weight, bias) if is_worth_it else functional.linear(inputs, weight, bias)
