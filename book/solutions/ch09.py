"""Solutions for chapter 9. Each `_wrong` is a plausible mistake that its checker must catch."""

from support.ch09 import tl, triton

key_offset = ((15 * 4 + 1) * 2 + 1) * 16  # block 15, offset 1; query head 2 reads KV head 1

key_offset_wrong = ((15 * 4 + 1) * 2 + 2) * 16


def merge(outs, log_totals):
    # total / sum of totals is a softmax of their logs, which cannot overflow.
    return log_totals.softmax(dim=0) @ outs


def merge_wrong(outs, log_totals):
    """Right on paper, but large scores overflow."""
    totals = log_totals.exp()
    return totals @ outs / totals.sum()


@triton.jit
def one_block(out, query, keys, values, length, BLOCK: tl.constexpr, DIM: tl.constexpr):
    lanes, dims = tl.arange(0, BLOCK), tl.arange(0, DIM)
    offsets, valid = lanes[:, None] * DIM + dims[None, :], lanes < length
    k = tl.load(keys + offsets, mask=valid[:, None], other=0.0)
    v = tl.load(values + offsets, mask=valid[:, None], other=0.0)
    s = tl.sum(k * tl.load(query + dims)[None, :], axis=1) * DIM**-0.5
    # A key of zeros scores 0, which is an ordinary score, and takes a share of the softmax.
    s = tl.where(valid, s, float("-inf"))
    weights = tl.exp(s - tl.max(s, axis=0))
    tl.store(out + dims, tl.sum(weights[:, None] * v, axis=0) / tl.sum(weights, axis=0))


@triton.jit
def one_block_wrong(out, query, keys, values, length, BLOCK: tl.constexpr, DIM: tl.constexpr):
    """Masks too late: a score of 0 can still be the best, and the real weights underflow."""
    lanes, dims = tl.arange(0, BLOCK), tl.arange(0, DIM)
    offsets, valid = lanes[:, None] * DIM + dims[None, :], lanes < length
    k = tl.load(keys + offsets, mask=valid[:, None], other=0.0)
    v = tl.load(values + offsets, mask=valid[:, None], other=0.0)
    s = tl.sum(k * tl.load(query + dims)[None, :], axis=1) * DIM**-0.5
    weights = tl.exp(s - tl.max(s, axis=0)) * valid
    tl.store(out + dims, tl.sum(weights[:, None] * v, axis=0) / tl.sum(weights, axis=0))
