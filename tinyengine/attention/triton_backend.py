"""Attention through our own Triton kernels, which are in `kernels/gpu/`: which ones to launch."""

import torch
from torch import Tensor

from tinyengine.attention.backend import Attend, AttentionBackend, AttentionSpec
from tinyengine.attention.metadata import AttentionMetadata
from tinyengine.kernels.gpu import attention as ops
from tinyengine.kernels.gpu.launch import check_can_run

MAX_SPLITS = 16


class TritonBackend(AttentionBackend):
    takes_any_length = True

    def __init__(self, spec: AttentionSpec) -> None:
        super().__init__(spec)
        if not 16 <= spec.head_dim <= 256:
            raise ValueError(f"Triton takes head sizes from 16 to 256, not {spec.head_dim}")
        check_can_run(spec.dtype, spec.device)
        self.num_cores = 4  # in the interpreter: few, since it runs one program at a time
        self.has_tensor_cores = True
        if spec.device.type == "cuda":
            card = torch.cuda.get_device_properties(spec.device)
            self.num_cores = card.multi_processor_count
            self.has_tensor_cores = card.major >= 8  # Triton does not use those of older cards

    def prepare(self, metadata: AttentionMetadata, kv_cache: Tensor) -> Attend:
        spec, m = self.spec, metadata
        num_tokens, group = len(m.positions), spec.num_heads // spec.num_kv_heads
        tile = ops.tile_size(spec.head_dim, spec.dtype, self.has_tensor_cores)
        owners, splits = None, 1
        if num_tokens == len(m.seq_lens) and group <= tile:
            # A small batch would leave most of the GPU idle, so each context is split among
            # several programs: a power of two of them, enough for up to two on each core.
            while splits < MAX_SPLITS and num_tokens * spec.num_kv_heads * splits <= self.num_cores:
                splits *= 2
        else:
            owners = ops.find_owners(m.query_start_loc, num_tokens, group, tile)

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            cache = kv_cache[layer]
            ops.write_kv(cache, key, value, m.slot_mapping)
            inputs = query, cache, m.block_table, m.seq_lens
            if owners is not None:
                return ops.attend_mixed(*inputs, m.query_start_loc, owners, tile)
            parts, log_totals = ops.attend_decodes(*inputs, splits, tile)
            return parts[:, :, 0] if splits == 1 else ops.merge_splits(parts, log_totals)

        return attend
