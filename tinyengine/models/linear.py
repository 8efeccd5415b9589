"""The matrix product, where a decode step spends most of its time."""

import torch
import torch.nn.functional as F
from torch import Tensor


class Linear:
    """x [T, in] -> x @ weight.T + bias [T, out], computed in `dtype`.

    `weight` [out, in] and `bias` [out] arrive on their device, in the checkpoint's own dtype.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        self.weight = weight.to(dtype)
        self.bias = None if bias is None else bias.to(dtype)

    def __call__(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)
