"""Solutions for chapter 8. Each `_wrong` is a plausible mistake that its checker must catch."""

import torch

from tinyengine.protocol import SCRATCH_BLOCK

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


def quick_delta(metadata, active):
    metadata.positions.add_(active)
    metadata.seq_lens.add_(active)
    positions, size = metadata.positions, metadata.block_size
    blocks = metadata.block_table.gather(1, (positions // size)[:, None])[:, 0]
    slots = blocks * size + positions % size  # & and | do this only for a power of two
    metadata.slot_mapping.copy_(torch.where(active, slots, SCRATCH_BLOCK * size))


def quick_delta_wrong(metadata, active):
    """Mends the offset, and still joins it to the block with an or."""
    metadata.positions.add_(active)
    metadata.seq_lens.add_(active)
    positions, size = metadata.positions, metadata.block_size
    blocks = metadata.block_table.gather(1, (positions // size)[:, None])[:, 0]
    metadata.slot_mapping.copy_(((blocks * size) | (positions % size)) * active)
