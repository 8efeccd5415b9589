"""The loop: schedule, execute, update. Token ids in, token ids out."""

from dataclasses import replace
from typing import Protocol

from tinyengine.protocol import ModelRunnerOutput, SchedulerOutput, Stats
from tinyengine.scheduler.request import RequestUpdate
from tinyengine.scheduler.scheduler import Scheduler


class Runner(Protocol):
    stats: Stats

    def execute(self, plan: SchedulerOutput) -> ModelRunnerOutput: ...
    def reset(self) -> None: ...
    def close(self) -> None: ...


class Engine:
    def __init__(self, scheduler: Scheduler, runner: Runner) -> None:
        self.scheduler = scheduler
        self.runner = runner

    def step(self) -> list[RequestUpdate]:
        plan = self.scheduler.schedule()
        if not plan.scheduled:
            return []
        output = self.runner.execute(plan)
        return self.scheduler.update_from_output(plan, output)

    def reset(self) -> None:
        """Start afresh after a step that was cut short, when no state can be trusted."""
        self.scheduler.reset()
        self.runner.reset()

    def stop_waiting(self) -> None:
        """Before `close`, and from any thread: give up on a step that might never end."""

    def close(self) -> None:
        self.scheduler.reset()
        self.runner.close()

    @property
    def stats(self) -> Stats:
        pool = self.scheduler.pool
        counts = self.scheduler.stats + self.runner.stats
        return replace(counts, used_blocks=pool.num_blocks - pool.num_free)
