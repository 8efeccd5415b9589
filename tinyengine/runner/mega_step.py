"""The mega-step: many decode steps for one plan, with the host doing nothing in between.

The host builds a `Window` once. Each step then changes it in place, on the device, into the
next step's input. The host reads the tokens back at the end.

The idea is the prototype's: https://gist.github.com/shunting314/faa70cfa93ee5da4b6996c5d7b523982
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tinyengine.attention.metadata import AttentionMetadata, advance_metadata
from tinyengine.kernels.interface import Kernels, SamplingBatch, next_power_of_two
from tinyengine.protocol import NO_TOKEN, NON_FINITE
from tinyengine.runner.batch import RequestState
from tinyengine.runner.device import tensor
from tinyengine.runner.sampler import build_sampling_batch

STOCK_DELTA = advance_metadata  # the one that a fused kernel stands for
USUAL_STOPS = 7  # every window has room for these, so that most requests share a graph


@dataclass(frozen=True)
class Window:
    """All that R decoding requests need for up to S steps."""

    input_ids: Tensor  # [R] each row's newest token
    metadata: AttentionMetadata
    sampling: SamplingBatch
    active: Tensor  # [R] False once a row has ended, and for padding
    max_lens: Tensor  # [R]
    stop_token_ids: Tensor  # [R, stops]
    step: Tensor  # [1] on the device, because a graph would freeze a Python integer
    tokens: Tensor  # [S, R] the results
    logprobs: Tensor  # [S, R, count, 2]


def decode_step(
    window: Window, get_logits: Callable[[Tensor, AttentionMetadata], Tensor], kernels: Kernels
) -> None:
    """One step. It reads no value and rebinds no name, so it can be captured and replayed."""
    # Forward and sample. The new token's position is the length so far.
    logits = get_logits(window.input_ids, window.metadata)
    tokens = kernels.sample(logits, window.metadata.seq_lens, window.sampling)
    if count := window.sampling.num_logprobs:
        logprobs = kernels.top_logprobs(logits, tokens, count)
        window.logprobs.index_copy_(0, window.step, logprobs[None])
    fused = kernels.finish_step if advance_metadata is STOCK_DELTA else None
    (fused or finish_step)(window, tokens)


def finish_step(window: Window, tokens: Tensor) -> None:
    """Turn the window into the next step's input, given this step's tokens [R]."""
    metadata, active = window.metadata, window.active

    # Store.
    window.tokens.index_copy_(0, window.step, torch.where(active, tokens, NO_TOKEN)[None])
    window.step.add_(1)

    # Test for the end. A row cannot leave the batch, so it freezes instead.
    stopped = (tokens[:, None] == window.stop_token_ids).any(dim=1)
    full = metadata.seq_lens + 1 >= window.max_lens
    active.logical_and_(~(stopped | full))

    # Feed back, and apply the delta.
    window.input_ids.copy_(torch.where(active, tokens, window.input_ids))
    window.sampling.mark_seen(window.input_ids)
    advance_metadata(metadata, active)


def run_window(window: Window, step: Callable[[], None], num_steps: int) -> int:
    """Run `step`, which is `decode_step` or a graph of it, and return how many times it ran."""
    for steps_run in range(1, num_steps + 1):
        step()
        # On a GPU, looking at `active` would make the host wait for the device.
        if window.active.is_cpu and not window.active.any():
            return steps_run
    return num_steps


def build_window(
    requests: Sequence[RequestState], metadata: AttentionMetadata, max_steps: int, vocab_size: int
) -> Window:
    params, histories = [r.params for r in requests], [r.token_ids for r in requests]
    prompt_lens = [request.num_prompt_tokens for request in requests]
    sampling = build_sampling_batch(params, histories, prompt_lens, vocab_size)
    max_lens = tensor([request.max_len for request in requests])
    # NON_FINITE pads the stop ids, and every row has it, since it ends a row as they do.
    width = next_power_of_two(1 + max(USUAL_STOPS, *(len(p.stop_token_ids) for p in params)))
    stops = [[*p.stop_token_ids] + [NON_FINITE] * (width - len(p.stop_token_ids)) for p in params]
    results = (max_steps, len(requests))
    return Window(
        input_ids=tensor([request.input_ids[0] for request in requests]),
        metadata=metadata,
        sampling=sampling,
        active=metadata.seq_lens < max_lens,
        max_lens=max_lens,
        stop_token_ids=tensor(stops),
        step=torch.zeros(1, dtype=torch.int64),
        tokens=torch.full(results, NO_TOKEN),
        logprobs=torch.zeros(*results, sampling.num_logprobs, 2, dtype=torch.float64),
    )
