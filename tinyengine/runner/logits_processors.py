"""`logits_processors`: the host steps in between the forward pass and the sampler."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tinyengine.runner.batch import RequestState
from tinyengine.runner.mega_step import Window
from tinyengine.utils.tensors import tensor


class LogitsProcessing:
    """Calls the processors of one plan's requests. `requests` has one for each row of logits."""

    def __init__(self, requests: Sequence[RequestState]) -> None:
        self.rows = {row: one for row, one in enumerate(requests) if one.params.logits_processors}
        self.input_ids = {row: tensor([one.token_ids]) for row, one in self.rows.items()}
        self.errors: dict[int, Exception] = {}  # by request id

    def apply(self, logits: Tensor) -> Tensor:
        """[N, vocab] -> [N, vocab]. `logits` stays as it is, since the logprobs come from it."""
        if not self.rows:
            return logits
        scores = logits.clone()
        for row, request in self.rows.items():
            try:
                scores[row] = self._process(row, scores[row : row + 1])[0]
            except Exception as error:  # a NaN ends this row, and no other
                self.errors[request.request_id] = error
                scores[row] = torch.nan
        return scores

    def apply_in_window(self, window: Window, logits: Tensor) -> Tensor:
        """First catch up with what the last step did. On a GPU, that is a host-device sync."""
        state = torch.stack([window.active, window.metadata.seq_lens, window.input_ids]).cpu()
        active, seq_lens, newest = state
        self.rows = {row: request for row, request in self.rows.items() if active[row]}
        for row in self.rows:
            if self.input_ids[row].shape[1] < seq_lens[row]:
                self.input_ids[row] = torch.cat([self.input_ids[row], newest[row].view(1, 1)], 1)
        return self.apply(logits)

    def _process(self, row: int, scores: Tensor) -> Tensor:
        input_ids, shape = self.input_ids[row].to(scores.device, copy=True), scores.shape
        for processor in self.rows[row].params.logits_processors:
            scores = processor(input_ids, scores)
            if not isinstance(scores, Tensor) or scores.shape != shape:
                found = list(scores.shape) if isinstance(scores, Tensor) else type(scores).__name__
                raise TypeError(f"a logits processor must return scores {list(shape)}, not {found}")
        return scores
