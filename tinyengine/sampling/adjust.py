"""What changes a row's scores before its token is drawn: a bias, three penalties, and `min_p`.

They apply in that order, as in vLLM. This is PyTorch code for all kernels and devices. An option
that no row has gets no tensor, and costs nothing.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from tinyengine.config import SamplingParams


@dataclass(frozen=True)
class Adjustments:
    """The options of N rows. Each is a tensor, since a graph would freeze a Python number."""

    bias: Tensor | None = None  # [N, vocab]
    repetition_penalty: Tensor | None = None  # [N, 1]
    seen: Tensor | None = None  # [N, vocab] tokens in the prompt or the output so far
    count_penalties: Tensor | None = None  # [N, 2] for frequency and for presence
    counts: Tensor | None = None  # [N, vocab] how often each token is in the output
    max_gap: Tensor | None = None  # [N, 1] `min_p`, as how far a score may be behind the best

    def adjust(self, scores: Tensor) -> Tensor:
        """[N, vocab] -> [N, vocab]. It runs inside a graph, so it may not read a tensor's value."""
        if self.bias is not None:
            scores = scores + self.bias
        if self.seen is not None and self.repetition_penalty is not None:
            penalty = self.repetition_penalty.to(scores.dtype)
            penalised = torch.where(scores > 0, scores / penalty, scores * penalty)
            scores = torch.where(self.seen, penalised, scores)
        if self.counts is not None and self.count_penalties is not None:
            frequency, presence = self.count_penalties.T[:, :, None]
            scores = scores - frequency * self.counts - presence * (self.counts > 0)
        if self.max_gap is not None:
            gaps = scores.amax(dim=-1, keepdim=True) - scores
            scores = scores.masked_fill(gaps > self.max_gap, -torch.inf)
        return scores

    def advance(self, tokens: Tensor) -> None:
        """Inside a window, take each row's new token [N] into account, in place."""
        if self.seen is not None:
            self.seen.scatter_(1, tokens[:, None], True)
        if self.counts is not None:
            self.counts.scatter_add_(1, tokens[:, None], self.counts.new_ones(len(tokens), 1))

    def state(self) -> list[Tensor]:
        """The tensors that `advance` changes."""
        return [one for one in (self.seen, self.counts) if one is not None]


def build_adjustments(
    params: Sequence[SamplingParams],
    histories: Sequence[Sequence[int]],
    prompt_lens: Sequence[int],
    vocab_size: int,
) -> Adjustments:
    """A history is a row's prompt and its output so far."""
    shape, arrays = (len(params), vocab_size), {}
    if biased := [(row, p.logit_bias) for row, p in enumerate(params) if p.logit_bias]:
        arrays["bias"] = np.zeros(shape, np.float32)
        for row, bias in biased:
            arrays["bias"][row, list(bias)] = list(bias.values())
    if rows := [row for row, p in enumerate(params) if p.repetition_penalty != 1]:
        arrays["repetition_penalty"] = np.array([[p.repetition_penalty] for p in params])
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
        gaps = [[-math.log(p.min_p) * p.temperature if p.min_p else math.inf] for p in params]
        arrays["max_gap"] = np.array(gaps, np.float32)
    return Adjustments(**{name: torch.from_numpy(array) for name, array in arrays.items()})
