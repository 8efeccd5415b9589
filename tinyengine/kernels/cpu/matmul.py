"""The matmul (GEMM), where a step spends most of its time.

With a few rows it is memory-bound. So the weights stay in the checkpoint's dtype, laid out once as
panels of WIDTH outputs that are read from front to back. With many rows it is compute-bound, so
each weight that is read serves a tile of ROWS rows.

Every output is one sum, from the first input to the last, whichever tile or thread it falls to.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tinyengine.kernels.cpu.arguments import checked, optional
from tinyengine.kernels.cpu.compiler import helper, inlined, kernel
from tinyengine.kernels.cpu.vectors import (
    HALF,
    READS_FLOAT16,
    ROWS,
    WIDTH,
    add_outer,
    load,
    prefetch,
    store,
    widen,
    zero_tile,
)

BAND = 8 * ROWS  # rows that go through all the panels together, and so stay in the L2 cache
AHEAD = 4096  # how many weights ahead to prefetch
SLAB = 2**26  # bytes


class Panels(NamedTuple):
    weights: Tensor  # [outputs / WIDTH, inputs, WIDTH]
    num_outputs: int


class Packer:
    """Lays a model's matrices end to end in large slabs.

    NumPy asks Linux for huge pages for a large array, and with those the weights stream faster.
    """

    def __init__(self) -> None:
        self.free = torch.empty(0, dtype=torch.uint8)

    def __call__(self, weight: Tensor, dtype: torch.dtype) -> Panels:
        if weight.dtype == torch.float64 or (weight.dtype == torch.float16 and not READS_FLOAT16):
            weight = weight.to(dtype)
        num_outputs, depth = weight.shape
        if spare := -num_outputs % WIDTH:
            weight = torch.cat([weight, weight.new_zeros(spare, depth)])
        panels = weight.unflatten(0, (-1, WIDTH)).mT
        if weight.dtype == torch.bfloat16:  # the order that `widen` reads
            panels = panels.unflatten(2, (2, HALF)).mT
        packed = self._take(weight.nbytes).view(weight.dtype).view(panels.shape).copy_(panels)
        return Panels(packed.flatten(2), num_outputs)

    def _take(self, size: int) -> Tensor:
        if len(self.free) < size + 64:
            self.free = torch.from_numpy(np.empty(max(size + 64, SLAB), np.uint8))
        start = -self.free.data_ptr() % 64  # so that no load straddles two cache lines
        taken, self.free = self.free[start : start + size], self.free[start + size :]
        return taken


def matmul(x: Tensor, weight: Panels, bias: Tensor | None) -> Tensor:
    num_tokens, (num_panels, depth, _) = x.shape[0], weight.weights.shape
    out = x.new_empty(num_tokens, weight.num_outputs)
    inputs = checked(x, num_tokens, depth), weight.weights, optional(bias, weight.num_outputs)
    num_tasks = math.ceil(num_tokens / BAND) * num_panels  # one for each band and panel
    _matmul(num_tasks, *inputs, out, task_size=depth * WIDTH)
    return out


@kernel
def _matmul(task: int, x: Any, panels: Any, bias: Any, out: Any) -> None:
    band, panel = divmod(task, len(panels))
    first, last, column = band * BAND, min((band + 1) * BAND, len(x)), panel * WIDTH
    multiply(x, first, last, panels[panel], x.shape[1], out, column, AHEAD)
    if len(bias):
        for row in range(first, last):
            store(out[row], column, load(out[row], column, 0) + load(bias, column, 0))


@helper
def multiply(
    x: Any, first: int, last: int, panel: Any, depth: int, out: Any, column: int, ahead: int
) -> None:
    """out[first:last, column : column + WIDTH] = x[first:last, :depth] @ panel[:depth]"""
    row, zeros = first, zero_tile()
    while row < last:
        left = last - row
        if left >= ROWS:
            row += _tile(zeros, x, row, panel, depth, out, column, ahead)
        elif left >= 4:
            row += _tile(zeros[:4], x, row, panel, depth, out, column, ahead)
        elif left == 3:
            row += _tile(zeros[:3], x, row, panel, depth, out, column, ahead)
        elif left == 2:
            row += _tile(zeros[:2], x, row, panel, depth, out, column, ahead)
        else:
            row += _tile(zeros[:1], x, row, panel, depth, out, column, ahead)


@inlined
def _tile(
    sums: Any, x: Any, first: int, panel: Any, depth: int, out: Any, column: int, ahead: int
) -> int:
    for k in range(depth):
        prefetch(panel, k * WIDTH + ahead)
        sums = add_outer(sums, x, first, k, widen(panel, k))
    for row in range(len(sums)):
        store(out[first + row], column, sums[row])
    return len(sums)
