"""What changes a row's scores before its token is drawn: a bias, three penalties, and `min_p`.

They apply in that order, as in vLLM. An option that no row has gets no tensor, and costs nothing.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tinyengine.config import SamplingParams
from tinyengine.kernels.interface import SamplingBatch


def adjust(scores: Tensor, batch: SamplingBatch) -> Tensor:
    """[N, vocab] -> [N, vocab]"""
    if batch.bias is not None:
        scores = scores + batch.bias
    if batch.seen is not None:
        penalty = batch.repetition_penalty[:, None].to(scores.dtype)
        penalised = torch.where(scores > 0, scores / penalty, scores * penalty)
        scores = torch.where(batch.seen, penalised, scores)
    if batch.counts is not None and batch.count_penalties is not None:
        frequency, presence = batch.count_penalties.T[:, :, None]
        scores = scores - frequency * batch.counts - presence * (batch.counts > 0)
    if batch.max_gap is not None:
        gaps = scores.amax(dim=-1, keepdim=True) - scores
        scores = scores.masked_fill(gaps > batch.max_gap[:, None], -torch.inf)
    return scores


def build_adjustments(
    params: Sequence[SamplingParams],
    histories: Sequence[Sequence[int]],
    prompt_lens: Sequence[int],
    vocab_size: int,
) -> dict[str, Tensor]:
    """The fields of a `SamplingBatch` that some row needs. A history is a prompt and its output."""
    shape, arrays = (len(params), vocab_size), {}
    if biased := [(row, p.logit_bias) for row, p in enumerate(params) if p.logit_bias]:
        arrays["bias"] = np.zeros(shape, np.float32)
        for row, bias in biased:
            arrays["bias"][row, list(bias)] = list(bias.values())
    if rows := [row for row, p in enumerate(params) if p.repetition_penalty != 1]:
        arrays["seen"] = np.zeros(shape, np.bool_)
        for row in rows:
            arrays["seen"][row, list(histories[row])] = True
    if rows := [row for row, p in enumerate(params) if p.frequency_penalty or p.presence_penalty]:
        pairs = [(p.frequency_penalty, p.presence_penalty) for p in params]
        arrays["count_penalties"] = np.array(pairs, np.float32)
        arrays["counts"] = np.zeros(shape, np.float32)
        for row in rows:
            np.add.at(arrays["counts"][row], list(histories[row][prompt_lens[row] :]), 1)
    if any(p.min_p and p.temperature for p in params):
        # A token's probability over the best one's is exp(-gap / temperature).
        gaps = [-math.log(p.min_p) * p.temperature if p.min_p else math.inf for p in params]
        arrays["max_gap"] = np.array(gaps, np.float32)
    return {name: torch.from_numpy(array) for name, array in arrays.items()}
