"""Paged attention, for decodes and prompt chunks alike: two products with a softmax between them.

A piece of work is some tokens of one request, and all the query heads that share one key head, so
each key is read from the cache once for all of them. It goes through the keys a span at a time,
with a running softmax, as FlashAttention does (Dao and others, 2022). Spans start at multiples of
SPAN, so a token's sums have the same order in any batch, chunk or block size.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tinyengine.kernels.cpu.arguments import checked
from tinyengine.kernels.cpu.compiler import helper, kernel
from tinyengine.kernels.cpu.exp import exp
from tinyengine.kernels.cpu.matmul import multiply
from tinyengine.kernels.cpu.vectors import (
    HALF,
    WIDTH,
    fma,
    lane_max,
    lane_sum,
    load,
    maximum,
    prefetch,
    splat,
    store,
    transpose,
)

SPAN = 128  # keys
MAX_ROWS = 192  # queries in a piece of work: its tokens times its heads
GATHER_COST = 8  # fetching a key takes about as long as this many queries take with it


def new_scratch(max_query_len: int, group: int, head_dim: int) -> tuple[Tensor, ...]:
    """Room for one piece of work on each thread. `_attend_piece` names the parts."""
    rows, dim = group * min(max_query_len, max(1, MAX_ROWS // group)), head_dim + -head_dim % WIDTH
    # Lines are HALF too long, or a column would fall into the same few sets of the L1 cache.
    shapes = (2, SPAN, dim + HALF), (dim, SPAN + HALF), (3, rows, dim), (rows, SPAN), (3, rows)
    threads = torch.get_num_threads()
    return tuple(torch.empty(threads, *shape, dtype=torch.float32) for shape in shapes)


def write_cache(key: Tensor, value: Tensor, kv_cache: Tensor, layer: int, slots: Tensor) -> None:
    num_layers, _, _, _, kv_heads, head_dim = kv_cache.shape
    shape, layer = (slots.shape[0], kv_heads, head_dim), range(num_layers)[layer]
    inputs = checked(key, *shape), checked(value, *shape), kv_cache, layer, slots
    _write_cache(shape[0], *inputs, task_size=2 * kv_heads * head_dim)


@kernel
def _write_cache(token: int, key: Any, value: Any, kv_cache: Any, layer: int, slots: Any) -> None:
    block, offset = divmod(slots[token], kv_cache.shape[3])
    if not 0 <= block < kv_cache.shape[2]:
        raise IndexError
    for head in range(key.shape[1]):
        for i in range(0, key.shape[2], WIDTH):
            store(kv_cache[layer, 0, block, offset, head], i, load(key[token, head], i, 0))
            store(kv_cache[layer, 1, block, offset, head], i, load(value[token, head], i, 0))


def attend(
    query: Tensor, kv_cache: Tensor, layer: int, tables: Sequence[Tensor], scratch: Sequence[Tensor]
) -> Tensor:
    """`tables` are the metadata's block_table, seq_lens and query_start_loc."""
    out, layer = query.new_empty(query.shape), range(kv_cache.shape[0])[layer]
    _attend(scratch[0].shape[0], query, kv_cache, layer, *tables, out, *scratch)
    return out


@kernel
def _attend(
    thread: int,
    query: Any,
    kv_cache: Any,
    layer: int,
    block_table: Any,
    seq_lens: Any,
    starts: Any,
    out: Any,
    *scratch: Any,
) -> None:
    """Each thread takes an equal stretch of the work, so that it reads neighbouring memory."""
    num_threads, kv_heads = len(scratch[0]), kv_cache.shape[4]
    group = query.shape[1] // kv_heads
    max_tokens, total, done = scratch[3].shape[1] // group, 0, 0
    for is_counting in (True, False):
        for request in range(len(seq_lens)):
            start, end = starts[request], starts[request + 1]
            if not 0 <= start <= end <= len(query) or seq_lens[request] < end - start:
                raise IndexError
            for first in range(start, end, max_tokens):
                last = min(first + max_tokens, end)
                num_keys = seq_lens[request] - (end - last)
                cost = num_keys * (GATHER_COST + (last - first) * group)
                for head in range(kv_heads):
                    if is_counting:
                        total += cost
                    elif ((done := done + cost) - cost // 2) * num_threads // total == thread:
                        piece = slice(first, last), slice(head * group, (head + 1) * group)
                        pages = kv_cache[layer, :, :, :, head], block_table[request]
                        _attend_piece(query[piece], pages, num_keys, scratch, thread, out[piece])


@helper
def _attend_piece(
    query: Any, pages: Any, num_keys: int, scratch: Any, thread: int, out: Any
) -> None:
    """query, out [tokens, group, head_dim]. The last token sees `num_keys` keys."""
    copies = scratch[0][thread]  # [2, SPAN, dim] a span's keys and values
    turned = scratch[1][thread]  # [dim, SPAN] its keys, transposed
    vectors, stats = scratch[2][thread], scratch[4][thread]
    queries, sums, new_sums = vectors[0], vectors[1], vectors[2]  # [rows, dim]
    scores = scratch[3][thread]  # [rows, SPAN]
    best, total, fade = stats[0], stats[1], stats[2]  # [rows]
    num_tokens, group, head_dim = query.shape
    num_rows, scale = num_tokens * group, 1 / math.sqrt(head_dim)
    for row in range(num_rows):
        best[row], total[row] = -math.inf, 0
        for i in range(0, head_dim, WIDTH):
            store(queries[row], i, load(query[divmod(row, group)], i, 0) * scale)
            store(sums[row], i, 0)

    for start in range(0, num_keys, SPAN):
        count = min(SPAN, num_keys - start)
        _gather(pages[0], pages[1], start, count, copies, turned)
        for key in range(0, count, WIDTH):
            multiply(queries, 0, num_rows, turned[:, key:], head_dim, scores, key, 0)
        for row in range(num_rows):
            visible = num_keys - (num_tokens - 1 - row // group) - start
            best[row], fade[row], weight = _softmax(scores[row, :count], visible, best[row])
            total[row] = total[row] * fade[row] + weight
        for i in range(0, head_dim, WIDTH):
            multiply(scores, 0, num_rows, copies[1, :, i:], count, new_sums, i, 0)
            for row in range(num_rows):
                old, new = load(sums[row], i, 0), load(new_sums[row], i, 0)
                store(sums[row], i, fma(old, fade[row], new))

    for row in range(num_rows):
        for i in range(0, head_dim, WIDTH):
            store(out[divmod(row, group)], i, load(sums[row], i, 0) / total[row])


@helper
def _gather(cache: Any, blocks: Any, start: int, count: int, copies: Any, turned: Any) -> None:
    """Copy `count` keys and values from cache [2, blocks, block_size, head_dim].

    They are scattered, so the CPU cannot guess what comes next. A first pass asks for them all, and
    the second, as it copies, asks for those of the next head, which lie beside them.
    """
    _, num_blocks, block_size, head_dim = cache.shape
    for is_copying in (False, True):
        key = 0
        while key < count:
            index, offset = divmod(start + key, block_size)
            if index >= len(blocks) or not 0 <= blocks[index] < num_blocks:
                raise IndexError
            run = min(count - key, block_size - offset)
            for side in range(2):
                source, target = cache[side, blocks[index], offset:], copies[side, key:]
                for n in range(run):
                    for i in range(0, head_dim, WIDTH):
                        prefetch(source[n], i + is_copying * head_dim)
                        if is_copying:
                            store(target[n], i, load(source[n], i, 0))
            key += run
    for key in range(count, count + -count % WIDTH):  # leftovers could be denormal, which is slow
        for i in range(0, head_dim, WIDTH):
            store(copies[0, key], i, 0)
    for key in range(0, count + -count % WIDTH, HALF):
        for i in range(0, head_dim, HALF):
            transpose(copies[0], key, i, turned, key)


@helper
def _softmax(scores: Any, visible: int, old_best: float) -> tuple[float, float, float]:
    """Turn the first `visible` scores into weights exp(score - best), and the others into 0.

    Returns the best score so far, the factor by which earlier weights fade, and the new ones' sum.
    """
    seen, highest, total = scores[: max(0, visible)], splat(old_best), splat(0)
    for key in range(0, len(seen), WIDTH):
        highest = maximum(highest, load(seen, key, -math.inf))
    best = lane_max(highest)
    for key in range(0, len(scores), WIDTH):
        weight = exp(load(seen, key, -math.inf) - best)
        store(scores, key, weight)
        total = total + weight
    return best, lane_max(exp(splat(old_best - best))), lane_sum(total)
