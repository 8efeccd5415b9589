"""What each way of running a decode step buys: eager, recorded, and then ever longer windows."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from tinyengine.bench.engines import Attempt, TinyEngine
from tinyengine.bench.race import Fields, Loader
from tinyengine.bench.workloads import Workload
from tinyengine.completion import output_hash
from tinyengine.observe import around
from tinyengine.phases import Stopwatch
from tinyengine.progress import ProgressBar
from tinyengine.runner import model_runner
from tinyengine.scheduler.scheduler import Scheduler
from tinyengine.startup.builder import assemble, new_scheduler

RUNGS: dict[str, dict[str, Any]] = {
    "eager": {"mega_step_size": 1, "graph_mode": "off"},
    "recorded": {"mega_step_size": 1},
    "recorded, async": {"mega_step_size": 1, "async_scheduling": True},
    **{f"window of {size}": {"mega_step_size": size} for size in (2, 4, 8, 16)},
    "window of 16, async": {"mega_step_size": 16, "async_scheduling": True},
}


class Timing(NamedTuple):
    tokens_per_s: float  # prompts included
    host_us: float  # for each decode step
    device_us: float
    plans: int  # that were all decodes
    hash: int


def ladder(
    model: Path, loads: Sequence[Workload], options: Fields, repeats: int, peers: dict[str, Loader]
) -> Iterator[Fields]:
    """The rungs take turns in one process, on one copy of the weights. Peers take theirs too."""
    ours = TinyEngine(model, **options)
    with ours.llm, ProgressBar(total=len(loads) * (1 + repeats), desc="Measuring") as bar:
        engine = ours.llm.engine
        rungs = {name: _build(engine.runner, name) for name in RUNGS}
        others = {name: load_peer() for name, load_peer in peers.items()}
        for load in loads:
            timings: dict[str, list[Timing]] = {name: [] for name in [*rungs, *others]}
            for repeat in range(1 + repeats):  # the first round is the warm-up
                for name in reversed(timings) if repeat % 2 else timings:
                    if name in others:
                        timings[name].append(_time_peer(others[name], load))
                    else:
                        engine.scheduler, engine.runner = rungs[name]
                        timings[name].append(_time(ours, load))
                bar.update()
            launches = ours.count_launches(load.at_a_time)
            for name, rounds in timings.items():
                row = summarise(rounds[1:], timings["recorded"][1:]) | {"launches": launches}
                if name in others:
                    row |= dict.fromkeys(["host_us", "device_us", "plans", "launches"])
                yield {"workload": load.name, "engine": name, **row}


def summarise(rounds: list[Timing], recorded: list[Timing]) -> Fields:
    gains = [a.tokens_per_s / b.tokens_per_s for a, b in zip(rounds, recorded, strict=True)]
    return {
        "tokens_per_s": median(timing.tokens_per_s for timing in rounds),
        "gain": median(gains),
        "gain_range": [min(gains), max(gains)],
        "host_us": median(timing.host_us for timing in rounds),
        "device_us": median(timing.device_us for timing in rounds),
        "plans": rounds[-1].plans,
        "hash": rounds[-1].hash,
    }


def _build(base: Any, rung: str) -> tuple[Scheduler, model_runner.ModelRunner]:
    mode = base.config.graph_mode
    if mode == "auto":
        mode = "cuda" if base.device.type == "cuda" else "replay"
    config = replace(base.config, **{"graph_mode": mode, "async_scheduling": False} | RUNGS[rung])
    runner = assemble(base.model, config, base.max_model_len, base.num_blocks, base.backend)
    runner.kv_cache = base.kv_cache  # only one rung runs at a time
    return new_scheduler(config, base.num_blocks), runner


def _time(ours: TinyEngine, load: Workload) -> Timing:
    """Device time is that of `run_window`. Host time is the rest, from the first window on."""
    runner: Any = ours.llm.engine.runner
    stopwatch, steps = Stopwatch(runner.device), []

    def timed_window(run_window: Any, *args: Any) -> int:
        with stopwatch.measure("step"):
            steps.append(run_window(*args))
        return steps[-1]

    started = time.perf_counter()
    with around(model_runner, "run_window", timed_window):
        ours(load, run := Attempt())
    seconds, spans = time.perf_counter() - started, stopwatch.spans()
    decoding = seconds - min(span.start for span in spans if span.on_device)
    device = sum(span.end - span.start for span in spans if span.on_device)
    host_us, device_us = (1e6 * part / sum(steps) for part in (decoding - device, device))
    speed = sum(map(len, run.tokens)) / seconds
    return Timing(speed, host_us, device_us, len(steps), output_hash(run.tokens))


def _time_peer(peer: Any, load: Workload) -> Timing:
    peer(load, run := Attempt())
    return Timing(sum(map(len, run.tokens)) / run.elapsed(), 0, 0, 0, output_hash(run.tokens))
