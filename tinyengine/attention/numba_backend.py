"""Paged attention in Numba, for decode and prefill alike: two matmuls with a softmax between them.

A piece of work is some tokens of one request, and all the query heads that share one key head, so
each key is read from the cache once for all of them. It goes through the keys a span at a time,
with a running softmax, as FlashAttention does (Dao and others, 2022). Spans start at multiples of
SPAN, so a token's sums have the same order in any batch, chunk or block size.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tinyengine.attention.backend import Attend, AttentionBackend
from tinyengine.attention.metadata import AttentionMetadata
from tinyengine.kernels.cpu.arguments import checked
from tinyengine.kernels.cpu.compiler import helper, inlined, kernel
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
FETCH_COST = 8  # fetching a key takes about as long as this many queries take with it


class NumbaBackend(AttentionBackend):
    """Paged attention for a CPU. It reads the cache in place, and is batch-invariant."""

    name = "numba"

    def bind(self, metadata: AttentionMetadata, kv_cache: Tensor) -> Attend:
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
        scratch = new_scratch(max(m.query_lens), group, spec.head_dim)

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            write_cache(key, value, kv_cache, layer, slots)
            query = checked(query, num_tokens, spec.num_heads, spec.head_dim)
            out, cache = (
                query.new_empty(query.shape),
                kv_cache[layer].view(2, -1, *kv_cache.shape[4:]),
            )
            _attend(len(scratch.slots), query, cache, m.block_size, *tables, out, *scratch)
            return out

        return attend


class Scratch(NamedTuple):
    """Room for one piece of work on each thread. `dim` is head_dim, rounded up to whole vectors."""

    slots: Any  # [threads, SPAN] where a span's keys lie in the cache
    keys: Any  # [threads, WIDTH, dim] some of them, side by side
    panel: Any  # [threads, SPAN or dim, WIDTH] keys or values, as a matmul wants its weights
    scores: Any  # [threads, rows, SPAN]
    vectors: Any  # [threads, 3, rows, dim] each row's query, sum of values, and sum for one span
    numbers: Any  # [threads, 3, rows] each row's best score, total weight, and fading factor


def new_scratch(max_query_len: int, group: int, head_dim: int) -> Scratch:
    rows, dim = group * min(max_query_len, max(1, MAX_ROWS // group)), head_dim + -head_dim % WIDTH
    # The spare numbers keep two threads from writing to one cache line.
    shapes = (WIDTH, dim), (max(SPAN, dim), WIDTH), (rows, SPAN), (3, rows, dim), (3, rows + WIDTH)
    slots = torch.empty(torch.get_num_threads(), SPAN, dtype=torch.int64)
    return Scratch(slots, *(torch.empty(len(slots), *s, dtype=torch.float32) for s in shapes))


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


@kernel
def _attend(
    thread: int,
    query: Any,
    cache: Any,
    block_size: int,
    block_table: Any,
    seq_lens: Any,
    starts: Any,
    out: Any,
    *parts: Any,
) -> None:
    """Each thread takes an equal stretch of the work, so that it reads neighbouring memory."""
    scratch, kv_heads = Scratch(*parts), cache.shape[2]
    num_threads, group = len(scratch.slots), query.shape[1] // kv_heads
    max_tokens, total, done = scratch.scores.shape[1] // group, 0, 0
    for is_counting in (True, False):
        for request in range(len(seq_lens)):
            start, end = starts[request], starts[request + 1]
            if not 0 <= start <= end <= len(query) or seq_lens[request] < end - start:
                raise IndexError
            for first in range(start, end, max_tokens):
                last = min(first + max_tokens, end)
                num_keys = seq_lens[request] - (end - last)
                cost = num_keys * (FETCH_COST + (last - first) * group)
                if is_counting:
                    total += cost * kv_heads
                    continue
                for head in range(kv_heads):
                    if (done + cost // 2) * num_threads // total == thread:
                        piece = slice(first, last), slice(head * group, (head + 1) * group)
                        pages = cache[:, :, head], block_table[request], block_size
                        _attend_piece(query[piece], pages, num_keys, scratch, thread, out[piece])
                    done += cost


@helper
def _attend_piece(
    query: Any, pages: Any, num_keys: int, scratch: Scratch, thread: int, out: Any
) -> None:
    """query, out [tokens, group, head_dim]. The last token sees `num_keys` keys."""
    (num_tokens, group, head_dim), (cache, blocks, block_size) = query.shape, pages
    slots, panel, scores = scratch.slots[thread], scratch.panel[thread], scratch.scores[thread]
    vectors, numbers = scratch.vectors[thread], scratch.numbers[thread]
    queries, sums, new_sums = vectors[0], vectors[1], vectors[2]
    best, total, fade = numbers[0], numbers[1], numbers[2]
    num_rows, scale = num_tokens * group, 1 / math.sqrt(head_dim)
    for row in range(num_rows):
        best[row], total[row] = -math.inf, 0
        for i in range(0, head_dim, WIDTH):
            store(queries[row], i, load(query[divmod(row, group)], i, 0) * scale)
            store(sums[row], i, 0)

    for start in range(0, num_keys, SPAN):
        count = min(SPAN, num_keys - start)
        _find_slots(cache, blocks, block_size, start, slots[:count])
        for key in range(0, count, WIDTH):
            _pack_keys(cache, slots[key:count], scratch.keys[thread], panel)
            multiply(queries, 0, num_rows, panel, head_dim, scores, key, 0)
        for row in range(num_rows):
            visible = num_keys - (num_tokens - 1 - row // group) - start
            best[row], fade[row], weight = _softmax(scores[row, :count], visible, best[row])
            total[row] = total[row] * fade[row] + weight
        for i in range(0, head_dim, WIDTH):
            for key in range(count):
                store(panel[key], 0, _fetch(cache[1, slots[key]], i))
            multiply(scores, 0, num_rows, panel, count, new_sums, i, 0)
            for row in range(num_rows):
                old, new = load(sums[row], i, 0), load(new_sums[row], i, 0)
                store(sums[row], i, fma(old, fade[row], new))

    for row in range(num_rows):
        for i in range(0, head_dim, WIDTH):
            store(out[divmod(row, group)], i, load(sums[row], i, 0) / total[row])


@helper
def _find_slots(cache: Any, blocks: Any, block_size: int, start: int, slots: Any) -> None:
    """Look up the keys from `start` on, and ask for them: the CPU cannot guess where they lie."""
    (index, offset), num_blocks = divmod(start, block_size), cache.shape[1] // block_size
    for key in range(len(slots)):
        if index >= len(blocks) or not 0 <= blocks[index] < num_blocks:
            raise IndexError
        slots[key] = slot = blocks[index] * block_size + offset
        index, offset = (index, offset + 1) if offset + 1 < block_size else (index + 1, 0)
        for i in range(0, cache.shape[2], WIDTH):
            prefetch(cache[0, slot], i)
            prefetch(cache[1, slot], i)


@inlined
def _fetch(head: Any, i: int) -> Any:
    prefetch(head, i + len(head))  # the next head lies beside this one, and is the next piece's
    return load(head, i, 0)


@helper
def _pack_keys(cache: Any, slots: Any, keys: Any, panel: Any) -> None:
    """panel[i, key] = channel i of each of the first WIDTH keys. Spare columns repeat the last."""
    head_dim = cache.shape[2]
    for key in range(WIDTH):
        slot = slots[min(key, len(slots) - 1)]
        for i in range(0, head_dim, WIDTH):
            store(keys[key], i, _fetch(cache[0, slot], i))
    for key in range(0, WIDTH, HALF):
        for i in range(0, head_dim, HALF):
            transpose(keys, key, i, panel, key)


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
