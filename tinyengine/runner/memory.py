"""How many blocks the KV cache gets."""

import os

import torch

from tinyengine.attention.backend import AttentionSpec
from tinyengine.config import EngineConfig

CPU_POOL_TOKENS = 8192
CUDA_POOL_SHARE = 0.8  # of what is free after loading; the rest is for activations and graphs


def choose_num_blocks(
    config: EngineConfig, spec: AttentionSpec, num_layers: int, max_model_len: int
) -> int:
    token_bytes = 2 * num_layers * spec.num_kv_heads * spec.head_dim * spec.dtype.itemsize
    block_bytes = token_bytes * config.block_size
    available = available_memory(spec.device)
    num_blocks = config.num_blocks
    if num_blocks is None:
        affordable = max(1, int(CUDA_POOL_SHARE * available) // block_bytes)
        num_blocks = min(affordable, config.max_num_seqs * config.blocks_for(max_model_len))
        if spec.device.type != "cuda":
            num_blocks = min(num_blocks, config.blocks_for(CPU_POOL_TOKENS))
    if num_blocks * block_bytes > available:
        raise ValueError(
            f"num_blocks={num_blocks} needs {num_blocks * block_bytes / 2**30:.1f} GiB for the KV "
            f"cache, but {spec.device} has {available / 2**30:.1f} GiB; lower num_blocks"
        )
    return num_blocks


def available_memory(device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    if not hasattr(os, "sysconf"):  # Windows: leave the refusal to the allocator
        return 2**62
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
