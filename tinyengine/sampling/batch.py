"""The requests' sampling options as tensors."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from tinyengine.config import SamplingParams
from tinyengine.sampling.adjust import Adjustments, build_adjustments
from tinyengine.utils.tensors import next_power_of_two, tensor

GREEDY_TEMPERATURE = 1e-4  # at or below this, only rounding could tell sampling from greedy


@dataclass(frozen=True)
class SamplingBatch:
    """The options of N rows. A stage that no row needs is switched off for the whole batch."""

    adjustments: Adjustments
    temperature: Tensor  # [N] 0 for a greedy row
    seed: Tensor  # [N]
    top_k: Tensor  # [N]
    top_p: Tensor  # [N]
    random_rows: Tensor  # [M] the rows with a temperature; the last may be repeated as padding
    num_ranked: int  # how many of the best logits top-k has to look at
    any_top_p: bool
    num_logprobs: int  # the chosen token and the best few, or 0


def build_sampling_batch(
    params: Sequence[SamplingParams],
    histories: Sequence[Sequence[int]],
    prompt_lens: Sequence[int],
    vocab_size: int,
) -> SamplingBatch:
    """Sizes are rounded up to powers of two, so that similar batches can share a graph."""
    temperature = [p.temperature if p.temperature > GREEDY_TEMPERATURE else 0 for p in params]
    top_k = [p.top_k if p.top_k and 0 < p.top_k < vocab_size else vocab_size for p in params]
    random = [row for row, t in enumerate(temperature) if t]
    padding = random[-1:] * (min(next_power_of_two(len(random)), len(params)) - len(random))
    ranked = [next_power_of_two(top_k[row]) for row in random if top_k[row] < vocab_size]
    logprobs = [1 + next_power_of_two(p.logprobs) for p in params if p.logprobs is not None]
    return SamplingBatch(
        adjustments=build_adjustments(params, histories, prompt_lens, vocab_size),
        temperature=tensor(temperature, np.float64),
        seed=tensor([p.seed or 0 for p in params]),
        top_k=tensor(top_k),
        top_p=tensor([p.top_p for p in params], np.float64),
        random_rows=tensor(random + padding),
        num_ranked=min(max(ranked, default=0), vocab_size),
        any_top_p=any(params[row].top_p < 1 for row in random),
        num_logprobs=min(max(logprobs, default=0), 1 + vocab_size),
    )
