"""The input of a plan that is not all decodes: any mix of prefill chunks, decodes and drafts."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from torch import Tensor

from tinyengine.attention.metadata import AttentionMetadata
from tinyengine.runner.batch import RequestState
from tinyengine.runner.prompt_logprobs import Scoring, build_scoring
from tinyengine.sampling.batch import SamplingBatch, build_sampling_batch
from tinyengine.utils.tensors import tensor


@dataclass(frozen=True)
class MixedStep:
    """One forward pass over T tokens, and a sample after N of them."""

    input_ids: Tensor  # [T]
    metadata: AttentionMetadata
    sample_indices: Tensor  # [N] in the flat batch
    sample_positions: Tensor  # [N] where each sampled token will stand in its request
    sampling: SamplingBatch
    scoring: Scoring | None  # for `prompt_logprobs`


def build_mixed_step(
    requests: Sequence[RequestState], metadata: AttentionMetadata, vocab_size: int
) -> MixedStep:
    # A request samples from the last `num_samples` of its tokens in the flat batch.
    indices, params, histories, prompt_lens = [], [], [], []
    ends = accumulate(len(request.input_ids) for request in requests)
    for request, end in zip(requests, ends, strict=True):
        for num_drafts in range(request.num_samples):
            indices.append(end - request.num_samples + num_drafts)
            params.append(request.params)
            histories.append(request.token_ids + request.draft_token_ids[:num_drafts])
            prompt_lens.append(request.num_prompt_tokens)
    return MixedStep(
        input_ids=tensor([token for request in requests for token in request.input_ids]),
        metadata=metadata,
        sample_indices=tensor(indices),
        sample_positions=tensor([len(history) for history in histories]),
        sampling=build_sampling_batch(params, histories, prompt_lens, vocab_size),
        scoring=build_scoring(requests),
    )
