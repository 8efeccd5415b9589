"""The norm of each query and key head, and RoPE, for both in one launch."""

import triton
import triton.language as tl
from torch import Tensor

from tinyengine.kernels.gpu.triton_op import launch, op, strided
from tinyengine.utils.tensors import next_power_of_two

HEADS_PER_TILE = 8


@op()
def norm_rotate(
    query: Tensor, key: Tensor, rotation: Tensor, norms: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    num_tokens, heads, head_dim = query.shape
    outputs = query.new_empty(query.shape), key.new_empty(key.shape)
    inputs = *strided(query), *strided(key), rotation.contiguous(), norms, eps
    sizes = heads, key.shape[1], head_dim // 2, next_power_of_two(head_dim // 2), HEADS_PER_TILE
    grid = num_tokens, triton.cdiv(heads, HEADS_PER_TILE)
    launch(norm_rotate_kernel, grid, *outputs, *inputs, *sizes)
    return outputs


@triton.jit
def norm_rotate_kernel(
    query_out, key_out,
    query, query_token_stride, query_head_stride, key, key_token_stride, key_head_stride,
    rotation, norms, eps,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HALF: tl.constexpr, PAIRS: tl.constexpr,
    TILE: tl.constexpr,
):  # fmt: skip
    """Grid [tokens, tiles of heads]. HALF, the pairs of channels in a head, is padded to PAIRS."""
    token = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * TILE + tl.arange(0, TILE)[:, None]
    pairs = tl.arange(0, PAIRS)[None, :]
    rotation += token * 2 * HALF
    query += token * query_token_stride + heads * query_head_stride
    key += token * key_token_stride + heads * key_head_stride
    query_out += (token * HEADS + heads) * 2 * HALF
    key_out += (token * KV_HEADS + heads) * 2 * HALF
    turn_heads(query_out, query, heads < HEADS, pairs, rotation, norms, 0, eps, HALF)
    turn_heads(key_out, key, heads < KV_HEADS, pairs, rotation, norms, 2 * HALF, eps, HALF)


@triton.jit
def turn_heads(out, heads, exists, pairs, rotation, norms, norm_start, eps, HALF: tl.constexpr):
    """`out` and `heads` [TILE, 1] point to the start of each head."""
    is_pair = pairs < HALF
    x, y = load_halves(heads + pairs, exists & is_pair, HALF)
    if norms is not None:
        scale = tl.rsqrt(tl.sum(x * x + y * y, axis=1) / (2 * HALF) + eps)[:, None]
        x_weight, y_weight = load_halves(norms + norm_start + pairs, is_pair, HALF)
        x, y = x * scale * x_weight, y * scale * y_weight
    cos, sin = load_halves(rotation + pairs, is_pair, HALF)
    tl.store(out + pairs, x * cos - y * sin, exists & is_pair)
    tl.store(out + HALF + pairs, y * cos + x * sin, exists & is_pair)


@triton.jit
def load_halves(first, mask, HALF: tl.constexpr):
    x, y = tl.load(first, mask, other=0.0), tl.load(first + HALF, mask, other=0.0)
    return x.to(tl.float32), y.to(tl.float32)
