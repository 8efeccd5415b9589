"""Attention through our own CPU kernels, which are in `kernels/cpu/attention.py`."""

import torch
from torch import Tensor

from tinyengine.attention.backend import Attend, AttentionBackend
from tinyengine.attention.metadata import AttentionMetadata
from tinyengine.kernels.cpu import attention as kernels
from tinyengine.kernels.cpu.arguments import checked


class NumbaBackend(AttentionBackend):
    is_numba = True

    def prepare(self, metadata: AttentionMetadata, kv_cache: Tensor) -> Attend:
        spec, m = self.spec, metadata
        num_tokens, num_requests = sum(m.query_lens), len(m.query_lens)

        def indices(tensor: Tensor, *shape: int) -> Tensor:
            return checked(tensor.long(), *shape, dtype=torch.int64)

        slots = indices(m.slot_mapping, num_tokens)
        tables = (
            indices(m.block_table, num_requests, m.block_table.shape[1]),
            indices(m.seq_lens, num_requests),
            indices(m.query_start_loc, num_requests + 1),
        )
        layers, _, blocks, *_ = kv_cache.shape
        checked(kv_cache, layers, 2, blocks, m.block_size, spec.num_kv_heads, spec.head_dim)
        group = spec.num_heads // spec.num_kv_heads
        scratch = kernels.new_scratch(max(m.query_lens), group, spec.head_dim)

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            kernels.write_cache(key, value, kv_cache, layer, slots)
            query = checked(query, num_tokens, spec.num_heads, spec.head_dim)
            return kernels.attend(query, kv_cache, layer, tables, scratch)

        return attend
