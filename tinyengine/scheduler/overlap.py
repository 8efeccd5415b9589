"""The scheduler for `async_scheduling`: it plans a window's continuation before its result is back.

The continuation's first tokens are still on the device, so the plan cannot carry them. It has the
same rows as the window before it, and `runner/overlap.py` passes the tokens across.
"""

from collections import deque

from tinyengine.protocol import ModelRunnerOutput, SchedulerOutput
from tinyengine.scheduler.request import RequestUpdate
from tinyengine.scheduler.scheduler import Scheduler, Shares
from tinyengine.scheduler.turns import next_in_line


class OverlapScheduler(Scheduler):
    def reset(self) -> None:
        super().reset()
        self._in_flight: deque[SchedulerOutput] = deque()

    def schedule(self) -> SchedulerOutput:
        plan = super().schedule()
        if plan.scheduled:
            self._in_flight.append(plan)
        return plan

    def update_from_output(
        self, plan: SchedulerOutput, output: ModelRunnerOutput
    ) -> list[RequestUpdate]:
        self._in_flight.popleft()
        # This rolls the counters back to what has landed, and publishes the blocks up to there.
        updates = super().update_from_output(plan, output)
        self._restore_counters()
        return updates

    def _restore_counters(self) -> None:
        for continuation in self._in_flight:
            for request in self.running:
                request.num_computed_tokens += min(continuation.num_steps, request.num_steps_left)

    # While a plan is in flight, the next is its continuation or nothing: any other would split
    # the batch in two for good.
    def _share_among_running(self) -> Shares:
        if not self._in_flight:
            return super()._share_among_running()
        if not self._can_continue(self._in_flight[-1]):
            return {}
        for request in self.running:
            self.pool.grow(request, request.num_computed_tokens + 1)
        return dict.fromkeys(self.running, 1)

    def _admit_waiting(self, budget: int) -> Shares:
        return {} if self._in_flight else super()._admit_waiting(budget)

    def _can_continue(self, plan: SchedulerOutput) -> bool:
        running, pool = self.running, self.pool
        return (
            self._has_same_rows(plan)
            and all(request.num_steps_left for request in running)  # or one is about to end
            and not self._could_admit()
            # It never preempts: the victim has a plan in flight.
            and sum(pool.num_missing(r, r.num_computed_tokens + 1) for r in running)
            <= pool.num_free
        )

    def _has_same_rows(self, plan: SchedulerOutput) -> bool:
        """Whether it decodes the running requests in their order, and none has left since."""
        rows = [entry.request_id for entry in plan.scheduled]
        if self.finished_ids or rows != [request.request_id for request in self.running]:
            return False
        pairs = zip(plan.scheduled, self.running, strict=True)
        return all(entry.num_computed_tokens >= request.num_tokens - 1 for entry, request in pairs)

    def _could_admit(self) -> bool:
        has_row = len(self.running) < min(self.config.max_num_seqs, self.config.token_budget)
        if not (self.waiting and has_row):
            return False
        return self.pool.can_admit(next_in_line(self.waiting, self.running))
