"""The runner of one pipeline stage: the same steps and graphs, over some of the layers."""

from typing import Any

import torch
from torch import Tensor

from tinyengine.attention.metadata import AttentionMetadata
from tinyengine.protocol import ModelRunnerOutput, SchedulerOutput
from tinyengine.runner.batch import RequestState
from tinyengine.runner.mega_step import Window
from tinyengine.runner.mixed_step import MixedStep
from tinyengine.runner.model_runner import ModelRunner
from tinyengine.runner.results import Results
from tinyengine.utils.tensors import next_power_of_two


class StageRunner(ModelRunner):
    """Every stage sees every plan, so each keeps the same batch and builds the same metadata."""

    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        # A graph finds its hidden states in these, so they can hold any padded batch of decodes.
        self.buffers = self._new_buffers(next_power_of_two(self.config.max_num_seqs))
        self.incoming, self.outgoing = self.buffers

    def run(self, plan: SchedulerOutput, hidden: Tensor | None) -> ModelRunnerOutput | Tensor:
        """Takes and gives hidden states [T, hidden]. The last stage gives the result instead."""
        count = num_tokens(plan)
        fits = count <= self.buffers.shape[1]
        self.incoming, self.outgoing = self.buffers if fits else self._new_buffers(count)
        if hidden is not None:
            self.incoming[:count] = hidden
        output = self.execute(plan)
        return output if self.model.is_last else self.outgoing[:count]

    def _hidden_states(self, input_ids: Tensor, metadata: AttentionMetadata) -> Tensor:
        if self.model.is_first:  # it never sees the sampler, and has the newest token from the plan
            hidden = super()._hidden_states(input_ids, metadata)
        else:
            attend = self.backend.bind(metadata, self.kv_cache)
            hidden = self.incoming[: len(input_ids)]
            hidden = self.model.run_layers(hidden, metadata.positions, attend)
        return hidden if self.model.is_last else self.outgoing[: len(hidden)].copy_(hidden)

    # Only the last stage has a head to sample from.
    def _decode(self, window: Window) -> None:
        if self.model.is_last:
            super()._decode(window)
        else:
            self._hidden_states(window.input_ids, window.metadata)

    def _sample(self, requests: list[RequestState], step: MixedStep, hidden: Tensor) -> Results:
        return super()._sample(requests, step, hidden) if self.model.is_last else Results(requests)

    def _new_buffers(self, count: int) -> Tensor:
        model = self.model
        return torch.zeros(2, count, model.hidden_size, dtype=model.dtype, device=self.device)


def num_tokens(plan: SchedulerOutput) -> int:
    return sum(entry.num_scheduled_tokens for entry in plan.scheduled)
