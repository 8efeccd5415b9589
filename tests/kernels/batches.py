"""Inputs that both sets of kernels are tried on."""

import math

import torch

from tinyengine import SamplingParams
from tinyengine.runner.sampler import build_sampling_batch

ADJUSTMENTS = [
    {"logit_bias": {0: 4}},
    {"min_p": 0.3},
    {"frequency_penalty": -1.5, "presence_penalty": 0.5},
    {"min_p": 0.05, "presence_penalty": 2, "logit_bias": {0: 7}},
]


def fenced(*shape, **options):
    """Random numbers in a view with NaN after each row, so that reading too far shows."""
    whole = torch.full((*shape[:-1], shape[-1] + 40), math.nan, **options)
    return whole[..., : shape[-1]].normal_()


def mixed_batch(rows, vocab_size, adjusted=True):
    """Without `adjusted`, it has only the options that the Triton kernels fuse."""
    params = [
        SamplingParams(
            temperature=[0, 0.3, 1, 2.5, 0.8][row % 5],
            top_k=[None, 1, 5, 40][row % 4],
            top_p=[1, 0.9, 0.2][row % 3],
            repetition_penalty=[1, 1, 1, 1, 1, 1.7, 0.6][row % 7],
            seed=2**63 - 1 - row,
            **(ADJUSTMENTS[row % 11] if adjusted and row % 11 < len(ADJUSTMENTS) else {}),
        )
        for row in range(rows)
    ]
    history = [*range(0, vocab_size, 3), *range(0, vocab_size, 6)]
    return build_sampling_batch(params, [history] * rows, [vocab_size // 6] * rows, vocab_size)
