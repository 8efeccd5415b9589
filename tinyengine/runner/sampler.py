"""Pick a token for each row of logits, with no state and no look at the device's values."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tinyengine.config import SamplingParams
from tinyengine.protocol import NON_FINITE
from tinyengine.runner.device import next_power_of_two

GREEDY_TEMPERATURE = 1e-4  # at or below this, only rounding could tell sampling from greedy


@dataclass(frozen=True)
class SamplingBatch:
    """The options of N rows. A stage that no row needs is switched off for the whole batch."""

    temperature: Tensor  # [N] 0 for a greedy row
    seed: Tensor  # [N]
    top_k: Tensor  # [N]
    top_p: Tensor  # [N]
    repetition_penalty: Tensor  # [N]
    seen: Tensor | None  # [N, vocab] tokens in the prompt or the output so far
    any_random: bool
    num_ranked: int  # how many of the best logits top-k and top-p have to look at
    num_logprobs: int  # the chosen token and the best few, or 0

    def mark_seen(self, tokens: Tensor) -> None:
        if self.seen is not None:
            self.seen.scatter_(1, tokens[:, None], True)


def build_sampling_batch(
    params: Sequence[SamplingParams], histories: Sequence[Sequence[int]], vocab_size: int
) -> SamplingBatch:
    """Sizes are rounded up to powers of two, so that similar batches can share a graph."""
    temperature = [p.temperature if p.temperature > GREEDY_TEMPERATURE else 0 for p in params]
    top_k = [p.top_k if p.top_k and 0 < p.top_k < vocab_size else vocab_size for p in params]
    ranked = [
        next_power_of_two(k)
        for p, t, k in zip(params, temperature, top_k, strict=True)
        if t > 0 and (k < vocab_size or p.top_p < 1)
    ]
    logprobs = [1 + next_power_of_two(p.logprobs) for p in params if p.logprobs is not None]
    seen = None
    if penalised := [row for row, p in enumerate(params) if p.repetition_penalty != 1]:
        seen = torch.zeros(len(params), vocab_size, dtype=torch.bool)
        for row in penalised:
            seen.numpy()[row, list(histories[row])] = True
    return SamplingBatch(
        temperature=torch.tensor(temperature, dtype=torch.float64),
        seed=torch.tensor([p.seed or 0 for p in params]),
        top_k=torch.tensor(top_k),
        top_p=torch.tensor([p.top_p for p in params], dtype=torch.float64),
        repetition_penalty=torch.tensor([p.repetition_penalty for p in params], dtype=torch.double),
        seen=seen,
        any_random=any(temperature),
        num_ranked=min(max(ranked, default=0), vocab_size),
        num_logprobs=min(max(logprobs, default=0), 1 + vocab_size),
    )


def sample(logits: Tensor, positions: Tensor, batch: SamplingBatch) -> Tensor:
    """logits [N, vocab] -> the tokens [N] that will stand at `positions` [N]."""
    scores = _widen(logits)
    if batch.seen is not None:
        penalty = batch.repetition_penalty[:, None].to(scores.dtype)
        penalised = torch.where(scores > 0, scores / penalty, scores * penalty)
        scores = torch.where(batch.seen, penalised, scores)
    best, tokens = scores.max(dim=-1)
    if batch.any_random:
        is_random = batch.temperature > 0
        scores = (scores - best[:, None]) / torch.where(is_random, batch.temperature, 1)[:, None]
        if batch.num_ranked:
            scores = scores.masked_fill(scores < _lowest_kept(scores, batch), -torch.inf)
        # Gumbel-max: the best of score + noise is an exact draw from softmax(scores).
        noise = gumbel_noise(batch.seed, positions, scores.shape[1])
        tokens = torch.where(is_random, (scores + noise).argmax(dim=-1), tokens)
    return torch.where(best.isfinite(), tokens, NON_FINITE)  # max() passes any NaN on


def top_logprobs(logits: Tensor, tokens: Tensor, count: int) -> Tensor:
    """[N, count, 2] pairs of (token id, logprob): the chosen token, then the best in order."""
    if count == 0:
        return logits.new_empty(len(logits), 0, 2, dtype=torch.float64)
    logprobs = _widen(logits).log_softmax(dim=-1)
    ids = torch.cat([tokens.clamp(min=0)[:, None], logprobs.topk(count - 1).indices], dim=1)
    return torch.stack([ids.double(), logprobs.gather(1, ids).double()], dim=-1)


def gumbel_noise(seeds: Tensor, positions: Tensor, vocab_size: int) -> Tensor:
    """[N, vocab] noise that is a pure function of (seed, position, token id).

    A generator would have state, which a preemption, a rejected draft or a graph could lose.
    """
    rows = _scramble(_scramble(seeds) + positions)
    bits = _scramble(rows[:, None] + torch.arange(vocab_size, device=seeds.device))
    uniform = (bits & (2**52 - 1)).double().add_(0.5).mul_(2.0**-52)  # never 0 or 1
    return uniform.log_().neg_().log_().neg_()


def _scramble(x: Tensor) -> Tensor:
    """The SplitMix64 hash (Steele, Lea and Flood, 2014), on int64 that wraps around."""
    x = x + 1
    for multiplier, shift in (
        (0x9E3779B97F4A7C15, 30),
        (0xBF58476D1CE4E5B9, 27),
        (0x94D049BB133111EB, 31),
    ):
        x *= multiplier - 2**64  # the same bits, as a signed number
        x ^= (x >> shift).bitwise_and_(2 ** (64 - shift) - 1)  # the mask drops copies of the sign
    return x


def _lowest_kept(scores: Tensor, batch: SamplingBatch) -> Tensor:
    """[N, 1] the lowest score that passes top-k and then top-p. Scores that tie with it pass."""
    ranked = scores.topk(batch.num_ranked).values  # [N, ranked], best first
    in_top_k = torch.arange(batch.num_ranked, device=scores.device) < batch.top_k[:, None]
    probs = ranked.masked_fill(~in_top_k, -torch.inf).softmax(dim=-1)
    mass_before = probs.cumsum(dim=-1) - probs  # 0 for the best token, so it is always kept
    kept = in_top_k & (mass_before < batch.top_p[:, None])
    lowest = ranked.masked_fill(~kept, torch.inf).amin(dim=-1)
    keeps_all = (batch.top_k == scores.shape[1]) & (batch.top_p == 1)
    return lowest.masked_fill(keeps_all, -torch.inf)[:, None]


def _widen(logits: Tensor) -> Tensor:
    return logits.to(torch.promote_types(logits.dtype, torch.float32))
