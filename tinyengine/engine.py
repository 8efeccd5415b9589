"""The loop: schedule, execute, update. Token ids in, token ids out."""

from collections import deque
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

from tinyengine.protocol import ModelRunnerOutput, SchedulerOutput, Stats
from tinyengine.scheduler.request import RequestUpdate
from tinyengine.scheduler.scheduler import Scheduler

Execute = Callable[[], ModelRunnerOutput]  # runs a plan, or waits for one that is under way


class Runner(Protocol):
    """One that works while the host goes on also has `max_plans_in_flight`, and `launch(plan)`."""

    stats: Stats

    def execute(self, plan: SchedulerOutput) -> ModelRunnerOutput: ...
    def reset(self) -> None: ...
    def close(self) -> None: ...


class Engine:
    """Its queue of plans in flight holds one; or two with overlap; or one for each stage."""

    def __init__(self, scheduler: Scheduler, runner: Runner) -> None:
        self.scheduler = scheduler
        self.runner = runner
        self._queue: deque[tuple[SchedulerOutput, Execute]] = deque()  # oldest first

    def step(self) -> list[RequestUpdate]:
        while len(self._queue) < self._depth and (plan := self.scheduler.schedule()).scheduled:
            self._launch(plan)
        if not self._queue:
            return []
        plan, execute = self._queue.popleft()
        updates = self.scheduler.update_from_output(plan, execute())
        self.drain_if_idle()
        return updates

    def launch_ahead(self) -> None:
        """Give the device a plan, if it has none, before the host turns to other work."""
        is_idle = self._depth > 1 and not self._queue and self.scheduler.requests
        if is_idle and (plan := self.scheduler.schedule()).scheduled:
            self._launch(plan)

    def drain_if_idle(self) -> None:
        """A plan can outlive its requests. Once the last has gone, no caller would take it in."""
        if self._queue and not self.scheduler.requests:
            self.step()

    def reset(self) -> None:
        """Start afresh after a step that was cut short, when no state can be trusted."""
        self._queue.clear()
        self.scheduler.reset()
        self.runner.reset()

    def close(self) -> None:
        self._queue.clear()
        self.scheduler.reset()
        self.runner.close()

    @property
    def stats(self) -> Stats:
        pool = self.scheduler.pool
        counts = self.scheduler.stats + self.runner.stats
        return replace(counts, used_blocks=pool.num_blocks - pool.num_free)

    @property
    def _depth(self) -> int:
        runner: Any = self.runner
        # Its class is asked, so that a reader's wrapper does not pass for the runner inside it.
        return runner.max_plans_in_flight if hasattr(type(runner), "max_plans_in_flight") else 1

    def _launch(self, plan: SchedulerOutput) -> None:
        runner: Any = self.runner
        execute = runner.launch(plan) if self._depth > 1 else partial(runner.execute, plan)
        self._queue.append((plan, execute))
