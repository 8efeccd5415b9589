"""The loop: schedule, execute, update. Token ids in, token ids out."""

from collections import deque
from dataclasses import replace
from time import perf_counter

from tinyengine.protocol import SchedulerOutput, Stats
from tinyengine.runner.interface import Runner, Wait
from tinyengine.runner.observer import Observer, phase
from tinyengine.scheduler.request import Request, RequestUpdate
from tinyengine.scheduler.scheduler import Scheduler


class Engine:
    """Carries plans from the scheduler to the runner, and their results back.

    A plan (vLLM's `SchedulerOutput`) says which tokens of which requests run next. It is in flight
    from its launch until its result is processed. Normally one plan is in flight at a time. With
    async scheduling there are two, and a pipeline has one for each stage.
    """

    def __init__(self, scheduler: Scheduler, runner: Runner) -> None:
        self.scheduler = scheduler
        self.runner = runner
        self._in_flight: deque[tuple[SchedulerOutput, Wait]] = deque()  # oldest first
        self._was_interrupted = False

    def add(self, request: Request) -> None:
        """Queue a request. Its tokens come from later calls of `step`."""
        self.scheduler.add_request(request)

    def abort(self, request_id: int, num_unused_tokens: int = 0) -> None:
        """Drop a request. The caller says how many of its tokens came after a stop string."""
        self.scheduler.abort(request_id)
        self.scheduler.stats.generated_tokens -= num_unused_tokens
        self.scheduler.stats.wasted_tokens += num_unused_tokens
        self._drain_if_idle()

    def step(self) -> list[RequestUpdate]:
        """Run one plan, and return the new tokens of each request that got any."""
        if self._was_interrupted and not self.runner.has_kept_its_cache():
            self.scheduler.pool.uncache(list(self.scheduler.pool.hash_by_block))
        self._was_interrupted = False

        started = perf_counter()
        self._launch_until(self.runner.max_plans_in_flight)
        updates = self._finish_oldest(started) if self._in_flight else []
        if self.runner.max_plans_in_flight > 1:
            self._launch_until(1)  # so that the device works while our caller detokenizes
        self._drain_if_idle()
        return updates

    def check_fits(self, request: Request) -> None:
        """Raise ValueError if the KV cache could not hold the request even alone."""
        self.scheduler.check_fits(request)

    @property
    def num_cache_tokens(self) -> int:
        """How many tokens the KV cache holds."""
        return self.scheduler.num_blocks * self.scheduler.config.block_size

    @property
    def observers(self) -> list[Observer]:
        """Whatever watches this engine, such as a trace. Normally there is nothing."""
        return self.runner.observers

    @property
    def stats(self) -> Stats:
        """A snapshot of the scheduler's counts and the runner's."""
        pool = self.scheduler.pool
        counts = self.scheduler.stats + self.runner.stats
        return replace(counts, used_blocks=pool.num_blocks - pool.num_free)

    def reset(self) -> None:
        """Forget every request, and empty the prefix cache. It is safe in any state."""
        self._in_flight.clear()
        self.scheduler.reset()
        self.runner.reset()

    def recover(self) -> None:
        """After Ctrl-C in the middle of a step, forget every request but keep the prefix cache."""
        cached = self.scheduler.trusted_cached_blocks()
        self._was_interrupted = True
        self.reset()
        self.scheduler.pool.restore_cache(cached)

    def stop_waiting(self) -> None:
        """Before `close`, and from any thread: give up on a plan that might never come back."""
        self.runner.stop_waiting()

    def close(self) -> None:
        """Release the weights, the KV cache and any workers."""
        self._in_flight.clear()
        self.scheduler.reset()
        self.runner.close()

    def _launch_until(self, num_plans: int) -> None:
        while len(self._in_flight) < num_plans and self.scheduler.requests:
            for observer in self.observers:
                observer.before_schedule()
            with phase(self.observers, "schedule"):
                plan = self.scheduler.schedule()
            if not plan.scheduled:  # every request waits for a plan that is in flight
                return
            for observer in self.observers:
                observer.after_schedule(plan)
            self._in_flight.append((plan, self.runner.launch(plan)))

    def _finish_oldest(self, started: float) -> list[RequestUpdate]:
        plan, wait = self._in_flight.popleft()
        output = wait()  # unless plans overlap, this is where `runner.execute` runs
        for observer in self.observers:
            observer.before_update(plan, output)
        with phase(self.observers, "update"):
            updates = self.scheduler.update_from_output(plan, output)
        for observer in self.observers:
            observer.after_update(plan, output)
        self.scheduler.pacer.note(plan, output.num_steps, perf_counter() - started)
        return updates

    def _drain_if_idle(self) -> None:
        """With no request left nobody calls `step`, so finish the plans in flight now."""
        while self._in_flight and not self.scheduler.requests:
            self._finish_oldest(perf_counter())
