"""The runner for `async_scheduling`: it launches a plan, and is asked for the result later.

A plan that continues a window in flight comes without its input tokens. They are carried across
on the device, with the rest of what the window changed.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from tinyengine.observe import unwatched
from tinyengine.protocol import SCRATCH_BLOCK, ModelRunnerOutput, SchedulerOutput
from tinyengine.runner.batch import RequestState
from tinyengine.runner.device import plain_torch
from tinyengine.runner.mega_step import Window
from tinyengine.runner.model_runner import ModelRunner
from tinyengine.runner.results import Results

WAITING_METHODS = [ModelRunner.execute, ModelRunner.execute_window]


class OverlapRunner(ModelRunner):
    def reset(self) -> None:
        super().reset()
        self._last_window: Window | None = None

    @property
    def max_plans_in_flight(self) -> int:
        """`launch` goes round these two methods, so with a reader's own there is no overlap."""
        methods = map(unwatched, (self.execute, self.execute_window))
        return 2 if [getattr(one, "__func__", None) for one in methods] == WAITING_METHODS else 1

    def launch(self, plan: SchedulerOutput) -> Callable[[], ModelRunnerOutput]:
        if self.device.type == "cpu":
            # A GPU may be this late too. So code that counts on the work too soon fails here.
            return lambda: self._read_back(self._start(plan))
        results = self._start(plan)
        return lambda: self._read_back(results)

    @plain_torch()
    @torch.inference_mode()
    def _start(self, plan: SchedulerOutput) -> Results:
        requests = self.batch.update(plan)
        if all(request.is_decoding or not request.input_ids for request in requests):
            return self._launch_window(requests, plan.num_steps)
        return self._launch_step(requests)

    def _prepare_window(
        self, requests: list[RequestState], num_steps: int
    ) -> tuple[Window, Callable[[], None]]:
        carried = []
        if self._last_window and not requests[0].input_ids:
            # Copies, because the next window may be loaded into the very same tensors.
            carried = [state[: len(requests)].clone() for state in _state(self._last_window)]
            for request in requests:
                request.input_ids = [0]  # it only holds the place
        window, step = super()._prepare_window(requests, num_steps)
        if carried:
            for state, old in zip(_state(window), carried, strict=True):
                state[: len(requests)] = old
            # The host gave a slot to each row, also to one that has stopped without its knowing.
            scratch = SCRATCH_BLOCK * self.config.block_size
            window.metadata.slot_mapping.masked_fill_(~window.active, scratch)
        self._last_window = window
        return window, step


def _state(window: Window) -> list[Tensor]:
    """What only the device knows after a window. Each has a row for each request."""
    state = [window.input_ids, window.active, window.metadata.positions, window.metadata.seq_lens]
    return state + [t for t in (window.sampling.seen, window.sampling.counts) if t is not None]
