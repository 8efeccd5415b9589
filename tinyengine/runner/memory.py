"""How many blocks the KV cache gets."""

import os

import torch

from tinyengine.attention.backend import AttentionSpec
from tinyengine.config import EngineConfig
from tinyengine.models.base import Model

CPU_POOL_TOKENS = 8192
# Of what is free after loading: the larger share, or less if `working_memory` needs the room.
MIN_POOL_SHARE, MAX_POOL_SHARE = 0.4, 0.8


def choose_num_blocks(
    config: EngineConfig, spec: AttentionSpec, num_layers: int, max_model_len: int, reserve: int = 0
) -> int:
    token_bytes = 2 * num_layers * spec.num_kv_heads * spec.head_dim * spec.dtype.itemsize
    block_bytes = token_bytes * config.block_size
    available = available_memory(spec.device)
    num_blocks = config.num_blocks
    if num_blocks is None:
        budget = min(
            max(available - reserve, MIN_POOL_SHARE * available), MAX_POOL_SHARE * available
        )
        affordable = max(1, int(budget) // block_bytes)
        num_blocks = min(affordable, config.max_num_seqs * config.blocks_for(max_model_len))
        if spec.device.type != "cuda":
            num_blocks = min(num_blocks, config.blocks_for(CPU_POOL_TOKENS))
    if num_blocks * block_bytes > available:
        raise ValueError(
            f"num_blocks={num_blocks} needs {num_blocks * block_bytes / 2**30:.1f} GiB for the KV "
            f"cache, but {spec.device} has {available / 2**30:.1f} GiB; lower num_blocks"
        )
    return num_blocks


def working_memory(config: EngineConfig, model: Model) -> int:
    """An estimate, in bytes, of the temporaries of the largest step and of the graphs."""
    inner = getattr(model.config, "intermediate_size", 4 * model.hidden_size)
    per_token = (4 * inner + 8 * model.hidden_size) * model.dtype.itemsize  # one layer's, at once
    per_sample = 6 * 8 * model.vocab_size  # the sampler holds several 64-bit copies of the logits
    samples = config.max_num_seqs * (1 + config.num_speculative_tokens)
    eager = config.token_budget * per_token + samples * per_sample
    graphs = 2 * config.max_num_seqs * (per_token + per_sample)  # all the buckets together
    return eager + graphs


def available_memory(device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    if not hasattr(os, "sysconf"):  # Windows: leave the refusal to the allocator
        return 2**62
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
