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
def weighted_sum(out, weights, values, length, BLOCK: tl.constexpr, DIM: tl.constexpr):
    lanes, dims = tl.arange(0, BLOCK), tl.arange(0, DIM)
    valid = lanes < length
    w = tl.load(weights + lanes, mask=valid, other=0.0)
    # 0 * NaN is NaN, so a weight of 0 is not enough: the value must never be loaded.
    v = tl.load(values + lanes[:, None] * DIM + dims[None, :], mask=valid[:, None], other=0.0)
    tl.store(out + dims, tl.sum(w[:, None] * v, axis=0))


@triton.jit
def weighted_sum_wrong(out, weights, values, length, BLOCK: tl.constexpr, DIM: tl.constexpr):
    """Multiplies by zero a second time."""
    lanes, dims = tl.arange(0, BLOCK), tl.arange(0, DIM)
    valid = lanes < length
    w = tl.load(weights + lanes, mask=valid, other=0.0)
    v = tl.load(values + lanes[:, None] * DIM + dims[None, :]) * valid[:, None]
    tl.store(out + dims, tl.sum(w[:, None] * v, axis=0))
