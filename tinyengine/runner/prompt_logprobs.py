"""`prompt_logprobs`: how likely the model found each token of a prompt, given those before it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from tinyengine.kernels.interface import Kernels
from tinyengine.protocol import Logprobs
from tinyengine.runner.batch import RequestState

# All the logits of a 2,048-token chunk would take 1.2 GB with Qwen's vocabulary, so they are made
# a few rows at a time.
SCORED_AT_ONCE = 64
ReadScores = Callable[[], dict[int, dict[int, Logprobs]]]  # by request id, and then by position


class Owner(NamedTuple):
    """One request's share of the scored tokens."""

    request_id: int
    positions: range  # in its prompt, of the tokens that this pass scores
    num_best: int


@dataclass(frozen=True)
class Scoring:
    """The P prompt tokens that one forward pass scores."""

    token_ids: Tensor  # [P]
    indices: Tensor  # [P] in the flat batch, of the token before each
    owners: list[Owner]

    def run(
        self, hidden: Tensor, get_logits: Callable[[Tensor], Tensor], kernels: Kernels
    ) -> ReadScores:
        """`hidden` is the flat batch's, [T, hidden]. What it returns waits for the device."""
        count = 1 + max(owner.num_best for owner in self.owners)
        # Made first: small results kept between the large logits would fragment the heap.
        pairs = hidden.new_empty(len(self.indices), count, 2, dtype=torch.float64)
        for start in range(0, len(pairs), SCORED_AT_ONCE):
            rows = slice(start, start + SCORED_AT_ONCE)
            logits = get_logits(hidden[self.indices[rows]])
            pairs[rows] = kernels.top_logprobs(logits, self.token_ids[rows], count)
            del logits  # before the next are made
        return partial(self._read, pairs)

    def _read(self, pairs: Tensor) -> dict[int, dict[int, Logprobs]]:
        parts = pairs.cpu().split([len(owner.positions) for owner in self.owners])
        return {
            request_id: dict(zip(positions, as_dicts(part[:, : 1 + best].tolist()), strict=True))
            for (request_id, positions, best), part in zip(self.owners, parts, strict=True)
        }


def build_scoring(requests: Sequence[RequestState]) -> Scoring | None:
    """`requests` are in the order of the flat batch."""
    token_ids: list[int] = []
    indices: list[int] = []
    owners, start = [], 0
    for request in requests:
        num_best, first = request.params.prompt_logprobs, request.num_computed_tokens + 1
        # One that has output is back from a preemption, and has had its scores.
        if num_best is not None and len(request.token_ids) == request.num_prompt_tokens:
            tokens = request.token_ids[first : first + len(request.input_ids)]
            token_ids += tokens
            indices += range(start, start + len(tokens))
            owners.append(Owner(request.request_id, range(first, first + len(tokens)), num_best))
        start += len(request.input_ids)
    return Scoring(torch.tensor(token_ids), torch.tensor(indices), owners) if token_ids else None


def as_dicts(pairs: list[list[list[float]]]) -> list[Logprobs]:
    """From [tokens, count, 2], where each pair is a token id and its logprob."""
    return [{int(token): logprob for token, logprob in position} for position in pairs]
