"""Execute a plan: build its tensors, run the model, sample, and read the tokens back."""

from collections.abc import Callable
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from tinyengine.attention.backend import AttentionBackend
from tinyengine.attention.metadata import AttentionMetadata
from tinyengine.config import EngineConfig
from tinyengine.kernels.scoring import ReadScores
from tinyengine.kernels.torch_ops import TORCH_KERNELS
from tinyengine.models.base import Model
from tinyengine.protocol import ModelRunnerOutput, SchedulerOutput, Stats
from tinyengine.runner.batch import PersistentBatch, RequestState
from tinyengine.runner.device import plain_torch, start_read_back, upload
from tinyengine.runner.graphs import StepGraphs
from tinyengine.runner.mega_step import Window, build_window, decode_step, run_window
from tinyengine.runner.mixed_step import MixedStep, build_mixed_step
from tinyengine.runner.results import Owner, Results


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
        return self._read_back(self._launch_window(requests, num_steps))

    def execute_step(self, requests: list[RequestState]) -> ModelRunnerOutput:
        """One forward pass over any mix of prompt chunks, decodes and drafts."""
        return self._read_back(self._launch_step(requests))

    def _launch_window(self, requests: list[RequestState], num_steps: int) -> Results:
        window, step = self._prepare_window(requests, num_steps)
        steps_run = run_window(window, step, num_steps)
        self.stats.forward_passes += steps_run
        # Flat, the results go step by step, so a row's are one batch apart.
        wait = start_read_back(window.tokens.flatten(), window.logprobs.flatten(0, 1))
        stride = len(window.active)
        owners = [Owner(request, slice(row, None, stride)) for row, request in enumerate(requests)]
        return Results(owners, wait, steps_run)

    def _prepare_window(
        self, requests: list[RequestState], num_steps: int
    ) -> tuple[Window, Callable[[], None]]:
        """The window on the device, and the function that runs one step of it."""
        # The last step applies its delta too, so the block table must reach one token further.
        bounds = [min(request.seq_len + num_steps, self.max_model_len) for request in requests]
        graphs = self.graphs if self.graphs and self.graphs.accept(self) else None
        if graphs:
            bounds = graphs.pad(bounds, self.max_model_len, self.backend.uses_max_seq_lens)
        rows = requests + [self.batch.padding] * (len(bounds) - len(requests))
        metadata = self.batch.metadata(rows, bounds)
        window = build_window(rows, metadata, self.config.mega_step_size, self.model.vocab_size)
        if graphs:
            return graphs.load(window, self.decode_step)
        window = upload(window, self.device)
        return window, partial(self.decode_step, window)

    def _launch_step(self, requests: list[RequestState]) -> Results:
        sampled, scores = self._run_step(self._prepare_step(requests))
        self.stats.forward_passes += 1
        ends = accumulate(request.num_samples for request in requests)
        owners = [
            Owner(request, slice(end - request.num_samples, end), request.draft_token_ids)
            for request, end in zip(requests, ends, strict=True)
        ]
        return Results(owners, start_read_back(*sampled) if sampled else None, scores=scores)

    def _prepare_step(self, requests: list[RequestState]) -> MixedStep:
        metadata = self.batch.metadata(requests, [request.seq_len for request in requests])
        return upload(build_mixed_step(requests, metadata, self.model.vocab_size), self.device)

    def _run_step(self, step: MixedStep) -> tuple[tuple[Tensor, Tensor] | None, ReadScores | None]:
        """The tokens [N] and their logprobs, unless every prompt is unfinished; and any scores."""
        hidden, kernels = self.forward(step.input_ids, step.metadata), self.kernels
        scores = step.scoring.run(hidden, self.model.logits, kernels) if step.scoring else None
        if not len(step.sample_indices):
            return None, scores
        logits = self.model.logits(hidden[step.sample_indices])
        tokens = kernels.sample(logits, step.sample_positions, step.sampling)
        return (tokens, kernels.top_logprobs(logits, tokens, step.sampling.num_logprobs)), scores

    def _read_back(self, results: Results) -> ModelRunnerOutput:
        self.stats.readbacks += (results.wait is not None) + (results.scores is not None)
        return results.read()
