"""The pieces that the model families share. Tensors are flat: T tokens, and no batch axis."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tinyengine.kernels.interface import Kernels


@dataclass
class Embedding:
    table: Tensor  # [entries, hidden], left in the checkpoint's dtype to save memory
    dtype: torch.dtype

    def __call__(self, ids: Tensor) -> Tensor:
        return self.table.index_select(0, ids).to(self.dtype)


class Linear:
    """x [T, in] -> x @ weight.T + bias [T, out]. `weight` comes in the checkpoint's own dtype."""

    def __init__(
        self, kernels: Kernels, weight: Tensor, bias: Tensor | None, dtype: torch.dtype
    ) -> None:
        self.kernels, self.weight, self.bias = kernels, kernels.pack(weight, dtype), bias

    def __call__(self, x: Tensor) -> Tensor:
        return self.kernels.matmul(x, self.weight, self.bias)


class Head(Linear):
    """The last matmul. Its results, the logits, are float32 even in a half-precision model.

    GPT-2's logits are near -100, where two bfloat16 numbers are 0.5 apart. Rounding to those would
    make many tokens tie, and change a probability by up to a quarter.
    """

    def __init__(self, kernels: Kernels, weight: Tensor, dtype: torch.dtype) -> None:
        if weight.is_cpu:  # there, PyTorch has no matmul from half precision to float32
            dtype = torch.promote_types(dtype, torch.float32)
        super().__init__(kernels, weight, None, dtype)
        self.dtype = dtype

    def __call__(self, x: Tensor) -> Tensor:
        if self.dtype.itemsize == 2:
            return torch.mm(x, self.weight.T, out_dtype=torch.float32)
        return super().__call__(x.to(self.dtype))


@dataclass
class AddNorm:
    """Adds a block's result to the residual stream. Returns the sum, and the next block's input."""

    kernels: Kernels
    weight: Tensor
    bias: Tensor | None  # LayerNorm has one, and RMSNorm has none
    eps: float

    def __call__(self, hidden: Tensor, update: Tensor | None) -> tuple[Tensor, Tensor]:
        return self.kernels.add_norm(hidden, update, self.weight, self.bias, self.eps)
