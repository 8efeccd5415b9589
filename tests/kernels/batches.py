"""Inputs that both sets of kernels are tried on."""

import math

import torch

from tinyengine import SamplingParams
from tinyengine.sampling.batch import build_sampling_batch


def fenced(*shape, **options):
    """Random numbers in a view with NaN after each row, so that reading too far shows."""
    whole = torch.full((*shape[:-1], shape[-1] + 40), math.nan, **options)
    return whole[..., : shape[-1]].normal_()


def mixed_batch(rows, vocab_size):
    """Every mix of a temperature, top-k and top-p."""
    params = [
        SamplingParams(
            temperature=[0, 0.3, 1, 2.5, 0.8][row % 5],
            top_k=[None, 1, 5, 40][row % 4],
            top_p=[1, 0.9, 0.2][row % 3],
            seed=2**63 - 1 - row,
        )
        for row in range(rows)
    ]
    return build_sampling_batch(params, [[]] * rows, [0] * rows, vocab_size)
