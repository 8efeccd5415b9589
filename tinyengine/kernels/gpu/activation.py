"""The activation and the gate, in one pass. The simplest of these kernels: start here."""

import triton
import triton.language as tl
from torch import Tensor

from tinyengine.kernels.gpu.triton_op import launch, op

TILE = 1024


@op()
def activate(x: Tensor, function: str, gated: bool) -> Tensor:
    width = x.shape[1] // (1 + gated)
    out = x.new_empty(len(x), width)
    grid = len(x), triton.cdiv(width, TILE)
    launch(activate_kernel, grid, out, x.contiguous(), width, function, gated, TILE)
    return out


@triton.jit
def activate_kernel(
    out, inputs,
    WIDTH: tl.constexpr, FUNCTION: tl.constexpr, GATED: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Grid [tokens, tiles of a row]."""
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    mask = columns < WIDTH
    row = inputs + token * (2 * WIDTH if GATED else WIDTH)
    x = tl.load(row + columns, mask, other=0.0).to(tl.float32)
    if FUNCTION == "silu":
        y = x * tl.sigmoid(x)
    elif FUNCTION == "relu":
        y = tl.where(x < 0, 0.0, x)  # unlike `maximum`, it passes a NaN on
    elif FUNCTION == "gelu":
        y = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    else:
        tl.static_assert(FUNCTION == "gelu_tanh")  # (1 + tanh(u)) / 2 is sigmoid(2u)
        y = x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    if GATED:
        y *= tl.load(row + WIDTH + columns, mask, other=0.0).to(tl.float32)
    tl.store(out + token * WIDTH + columns, y, mask)
