"""tinyengine as the benchmark calls it: run a workload, and note what happened."""

import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import median
from typing import Any, TypeVar

import torch

from tinyengine.bench.workloads import Workload
from tinyengine.config import SamplingParams
from tinyengine.llm import LLM
from tinyengine.protocol import ModelRunnerOutput, SchedulerOutput
from tinyengine.runner.device import upload
from tinyengine.runner.mega_step import build_window
from tinyengine.runner.observer import Observer, observing
from tinyengine.runner.recording import Recording
from tinyengine.utils.progress import ProgressBar

T = TypeVar("T")


@dataclass
class Attempt:
    """One engine's run of one workload."""

    tokens: list[list[int]] = field(default_factory=list)  # each request's output
    # request -> the times, in seconds from the start, at which its caller got new tokens
    deliveries: dict[int, list[float]] = field(default_factory=lambda: defaultdict(list))
    forward_passes: int | None = None
    wasted_rows: int = 0  # rows that ran after their request had ended
    # Only the ladder measures these. The two times are for each decode step.
    num_windows: int | None = None
    host_us: float = 0.0
    device_us: float = 0.0
    seconds: float = 0.0
    started: float = field(default_factory=time.perf_counter)

    def elapsed(self) -> float:
        return time.perf_counter() - self.started

    def speed(self) -> float:
        return sum(map(len, self.tokens)) / self.seconds


def attempt(engine: Callable[[Workload, Attempt], None], workload: Workload) -> Attempt:
    engine(workload, run := Attempt())
    run.seconds = run.elapsed()
    return run


def alternate(runs: Mapping[str, Callable[[], T]], repeats: int) -> dict[str, list[T]]:
    """Run each once a round, so that a slow minute slows all alike. A warm-up round comes first."""
    results: dict[str, list[T]] = {name: [] for name in runs}
    with ProgressBar(total=(1 + repeats) * len(runs), unit="run", desc="Measuring") as bar:
        for repeat in range(1 + repeats):
            for name in list(runs)[:: -1 if repeat % 2 else 1]:
                results[name].append(runs[name]())
                bar.update()
    return {name: rounds[1:] for name, rounds in results.items()}


def speed_ratio(ours: list[Attempt], theirs: list[Attempt]) -> tuple[float, list[float]]:
    """The median of the rounds' ratios, and their range."""
    ratios = [a.speed() / b.speed() for a, b in zip(ours, theirs, strict=True)]
    return median(ratios), [min(ratios), max(ratios)]


class _Deliveries(Observer):
    def __init__(self, run: Attempt) -> None:
        self.run = run

    def after_update(self, plan: SchedulerOutput, output: ModelRunnerOutput) -> None:
        for request_id, tokens in output.sampled_token_ids.items():
            if tokens:
                self.run.deliveries[request_id].append(self.run.elapsed())


class TinyEngine:
    def __init__(self, model: Path, **options: Any) -> None:
        self.sampling = options.pop("sampling", {})  # greedy without it
        self.llm = LLM(model, **options)

    @torch.inference_mode()
    def count_launches(self, batch_size: int) -> int | None:
        """The ops that a decode step dispatches, other than views and allocations.

        Each of our kernels is one op. One of PyTorch's can be several kernels, and FlashInfer's are
        not seen. The rows are padding, so only the scratch block is written.
        """
        runner: Any = self.llm.engine.runner
        if runner.config.pipeline_parallel_size > 1:
            return None
        rows = [replace(runner.batch.padding, params=SamplingParams(**self.sampling))] * batch_size
        metadata = runner.batch.metadata(rows, [1] * batch_size)
        window = upload(build_window(rows, metadata, 2, runner.model.vocab_size), runner.device)
        runner._decode(window)  # for whatever is done only once
        with Recording() as recording:
            runner._decode(window)
        return len(recording.calls)

    def __call__(self, workload: Workload, run: Attempt) -> None:
        before = self.llm.stats
        options = {"max_tokens": workload.max_tokens, "ignore_eos": workload.ignore_eos}
        options |= self.sampling
        with observing(self.llm.engine.observers, _Deliveries(run)):
            completions = self.llm.generate(workload.prompts, None, use_tqdm=False, **options)
        run.tokens = [completion.token_ids for completion in completions]
        run.forward_passes = self.llm.stats.forward_passes - before.forward_passes
        run.wasted_rows = self.llm.stats.wasted_tokens - before.wasted_tokens
