"""The loop again, with a queue between scheduling a plan and taking in its result."""

from collections import deque

from tinyengine.engine import Engine
from tinyengine.pipeline.runner import PipelineRunner
from tinyengine.protocol import SchedulerOutput
from tinyengine.scheduler.request import RequestUpdate
from tinyengine.scheduler.scheduler import Scheduler


class PipelineEngine(Engine):
    runner: PipelineRunner

    def __init__(self, scheduler: Scheduler, runner: PipelineRunner) -> None:
        super().__init__(scheduler, runner)
        self.in_flight: deque[SchedulerOutput] = deque()  # oldest first

    def step(self) -> list[RequestUpdate]:
        """Give every stage a plan if there is work for it, then wait for the oldest."""
        while len(self.in_flight) < self.scheduler.config.pipeline_parallel_size:
            plan = self.scheduler.schedule()
            if not plan.scheduled:
                break
            self.runner.submit(plan)
            self.in_flight.append(plan)
        if not self.in_flight:
            return []
        output = self.runner.collect()
        return self.scheduler.update_from_output(self.in_flight.popleft(), output)

    def reset(self) -> None:
        self.in_flight.clear()
        super().reset()

    def stop_waiting(self) -> None:
        self.runner.closing.set()
