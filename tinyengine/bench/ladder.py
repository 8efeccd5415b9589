"""What each way of running a decode step buys: eager, recorded, and then ever longer windows."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from tinyengine.bench.engines import Attempt, TinyEngine, alternate, attempt, speed_ratio
from tinyengine.bench.race import Fields, Loader
from tinyengine.bench.workloads import Workload
from tinyengine.frontend.completion import output_hash
from tinyengine.protocol import ModelRunnerOutput, SchedulerOutput
from tinyengine.runner.interface import Runner
from tinyengine.runner.mega_step import RunStep
from tinyengine.runner.observer import Observer, observing
from tinyengine.scheduler.scheduler import Scheduler
from tinyengine.startup.builder import assemble, new_scheduler
from tinyengine.trace import Stopwatch

RUNGS: dict[str, dict[str, Any]] = {
    "eager": {"mega_step_size": 1, "graph_mode": "off"},
    "recorded": {"mega_step_size": 1},
    "recorded, async": {"mega_step_size": 1, "async_scheduling": True},
    **{f"window of {size}": {"mega_step_size": size} for size in (2, 4, 8, 16)},
    "window of 16, async": {"mega_step_size": 16, "async_scheduling": True},
}


def ladder(
    model: Path, loads: Sequence[Workload], options: Fields, repeats: int, peers: dict[str, Loader]
) -> Iterator[Fields]:
    """The rungs alternate in one process, on one copy of the weights, and the peers with them."""
    ours = TinyEngine(model, **options)
    with ours.llm:
        base = ours.llm.engine.runner
        engines: Fields = {name: partial(_time, ours, *_build(base, name)) for name in RUNGS}
        engines |= {name: load_peer() for name, load_peer in peers.items()}
        for load in loads:
            rounds = alternate({n: partial(attempt, e, load) for n, e in engines.items()}, repeats)
            launches = ours.count_launches(load.at_a_time)
            for name, runs in rounds.items():
                row = summarise(runs, rounds["recorded"])
                row["launches"] = launches if name in RUNGS else None
                yield {"workload": load.name, "engine": name, **row}


def summarise(runs: list[Attempt], recorded: list[Attempt]) -> Fields:
    gain, gain_range = speed_ratio(runs, recorded)
    plans = runs[-1].num_windows  # a peer has none
    return {
        "tokens_per_s": median(map(Attempt.speed, runs)),
        "gain": gain,
        "gain_range": gain_range,
        "host_us": plans and median(run.host_us for run in runs),
        "device_us": plans and median(run.device_us for run in runs),
        "plans": plans,
        "hash": output_hash(runs[-1].tokens),
    }


def _build(base: Any, rung: str) -> tuple[Scheduler, Runner]:
    mode = base.config.graph_mode
    if mode == "auto":
        mode = "cuda" if base.device.type == "cuda" else "replay"
    config = replace(base.config, **{"graph_mode": mode, "async_scheduling": False} | RUNGS[rung])
    runner = assemble(base.model, config, base.max_model_len, base.num_blocks, base.backend)
    runner.kv_cache = base.kv_cache  # only one rung runs at a time
    return new_scheduler(config, base.num_blocks), runner


class _WindowTimer(Observer):
    """Times each window's loop as a whole. Timing each step would slow it."""

    def __init__(self, stopwatch: Stopwatch) -> None:
        self.stopwatch = stopwatch
        self.steps: dict[int, int] = {}  # that each window ran, by the number of its plan

    @contextmanager
    def window(
        self, plan: SchedulerOutput, rows: Any, window: Any, step: RunStep
    ) -> Iterator[RunStep]:
        self.steps[plan.number] = 0
        with self.stopwatch.measure("step"):
            yield step

    def after_update(self, plan: SchedulerOutput, output: ModelRunnerOutput) -> None:
        if plan.number in self.steps:
            self.steps[plan.number] = output.num_steps


def _time(
    ours: TinyEngine, scheduler: Scheduler, runner: Runner, load: Workload, run: Attempt
) -> None:
    """Device time is that of `run_window`. Host time is the rest, from the first window on."""
    ours.llm.engine.scheduler, ours.llm.engine.runner = scheduler, runner
    with observing(runner.observers, timer := _WindowTimer(Stopwatch(runner.device))):
        ours(load, run)
    seconds, spans = run.elapsed(), [span for span in timer.stopwatch.spans() if span.on_device]
    device, num_steps = sum(span.end - span.start for span in spans), sum(timer.steps.values())
    run.host_us = 1e6 * (seconds - spans[0].start - device) / num_steps
    run.device_us, run.num_windows = 1e6 * device / num_steps, len(timer.steps)
