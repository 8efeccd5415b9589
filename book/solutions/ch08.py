"""Solutions for chapter 8. Each `_wrong` is a plausible mistake that its checker must catch."""

import torch
from mine.ch04 import SCRATCH_BLOCK

first_victim = (
    2,  # B runs position 3 in step 1, and that fills its block
    16,  # 15 + 1, where it should be 44
    ("C", 0),  # slot 16 opens block 4, which is C's first
)

first_victim_wrong = (1, 16, ("B", 4))


def smallest_test(block_size):
    # The window's first step fills the block, and its second uses the delta's slot.
    # A second request takes the neighbouring block, so that the first has to jump.
    return [block_size - 1, 1], 3


def smallest_test_wrong(block_size):
    """Crosses an edge, but a lone request's blocks are neighbours."""
    return [block_size - 1], 3


def quick_delta(window, block_size):
    positions = window.positions.add_(window.active)
    window.seq_lens.add_(window.active)
    blocks = window.block_table.gather(1, (positions // block_size)[:, None])[:, 0]
    # & and | give the same only when the block size is a power of two.
    slots = blocks * block_size + positions % block_size
    scratch = SCRATCH_BLOCK * block_size
    window.slot_mapping.copy_(torch.where(window.active, slots, scratch))


def quick_delta_wrong(window, block_size):
    """Mends the offset, and still joins it to the block with an or."""
    positions = window.positions.add_(window.active)
    window.seq_lens.add_(window.active)
    blocks = window.block_table.gather(1, (positions // block_size)[:, None])[:, 0]
    window.slot_mapping.copy_(((blocks * block_size) | (positions % block_size)) * window.active)
