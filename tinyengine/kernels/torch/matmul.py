"""The matmul, and the form of the weights that it takes."""

import torch
import torch.nn.functional as F
from torch import Tensor


def pack(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """A checkpoint's matrix [out, in], in the form that `matmul` wants."""
    return weight.to(dtype).contiguous()


def matmul(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """x [T, in] -> x @ weight.T + bias [T, out]"""
    return F.linear(x, weight, bias)
