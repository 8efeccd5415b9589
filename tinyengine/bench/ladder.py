"""What each way of running a decode step buys: eager, recorded, and then ever longer windows."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple
from unittest.mock import patch

import torch

from tinyengine.bench.engines import Run, TinyEngine
from tinyengine.bench.race import Row
from tinyengine.bench.workloads import Workload
from tinyengine.completion import output_hash
from tinyengine.frontend.progress import ProgressBar
from tinyengine.runner import mega_step, model_runner
from tinyengine.scheduler.scheduler import Scheduler
from tinyengine.startup.choices import choose_graphs

RUNGS = {"eager": 1, "recorded": 1} | {f"window of {size}": size for size in (2, 4, 8, 16)}


class Timing(NamedTuple):
    tokens_per_s: float  # prompts included
    host_us: float  # for each decode step
    device_us: float
    plans: int  # that were all decodes
    hash: int


def ladder(model: Path, loads: Sequence[Workload], options: Row, repeats: int) -> Iterator[Row]:
    """The rungs take turns in one process, on one copy of the weights."""
    ours = TinyEngine(model, **options)
    with ours.llm, ProgressBar(total=len(loads) * (1 + repeats), desc="Measuring") as bar:
        engine = ours.llm.engine
        rungs = {name: _build(engine.runner, name) for name in RUNGS}
        for load in loads:
            timings: dict[str, list[Timing]] = {name: [] for name in rungs}
            for repeat in range(1 + repeats):  # the first round is the warm-up
                for name in reversed(rungs) if repeat % 2 else rungs:
                    engine.scheduler, engine.runner = rungs[name]
                    timings[name].append(_time(ours, load))
                bar.update()
            for name, rounds in timings.items():
                row = summarise(rounds[1:], timings["recorded"][1:])
                yield {"workload": load.name, "engine": name, **row}


def summarise(rounds: list[Timing], recorded: list[Timing]) -> Row:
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
    mode = "off" if rung == "eager" else mode
    config = replace(base.config, mega_step_size=RUNGS[rung], graph_mode=mode)
    graphs = choose_graphs(config, base.model, base.backend, base.max_model_len)
    runner = model_runner.ModelRunner(
        base.model, config, base.max_model_len, base.num_blocks, base.backend, graphs
    )
    runner.kv_cache = base.kv_cache  # only one rung runs at a time
    return Scheduler(config, base.num_blocks), runner


def _time(ours: TinyEngine, load: Workload) -> Timing:
    """Device time is that of `run_window`. Host time is the rest, from the first window on."""
    marks, starts, steps = [], [], []

    def timed_window(window: mega_step.Window, *args: Any) -> int:
        starts.append(time.perf_counter())
        start = _mark(window.active.device)
        steps.append(mega_step.run_window(window, *args))
        marks.append((start, _mark(window.active.device)))
        return steps[-1]

    run = Run()
    with patch.object(model_runner, "run_window", timed_window):
        ours(load, run)
    seconds, decoding = run.elapsed(), time.perf_counter() - starts[0]
    device = sum(b - a if isinstance(a, float) else a.elapsed_time(b) / 1e3 for a, b in marks)
    host_us, device_us = (1e6 * part / sum(steps) for part in (decoding - device, device))
    speed = sum(map(len, run.tokens)) / seconds
    return Timing(speed, host_us, device_us, len(steps), output_hash(run.tokens))


def _mark(device: torch.device) -> Any:
    """This moment on the device's clock. A GPU notes it when its queue gets that far."""
    if device.type != "cuda":
        return time.perf_counter()
    return torch.cuda.current_stream(device).record_event(torch.cuda.Event(enable_timing=True))
