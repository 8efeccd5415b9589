"""The pieces that the model families share. Tensors are flat: T tokens, and no batch axis."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_new": partial(F.gelu, approximate="tanh"),
    "gelu_pytorch_tanh": partial(F.gelu, approximate="tanh"),
}


@dataclass
class Embedding:
    table: Tensor  # [entries, hidden], left in the checkpoint's dtype to save memory
    dtype: torch.dtype

    def __call__(self, ids: Tensor) -> Tensor:
        return self.table.index_select(0, ids).to(self.dtype)


@dataclass
class RMSNorm:
    weight: Tensor
    eps: float

    def __call__(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.weight.shape, self.weight, self.eps)


@dataclass
class LayerNorm:
    weight: Tensor
    bias: Tensor
    eps: float

    def __call__(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, self.weight.shape, self.weight, self.bias, self.eps)


class RotaryEmbedding:
    """Turns each pair of channels (i, i + head_dim / 2) by an angle that grows with position."""

    def __init__(self, rope: Mapping[str, Any], head_dim: int, device: torch.device) -> None:
        # float32 whatever the model's dtype, because that is what the checkpoints were trained on.
        exponents = torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim
        frequencies = 1.0 / rope["rope_theta"] ** exponents
        if rope["rope_type"] == "llama3":
            frequencies = _stretch_for_long_contexts(frequencies, rope)
        self.frequencies = frequencies.to(device)

    def at(self, positions: Tensor, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
        """A function that rotates [T, heads, head_dim], for all layers of one pass to share."""
        angles = positions[:, None, None] * self.frequencies  # [T, 1, head_dim / 2]
        cos, sin = angles.cos().to(dtype), angles.sin().to(dtype)
        cos, sin = torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)
        half = len(self.frequencies)
        return lambda x: torch.addcmul(x * cos, x.roll(half, -1), sin)


def _stretch_for_long_contexts(frequencies: Tensor, rope: Mapping[str, Any]) -> Tensor:
    """Llama 3 slows down the slow channels, keeps the fast ones, and blends those between."""
    turns = rope["original_max_position_embeddings"] * frequencies / (2 * math.pi)
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    kept = ((turns - low) / (high - low)).clamp(0, 1)
    return kept * frequencies + (1 - kept) * frequencies / rope["factor"]
