"""tinyengine as the benchmark calls it: run a workload, and note what happened."""

import time
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tinyengine.bench.launches import count_launches
from tinyengine.bench.workloads import Workload
from tinyengine.config import SamplingParams
from tinyengine.llm import LLM
from tinyengine.observe import around


@dataclass
class Attempt:
    tokens: list[list[int]] = field(default_factory=list)  # each request's output
    # request -> the times, in seconds from the start, at which its caller got new tokens
    deliveries: dict[int, list[float]] = field(default_factory=lambda: defaultdict(list))
    forward_passes: int | None = None
    launches: int | None = None  # in a decode step of the whole batch
    wasted_rows: int = 0  # rows that ran after their request had ended
    seconds: float = 0.0
    started: float = field(default_factory=time.perf_counter)

    def elapsed(self) -> float:
        return time.perf_counter() - self.started

    def speed(self) -> float:
        return sum(map(len, self.tokens)) / self.seconds


class TinyEngine:
    def __init__(self, model: Path, **options: Any) -> None:
        self.sampling = options.pop("sampling", {})  # greedy without it
        self.llm = LLM(model, **options)

    def count_launches(self, batch_size: int) -> int | None:
        if self.llm.config.pipeline_parallel_size > 1:
            return None
        return count_launches(self.llm.engine.runner, batch_size, SamplingParams(**self.sampling))

    def __call__(self, workload: Workload, run: Attempt) -> None:
        before = self.llm.stats

        def timed_step(step: Any) -> Any:
            updates = step()
            for update in updates:
                run.deliveries[update.request_id].append(run.elapsed())
            return updates

        options = {"max_tokens": workload.max_tokens, "ignore_eos": workload.ignore_eos}
        options |= self.sampling
        with around(self.llm.engine, "step", timed_step):
            completions = self.llm.generate(workload.prompts, None, use_tqdm=False, **options)
        run.tokens = [completion.token_ids for completion in completions]
        run.forward_passes = self.llm.stats.forward_passes - before.forward_passes
        run.wasted_rows = self.llm.stats.wasted_tokens - before.wasted_tokens
