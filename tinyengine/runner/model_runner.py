"""Execute a plan: build its tensors, run the model, sample, and read the tokens back."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from tinyengine.attention.backend import AttentionBackend
from tinyengine.attention.metadata import AttentionMetadata
from tinyengine.config import EngineConfig
from tinyengine.kernels.torch_ops import TORCH_KERNELS
from tinyengine.models.base import Model
from tinyengine.protocol import ModelRunnerOutput, SchedulerOutput, Stats
from tinyengine.runner.batch import PersistentBatch, RequestState
from tinyengine.runner.device import plain_torch, read_back, upload
from tinyengine.runner.graphs import StepGraphs
from tinyengine.runner.mega_step import NO_TOKEN, Window, build_window, decode_step, run_window
from tinyengine.runner.sampler import build_sampling_batch


class ModelRunner:
    def __init__(
        self,
        model: Model,
        config: EngineConfig,
        max_model_len: int,
        num_blocks: int,
        backend: AttentionBackend,
        graphs: StepGraphs | None = None,
    ) -> None:
        self.model, self.config, self.backend, self.graphs = model, config, backend, graphs
        self.max_model_len, self.num_blocks = max_model_len, num_blocks
        self.device = model.device
        self.kernels = getattr(model, "kernels", TORCH_KERNELS)  # a reader's own model has none
        self.kv_cache = backend.spec.new_kv_cache(len(model.layer_ids), num_blocks)
        self.stats = Stats()
        self.reset()

    def reset(self) -> None:
        """Forget every request."""
        self.batch = PersistentBatch(self.config, self.max_model_len)

    def close(self) -> None:
        del self.graphs, self.backend, self.kv_cache, self.model, self.kernels
        if self.device.type == "cuda":
            torch.cuda.empty_cache()

    @plain_torch()
    @torch.inference_mode()
    def execute(self, plan: SchedulerOutput) -> ModelRunnerOutput:
        requests = self.batch.update(plan)
        if all(request.is_decoding for request in requests):
            return self.execute_window(requests, plan.num_steps)
        return self.execute_step(requests)

    def forward(self, input_ids: Tensor, metadata: AttentionMetadata) -> Tensor:
        """input_ids [T] -> hidden states [T, hidden]. It fills the KV cache on the way."""
        attend = self.backend.prepare(metadata, self.kv_cache)
        hidden = self.model.embed(input_ids, metadata.positions)
        return self.model.run_layers(hidden, metadata.positions, attend)

    def get_logits(self, input_ids: Tensor, metadata: AttentionMetadata) -> Tensor:
        return self.model.logits(self.forward(input_ids, metadata))

    def decode_step(self, window: Window) -> None:
        decode_step(window, self.get_logits, self.kernels)

    def execute_window(self, requests: list[RequestState], num_steps: int) -> ModelRunnerOutput:
        """Decode `num_steps` tokens for each request: one upload, the loop, one readback."""
        # The last step applies its delta too, so the block table must reach one token further.
        bounds = [min(request.seq_len + num_steps, self.max_model_len) for request in requests]
        graphs = self.graphs if self.graphs and self.graphs.accept(self) else None
        if graphs:
            bounds = graphs.pad(bounds, self.max_model_len, self.backend.uses_max_seq_lens)
        rows = requests + [self.batch.padding] * (len(bounds) - len(requests))
        metadata = self.batch.metadata(rows, bounds)
        window = build_window(rows, metadata, self.config.mega_step_size, self.model.vocab_size)
        if graphs:
            window, step = graphs.load(window, self.decode_step)
        else:
            window = upload(window, self.device)
            step = partial(self.decode_step, window)

        steps_run = run_window(window, step, num_steps)
        self.stats.forward_passes += steps_run

        tokens, logprobs = self._read_back(window.tokens, window.logprobs)
        output = ModelRunnerOutput({}, {}, steps_run)
        for row, request in enumerate(requests):
            produced = tokens[:, row] != NO_TOKEN
            _report(output, request, tokens[produced, row], logprobs[produced, row])
        return output

    def execute_step(self, requests: list[RequestState]) -> ModelRunnerOutput:
        """One forward pass over any mix of prompt chunks, decodes and drafts."""
        input_ids = torch.tensor([token for request in requests for token in request.input_ids])
        metadata = self.batch.metadata(requests, [request.seq_len for request in requests])
        hidden = self.forward(upload(input_ids, self.device), upload(metadata, self.device))
        self.stats.forward_passes += 1
        return self.sample_step(requests, hidden)

    def sample_step(self, requests: list[RequestState], hidden: Tensor) -> ModelRunnerOutput:
        output = ModelRunnerOutput({request.request_id: [] for request in requests})

        # A request samples from the last `num_samples` of its tokens in the flat batch.
        indices, params, histories = [], [], []
        ends = accumulate(len(request.input_ids) for request in requests)
        for request, end in zip(requests, ends, strict=True):
            for num_drafts in range(request.num_samples):
                indices.append(end - request.num_samples + num_drafts)
                params.append(request.params)
                histories.append(request.token_ids + request.draft_token_ids[:num_drafts])
        if not indices:
            return output
        sampling = build_sampling_batch(params, histories, self.model.vocab_size)
        positions = upload(torch.tensor([len(history) for history in histories]), self.device)
        logits = self.model.logits(hidden[upload(torch.tensor(indices), self.device)])
        sampled = self.kernels.sample(logits, positions, upload(sampling, self.device))
        best = self.kernels.top_logprobs(logits, sampled, sampling.num_logprobs)
        tokens, logprobs = self._read_back(sampled, best)

        start = 0
        for request in requests:
            if request.num_samples:
                end = start + 1 + count_accepted(request.draft_token_ids, tokens[start:])
                _report(output, request, tokens[start:end], logprobs[start:end])
                start += request.num_samples
        return output

    def _read_back(self, tokens: Tensor, logprobs: Tensor) -> tuple[np.ndarray, np.ndarray]:
        self.stats.readbacks += 1
        return read_back(tokens, logprobs)


def count_accepted(drafts: Sequence[int], sampled: np.ndarray) -> int:
    """A draft stands if it is the very token drawn at its position, so drafts change no output."""
    misses = (index for index, draft in enumerate(drafts) if draft != sampled[index])
    return next(misses, len(drafts))


def _report(
    output: ModelRunnerOutput, request: RequestState, tokens: np.ndarray, logprobs: np.ndarray
) -> None:
    output.sampled_token_ids[request.request_id] = tokens.tolist()
    if request.params.logprobs is not None:
        output.logprobs[request.request_id] = [
            {int(token): logprob for token, logprob in pairs}
            for pairs in logprobs[:, : 1 + request.params.logprobs].tolist()
        ]
