"""Where each token of a flat batch sits: in its request, and in the paged KV cache."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from tinyengine.protocol import SCRATCH_BLOCK

Array = TypeVar("Array", Tensor, np.ndarray)


@dataclass(frozen=True)
class AttentionMetadata:
    """One forward pass over R requests and T tokens. Every tensor is int64.

    It is frozen because a captured graph holds on to these very tensors: their contents may
    change, but a field must never be bound to a new one.
    """

    positions: Tensor  # [T] each token's index within its request
    slot_mapping: Tensor  # [T] the cache slot that each token's key and value are written to
    query_start_loc: Tensor  # [R + 1] where each request's tokens start, and then their total
    seq_lens: Tensor  # [R] tokens that each request attends to, the new ones included
    block_table: Tensor  # [R, blocks] each request's blocks; later entries must not be read

    # What the host knows without asking the device. None of it changes during a window.
    block_size: int
    query_lens: tuple[int, ...]  # [R] new tokens per request
    max_seq_lens: tuple[int, ...]  # [R] a bound on seq_lens, up to the plan's last step


def find_slots(block_table: Array, rows: Array, positions: Array, block_size: int) -> Array:
    """The cache slot of each (row, position): virtual memory's address translation."""
    blocks = block_table[rows, positions // block_size]
    return blocks * block_size + positions % block_size


def build_metadata(
    num_computed_tokens: Sequence[int],
    query_lens: Sequence[int],
    block_table: ArrayLike,
    block_size: int,
    max_seq_lens: Sequence[int] | None = None,
) -> AttentionMetadata:
    """Build the metadata from nothing, on the host.

    A decode at position 5, a new prompt of 3, and a chunk of 2 that crosses a block edge:

    >>> m = build_metadata([5, 0, 3], [1, 3, 2], [[7, 2], [4, 0], [1, 5]], block_size=4)
    >>> m.query_start_loc.tolist(), m.seq_lens.tolist()
    ([0, 1, 4, 6], [6, 3, 5])
    >>> m.positions.tolist()
    [5, 0, 1, 2, 3, 4]
    >>> m.slot_mapping.tolist()
    [9, 16, 17, 18, 7, 20]
    """
    # NumPy, because on a few numbers its calls cost a fraction of PyTorch's.
    computed, new = np.array(num_computed_tokens, np.int64), np.array(query_lens, np.int64)
    table = np.array(block_table, dtype=np.int64)
    query_start_loc = np.array([0, *query_lens], np.int64).cumsum()
    rows = np.arange(len(new)).repeat(new)  # [T] the request that each token belongs to
    positions = computed[rows] + np.arange(len(rows)) - query_start_loc[rows]
    seq_lens = computed + new
    return AttentionMetadata(
        positions=torch.from_numpy(positions),
        slot_mapping=torch.from_numpy(find_slots(table, rows, positions, block_size)),
        query_start_loc=torch.from_numpy(query_start_loc),
        seq_lens=torch.from_numpy(seq_lens),
        block_table=torch.from_numpy(table),
        block_size=block_size,
        query_lens=tuple(query_lens),
        max_seq_lens=tuple(max_seq_lens or seq_lens.tolist()),
    )


def advance_metadata(metadata: AttentionMetadata, active: Tensor) -> None:
    """The in-place delta: move each active row of a decode batch on by one token.

    The other rows stay where they are and write to the scratch block. Here the first row moves
    within a block, the second crosses into block 9, and the third has ended:

    >>> m = build_metadata([5, 3, 4], [1, 1, 1], [[7, 2], [4, 9], [1, 5]], block_size=4)
    >>> m.slot_mapping.tolist()
    [9, 19, 20]
    >>> advance_metadata(m, torch.tensor([True, True, False]))
    >>> m.positions.tolist(), m.seq_lens.tolist(), m.slot_mapping.tolist()
    ([6, 4, 4], [7, 5, 5], [10, 36, 0])
    """
    metadata.positions.add_(active)
    metadata.seq_lens.add_(active)
    update_slots(metadata, active)


def update_slots(metadata: AttentionMetadata, active: Tensor) -> None:
    """Point each active row of a decode batch at its position's slot, and the rest at scratch."""
    # Not `slot_mapping += 1`: the slot after a block's last belongs to some other block.
    rows = torch.arange(len(active), device=active.device)
    slots = find_slots(metadata.block_table, rows, metadata.positions, metadata.block_size)
    metadata.slot_mapping.copy_(torch.where(active, slots, SCRATCH_BLOCK * metadata.block_size))
