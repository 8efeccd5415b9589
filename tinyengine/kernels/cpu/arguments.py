"""A kernel checks no bounds, so its launcher checks the tensors."""

import torch
from torch import Tensor

NOTHING = torch.empty(0, device="cpu", dtype=torch.float32)  # stands in for an absent vector


def checked(x: Tensor, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """`x`, copied only if its last axis is not contiguous."""
    if x.shape != shape or x.dtype != dtype:
        raise ValueError(f"expected {dtype} of shape {shape}, not {x.dtype} of {tuple(x.shape)}")
    return x if x.stride(-1) == 1 else x.contiguous()


def optional(x: Tensor | None, size: int) -> Tensor:
    return NOTHING if x is None else checked(x, size)
