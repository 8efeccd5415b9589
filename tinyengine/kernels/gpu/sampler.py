"""The sampler. Many programs share each row of logits, and none writes a row of its own.

Greedy decoding takes two launches: each tile's best token, and the best of those. A temperature
takes the same two again, with noise. Top-k and top-p each find their cut-off in eight between.
"""

from dataclasses import replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from tinyengine.kernels.gpu.triton_op import launch, op
from tinyengine.protocol import NON_FINITE
from tinyengine.sampling.batch import SamplingBatch

TILE = 1024
# A cut-off is the 32 bits of a float. They are found as 8 digits of base 16, one in each pass.
PASSES, DIGITS = tl.constexpr(8), tl.constexpr(16)


def sample(logits: Tensor, positions: Tensor, batch: SamplingBatch) -> Tensor:
    logits = logits.contiguous()
    best, tokens = pick(*best_of_tiles(logits))
    if not len(batch.random_rows):
        return tokens
    options, ahead = (best, batch.temperature, batch.top_k, batch.top_p), None
    if batch.num_ranked or batch.any_top_p:
        # [N, top-k or top-p, pass, digit] how much is ahead of each cut-off that was tried
        ahead = batch.top_p.new_zeros(len(logits), 2, PASSES.value, DIGITS.value)
        for number in range(2 * PASSES.value):
            try_cutoffs(ahead, logits, *options, number)
    return pick(*race_in_tiles(logits, *options, ahead, batch.seed, positions.contiguous()))[1]


def simplify(batch: SamplingBatch) -> SamplingBatch:
    """These kernels read each row's options on the device, so few facts need a graph each."""
    is_filtered = bool(batch.num_ranked or batch.any_top_p)
    return replace(
        batch,
        random_rows=batch.random_rows[:1],
        num_ranked=int(is_filtered),
        any_top_p=is_filtered,
    )


@triton.jit
def load_scores(logits, vocab_size, TILE: tl.constexpr):
    """This program's token ids, and their scores. NaN counts as infinite."""
    row, token_ids = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    offsets, mask = row * vocab_size + token_ids, token_ids < vocab_size
    scores = tl.load(logits + offsets, mask, other=float("-inf")).to(tl.float32)
    return token_ids, tl.where(scores == scores, scores, float("inf"))


@triton.jit
def store_winner(values, winners, scores, TILE: tl.constexpr):
    """Of tokens that tie, the lowest id wins."""
    place = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
    tl.store(values + place, tl.max(scores, axis=0))
    tl.store(winners + place, tl.program_id(1) * TILE + tl.argmax(scores, axis=0))


@op()
def best_of_tiles(logits: Tensor) -> tuple[Tensor, Tensor]:
    outputs = _one_for_each_tile(logits)
    launch(best_kernel, _grid(logits), *outputs, logits, logits.shape[1], TILE)
    return outputs


@triton.jit
def best_kernel(values, winners, logits, vocab_size, TILE: tl.constexpr):
    _, scores = load_scores(logits, vocab_size, TILE)
    store_winner(values, winners, scores, TILE)


@op()
def pick(values: Tensor, winners: Tensor) -> tuple[Tensor, Tensor]:
    """From [N, tiles], each row's best value and its token."""
    num_rows, num_tiles = values.shape
    outputs = values.new_empty(num_rows), winners.new_empty(num_rows, dtype=torch.int64)
    sizes = num_tiles, triton.next_power_of_2(max(num_tiles, 256)), NON_FINITE
    launch(pick_kernel, (num_rows,), *outputs, values, winners, *sizes)
    return outputs


@triton.jit(do_not_specialize=["num_tiles"])
def pick_kernel(
    best, tokens, values, winners, num_tiles, TILES: tl.constexpr, NON_FINITE: tl.constexpr,
):  # fmt: skip
    row, tiles = tl.program_id(0), tl.arange(0, TILES)
    found = tl.load(values + row * num_tiles + tiles, tiles < num_tiles, other=float("-inf"))
    top = tl.max(found, axis=0)
    token = tl.load(winners + row * num_tiles + tl.argmax(found, axis=0))
    tl.store(best + row, top)
    tl.store(tokens + row, tl.where(tl.abs(top) < float("inf"), token, NON_FINITE))


@op("ahead")
def try_cutoffs(
    ahead: Tensor, logits: Tensor,
    best: Tensor, temperatures: Tensor, top_k: Tensor, top_p: Tensor, number: int,
) -> None:  # fmt: skip
    """Passes 0 to 7 are top-k's. Passes 8 to 15 are top-p's, among the tokens that top-k keeps."""
    options = best, temperatures, top_k, top_p
    is_top_p, done = divmod(number, PASSES.value)
    sizes = logits.shape[1], done, bool(is_top_p), TILE
    launch(cutoff_kernel, _grid(logits), ahead, logits, *options, *sizes)


@triton.jit(do_not_specialize=["done"])
def cutoff_kernel(
    ahead, logits, best, temperatures, top_k, top_p,
    vocab_size, done, IS_TOP_P: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """For each value of the cut-off's next digit, add up what this tile has ahead of it.

    A token's gap is how far its score is behind the best. Floats from 0 up are in the same order
    as their bits, so the widest gap to keep can be found digit by digit, with no sort.
    """
    row = tl.program_id(0)
    temperature = tl.load(temperatures + row).to(tl.float32)
    k, p = tl.load(top_k + row), tl.load(top_p + row)
    if (temperature == 0) | (p >= 1 if IS_TOP_P else k >= vocab_size):
        return
    _, scores = load_scores(logits, vocab_size, TILE)
    gaps = tl.abs(tl.load(best + row) - scores)
    bits = gaps.to(tl.int32, bitcast=True)
    ahead += row * 2 * PASSES * DIGITS
    if IS_TOP_P:
        is_kept = bits <= find_cutoff(ahead, PASSES, k)
        weights = tl.where(is_kept, tl.exp(-gaps / temperature), 0.0)
        ahead += PASSES * DIGITS
        cutoff = find_cutoff(ahead, done, p * total_weight(ahead))
    else:
        weights = tl.full([TILE], 1, tl.float32)
        cutoff = find_cutoff(ahead, done, k)
    shift, digits = 28 - 4 * done, tl.arange(0, DIGITS)
    is_ahead = (bits >> shift)[None, :] < ((cutoff >> shift) + digits)[:, None]  # [DIGITS, TILE]
    sums = tl.sum(tl.where(is_ahead, weights[None, :], 0.0), axis=1)
    # In float64, the order in which the tiles arrive is far below float32's rounding.
    tl.atomic_add(ahead + done * DIGITS + digits, sums.to(tl.float64), sem="relaxed")


@triton.jit
def find_cutoff(ahead, done, enough):
    """After `done` passes, the bits of the widest gap that has less than `enough` ahead of it.

    A row without top-k has added nothing to `ahead`, so its cut-off keeps every token.
    """
    places = tl.arange(0, PASSES * DIGITS)
    sets_sign = (places >= 8) & (places < DIGITS)
    counts = (places < done * DIGITS) & (places % DIGITS > 0) & ~sets_sign
    fits = counts & (tl.load(ahead + places, counts, other=0.0) < enough)
    return tl.sum(fits.to(tl.int32) << (28 - 4 * (places // DIGITS)), axis=0)


@triton.jit
def total_weight(ahead):
    """No gap is negative, so all are ahead of the first pass's last try."""
    return tl.load(ahead + DIGITS - 1)


@op()
def race_in_tiles(
    logits: Tensor,
    best: Tensor, temperatures: Tensor, top_k: Tensor, top_p: Tensor,
    ahead: Tensor | None, seeds: Tensor, positions: Tensor,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    outputs = _one_for_each_tile(logits)
    inputs = logits, best, temperatures, top_k, top_p, ahead, seeds, positions
    launch(race_kernel, _grid(logits), *outputs, *inputs, logits.shape[1], TILE)
    return outputs


@triton.jit
def race_kernel(
    values, winners, logits, best, temperatures, top_k, top_p,
    ahead, seeds, positions, vocab_size, TILE: tl.constexpr,
):  # fmt: skip
    """Gumbel-max. A greedy row, or one that is not finite, gets its first result again."""
    row = tl.program_id(0)
    token_ids, scores = load_scores(logits, vocab_size, TILE)
    top, temperature = tl.load(best + row), tl.load(temperatures + row).to(tl.float32)
    if (temperature > 0) & (tl.abs(top) < float("inf")):
        gaps = tl.abs(top - scores)
        noise = gumbel_noise(tl.load(seeds + row), tl.load(positions + row), token_ids)
        scores = noise - gaps / temperature
        if ahead is not None:
            by_k, p = ahead + row * 2 * PASSES * DIGITS, tl.load(top_p + row)
            by_p = by_k + PASSES * DIGITS
            cutoff = find_cutoff(by_k, PASSES, tl.load(top_k + row))
            if p < 1:
                cutoff = tl.minimum(cutoff, find_cutoff(by_p, PASSES, p * total_weight(by_p)))
            scores = tl.where(gaps.to(tl.int32, bitcast=True) <= cutoff, scores, float("-inf"))
    store_winner(values, winners, scores, TILE)


@triton.jit
def gumbel_noise(seed, position, token_ids):
    """The reference's hash, bit for bit. The logarithms are float32, as float64 is slow here."""
    stream = scramble(scramble(seed.to(tl.uint64)) + position.to(tl.uint64))
    bits = (scramble(stream + token_ids.to(tl.uint64)) & (2**52 - 1)).to(tl.int64)
    uniform = (bits.to(tl.float32) + 0.5) * 2.0**-52
    # The draws that win are those nearest 1, where float32 is coarsest. There, -log(1 - rest)
    # comes from its series, and `rest` from the integer.
    rest = ((2**52 - 1 - bits).to(tl.float32) + 0.5) * 2.0**-52
    series = rest * (1 + rest * (1 / 2 + rest * (1 / 3 + rest * (1 / 4 + rest * (1 / 5)))))
    return -tl.log(tl.where(rest < 1 / 16, series, -tl.log(uniform)))


@triton.jit
def scramble(x):
    """SplitMix64, on uint64."""
    x = (x + 1) * 0x9E3779B97F4A7C15
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return x ^ (x >> 31)


def _grid(logits: Tensor) -> tuple[int, int]:
    return len(logits), triton.cdiv(logits.shape[1], TILE)


def _one_for_each_tile(logits: Tensor) -> tuple[Tensor, Tensor]:
    values = logits.new_empty(_grid(logits), dtype=torch.float32)
    return values, torch.empty_like(values, dtype=torch.int32)
