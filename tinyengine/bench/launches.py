"""Count the launches of a decode step. On a fast GPU, they are what a small model waits for."""

from typing import Any

import torch

from tinyengine.config import SamplingParams
from tinyengine.kernels.recording import Recording
from tinyengine.runner.batch import RequestState
from tinyengine.runner.device import plain_torch, upload
from tinyengine.runner.mega_step import build_window


@plain_torch()
@torch.inference_mode()
def count_launches(runner: Any, batch_size: int, params: SamplingParams) -> int:
    """The ops that one step dispatches, other than views and allocations.

    Each of our kernels is one op. One of PyTorch's can be several kernels, and FlashInfer's are
    not seen. The rows are padding, so only the scratch block is written.
    """
    row = RequestState(-1, runner.batch.padding.row, [0], params, max_len=0, input_ids=[0])
    rows = [row] * batch_size
    window = build_window(
        rows, runner.batch.metadata(rows, [1] * batch_size), 2, runner.model.vocab_size
    )
    window = upload(window, runner.device)
    runner.decode_step(window)  # for whatever is done only once
    with Recording() as recording:
        runner.decode_step(window)
    return len(recording.calls)
