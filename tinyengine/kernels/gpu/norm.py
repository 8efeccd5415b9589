"""The residual add and the norm. A row stays in registers from one to the other."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tinyengine.kernels.gpu.triton_op import launch, op
from tinyengine.utils.tensors import next_power_of_two


@op()
def add_norm(
    hidden: Tensor, update: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    hidden, update = hidden.contiguous(), update if update is None else update.contiguous()
    total, normed = torch.empty_like(hidden), torch.empty_like(hidden)
    num_tokens, width = hidden.shape
    tile = next_power_of_two(width)
    warps = min(max(tile // 512, 4), 16)  # a wide row needs the registers of more threads
    arguments = total, normed, hidden, update, weight, bias, eps, width, tile
    launch(add_norm_kernel, (num_tokens,), *arguments, num_warps=warps)
    return total, normed


@triton.jit
def add_norm_kernel(
    total, normed, hidden, update, weight, bias, eps, WIDTH: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Grid [tokens]. Triton compiles a variant for each argument that may be None."""
    columns = tl.arange(0, TILE)
    offsets, mask = tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    x = tl.load(hidden + offsets, mask, other=0.0)
    if update is not None:
        x += tl.load(update + offsets, mask, other=0.0)
    tl.store(total + offsets, x, mask)

    x = x.to(tl.float32)
    if bias is not None:
        x = tl.where(mask, x - tl.sum(x, axis=0) / WIDTH, 0.0)
    y = x * tl.rsqrt(tl.sum(x * x, axis=0) / WIDTH + eps)
    y *= tl.load(weight + columns, mask, other=0.0).to(tl.float32)
    if bias is not None:
        y += tl.load(bias + columns, mask, other=0.0).to(tl.float32)
    tl.store(normed + offsets, y, mask)
