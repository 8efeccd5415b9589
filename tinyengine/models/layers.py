"""The pieces that the model families share. Tensors are flat: T tokens, and no batch axis."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tinyengine.kernels.interface import Kernels
from tinyengine.models.config import ModelConfig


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


def rope_frequencies(config: ModelConfig) -> Tensor:
    """[head_dim / 2] how far each pair of channels turns from one position to the next."""
    rope, head_dim = config.rope_parameters, config.head_dim
    assert rope is not None
    # float32 whatever the model's dtype, because that is what the checkpoints were trained on.
    exponents = torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim
    frequencies = 1.0 / rope["rope_theta"] ** exponents
    if rope["rope_type"] == "llama3":
        return _stretch_for_long_contexts(frequencies, rope)
    return frequencies


def _stretch_for_long_contexts(frequencies: Tensor, rope: Mapping[str, Any]) -> Tensor:
    """Llama 3 slows down the slow channels, keeps the fast ones, and blends those between."""
    turns = rope["original_max_position_embeddings"] * frequencies / (2 * math.pi)
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    kept = ((turns - low) / (high - low)).clamp(0, 1)
    return kept * frequencies + (1 - kept) * frequencies / rope["factor"]
