"""The ops that a model and the sampler call. `torch_ops.py` says what each one means."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

ACTIVATIONS = {  # a config's name -> the ops'
    "silu": "silu",
    "relu": "relu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


def next_power_of_two(n: int) -> int:
    return 1 << max(0, n - 1).bit_length()


@dataclass(frozen=True)
class SamplingBatch:
    """The options of N rows. A stage that no row needs is switched off for the whole batch."""

    temperature: Tensor  # [N] 0 for a greedy row
    seed: Tensor  # [N]
    top_k: Tensor  # [N]
    top_p: Tensor  # [N]
    repetition_penalty: Tensor  # [N]
    random_rows: Tensor  # [M] the rows with a temperature; the last may be repeated as padding
    num_ranked: int  # how many of the best logits top-k has to look at
    any_top_p: bool
    num_logprobs: int  # the chosen token and the best few, or 0
    # For `adjustments.py`.
    bias: Tensor | None = None  # [N, vocab]
    seen: Tensor | None = None  # [N, vocab] tokens in the prompt or the output so far
    counts: Tensor | None = None  # [N, vocab] how often each token is in the output
    count_penalties: Tensor | None = None  # [N, 2] for frequency and for presence
    max_gap: Tensor | None = None  # [N] `min_p`, as how far a score may be behind the best

    def mark_seen(self, tokens: Tensor) -> None:
        if self.seen is not None:
            self.seen.scatter_(1, tokens[:, None], True)
        self.add_to_counts(tokens)

    def add_to_counts(self, tokens: Tensor) -> None:
        if self.counts is not None:
            self.counts.scatter_add_(1, tokens[:, None], self.counts.new_ones(len(tokens), 1))


@dataclass(frozen=True)
class Kernels:
    """One implementation of every op."""

    name: str
    pack: Callable[[Tensor, torch.dtype], Any]
    product: Callable[[Tensor, Any, Tensor | None], Tensor]
    add_norm: Callable[[Tensor, Tensor | None, Tensor, Tensor | None, float], tuple[Tensor, Tensor]]
    rotation: Callable[[Tensor, Tensor, torch.dtype], Tensor]
    norm_rotate: Callable[[Tensor, Tensor, Tensor, Tensor | None, float], tuple[Tensor, Tensor]]
    activate: Callable[[Tensor, str, bool], Tensor]
    sample: Callable[[Tensor, Tensor, SamplingBatch], Tensor]
    top_logprobs: Callable[[Tensor, Tensor, int], Tensor]
    # A fused form of `mega_step.finish_step`, if there is one.
    finish_step: Callable[[Any, Tensor], None] | None = None
    # The batch without the facts that `sample` ignores, so that more batches share a graph.
    simplify: Callable[[SamplingBatch], SamplingBatch] | None = None
