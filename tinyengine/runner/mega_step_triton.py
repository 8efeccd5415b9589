"""The end of a decode step in one launch: store, test for the end, feed back, apply the delta.

Its reference implementation is `finish_step` in `mega_step.py`, which takes over twenty launches.
"""

import triton
import triton.language as tl
from torch import Tensor

from tinyengine.kernels.gpu.triton_op import launch, op
from tinyengine.protocol import NO_TOKEN, SCRATCH_BLOCK
from tinyengine.runner.mega_step import Window

TILE = 128


def fused_finish_step(window: Window, tokens: Tensor) -> None:
    w, m = window, window.metadata
    given = tokens, w.stop_token_ids, w.max_lens, m.block_table, m.block_size
    changed = w.tokens, w.step, w.active, w.input_ids
    advance_window(*given, *changed, m.positions, m.seq_lens, m.slot_mapping)


@op("results", "step", "active", "input_ids", "positions", "seq_lens", "slot_mapping")
def advance_window(
    tokens: Tensor, stop_token_ids: Tensor, max_lens: Tensor, block_table: Tensor, block_size: int,
    results: Tensor, step: Tensor, active: Tensor, input_ids: Tensor,
    positions: Tensor, seq_lens: Tensor, slot_mapping: Tensor,
) -> None:  # fmt: skip
    launch(
        advance_kernel, (1,),
        tokens, stop_token_ids, max_lens, block_table,
        results, step, active, input_ids, positions, seq_lens, slot_mapping,
        *stop_token_ids.shape, len(results), block_table.stride(0),
        block_size, SCRATCH_BLOCK * block_size, NO_TOKEN, TILE, num_warps=1,
    )  # fmt: skip


@triton.jit(do_not_specialize=["num_rows", "num_stops", "num_steps", "table_stride"])
def advance_kernel(
    tokens, stop_token_ids, max_lens, block_table,
    results, step, active, input_ids, positions, seq_lens, slot_mapping,
    num_rows, num_stops, num_steps, table_stride,
    BLOCK_SIZE: tl.constexpr, SCRATCH_SLOT: tl.constexpr, NO_TOKEN: tl.constexpr,
    TILE: tl.constexpr,
):  # fmt: skip
    """One program, since every row must have read `step` before it moves on."""
    index = tl.load(step)
    for first in range(0, num_rows, TILE):
        rows = (first + tl.arange(0, TILE)).to(tl.int64)
        mask = rows < num_rows
        token, is_active = tl.load(tokens + rows, mask), tl.load(active + rows, mask, other=0) != 0
        seq_len, position = tl.load(seq_lens + rows, mask), tl.load(positions + rows, mask)
        input_id = tl.load(input_ids + rows, mask)
        tl.debug_barrier()  # all of these are about to be overwritten

        # Store. A caller that steps too often must not write past the results.
        result = tl.where(is_active, token, NO_TOKEN)
        if index < num_steps:
            tl.store(results + index * num_rows + rows, result, mask)

        # Test for the end.
        is_active &= seq_len + 1 < tl.load(max_lens + rows, mask)
        for column in range(num_stops):
            is_active &= token != tl.load(stop_token_ids + rows * num_stops + column, mask)
        tl.store(active + rows, is_active, mask)

        # Feed back.
        input_id = tl.where(is_active, token, input_id)
        tl.store(input_ids + rows, input_id, mask)

        # The delta.
        position += is_active.to(tl.int64)
        tl.store(positions + rows, position, mask)
        tl.store(seq_lens + rows, seq_len + is_active.to(tl.int64), mask)
        block = tl.load(block_table + rows * table_stride + position // BLOCK_SIZE, is_active)
        slot = tl.where(is_active, block * BLOCK_SIZE + position % BLOCK_SIZE, SCRATCH_SLOT)
        tl.store(slot_mapping + rows, slot, mask)
    tl.store(step, index + 1)
