"""Run several engines on the same workloads, turn by turn.

Each has a process of its own, so that its memory and start-up can be told apart from the others'.
They take turns, so that a machine that slows down for a minute slows them all.
"""

import multiprocessing
import os
import signal
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from statistics import median
from typing import Any

import numpy as np
import torch

from tinyengine.bench.engines import Attempt, TinyEngine
from tinyengine.bench.machine import Limit, memory_mb
from tinyengine.bench.workloads import Workload
from tinyengine.completion import output_hash
from tinyengine.progress import ProgressBar

Fields = dict[str, Any]
Loader = Callable[[], Callable[[Workload, Attempt], None]]  # builds a `TinyEngine` or a peer


class Entrant:
    """An engine in another process."""

    def __init__(self, name: str, load: Loader, threads: int) -> None:
        self.name = name
        context = multiprocessing.get_context("spawn")
        self.pipe, far_end = context.Pipe()
        self.process = context.Process(target=_serve, args=(far_end, load, threads), daemon=True)
        self.process.start()
        far_end.close()

    def wait_until_loaded(self) -> None:
        self.startup_s: float = self._receive()

    def run(self, workload: Workload) -> Attempt:
        self.pipe.send(workload)
        run, self.peak_mb = self._receive()
        return run

    def close(self) -> None:
        self.pipe.close()  # an idle engine takes this as its cue to leave
        self.process.join(timeout=3)
        self.process.kill()

    def _receive(self) -> Any:
        try:
            reply = self.pipe.recv()
        except EOFError:
            raise RuntimeError(f"{self.name} died; it may have run out of memory") from None
        if isinstance(reply, Exception):
            raise reply
        return reply


def _serve(pipe: Any, load: Loader, threads: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    os.environ["OMP_NUM_THREADS"] = str(threads)  # for a pipeline's workers
    torch.set_num_threads(threads)
    try:
        started = time.perf_counter()
        engine, launches = load(), {}
        pipe.send(time.perf_counter() - started)
        while True:
            workload = pipe.recv()
            run = Attempt()
            engine(workload, run)
            run.seconds = run.elapsed()
            if isinstance(engine, TinyEngine):
                size = workload.at_a_time
                if size not in launches:  # so only in a warm-up
                    launches[size] = engine.count_launches(size)
                run.launches = launches[size]
            on_gpu = torch.cuda.is_initialized()
            pipe.send((run, torch.cuda.max_memory_allocated() / 2**20 if on_gpu else memory_mb()))
    except (EOFError, ConnectionError):
        pass
    except (OSError, RuntimeError, TypeError, ValueError) as error:
        error.add_note(traceback.format_exc())  # a traceback does not survive the pipe
        pipe.send(error)


def race(
    loaders: Mapping[str, Loader],
    workloads: Sequence[Workload],
    limit: Limit,
    *,
    repeats: int,
    threads: int,
    full_warm_up: bool,
) -> Iterator[Fields]:
    """One row for each workload and engine. The first engine is compared with each of the rest."""
    with ExitStack() as stack:
        total = len(loaders) * (1 + len(workloads) * repeats)
        bar = stack.enter_context(ProgressBar(total=total, unit="run", desc="Measuring"))
        entrants = []
        for name, load in loaders.items():
            entrants.append(stack.enter_context(closing(Entrant(name, load, threads))))
            entrants[-1].wait_until_loaded()
            bar.update()
        for workload in workloads:
            short = [prompt[:32] for prompt in workload.prompts[: workload.at_a_time]]
            warm_up = workload if full_warm_up else replace(workload, prompts=short, max_tokens=3)
            for entrant in entrants:
                entrant.run(warm_up)
            runs: dict[Entrant, list[Attempt]] = {entrant: [] for entrant in entrants}
            for repeat in range(repeats):
                for entrant in reversed(entrants) if repeat % 2 else entrants:
                    runs[entrant].append(entrant.run(workload))
                    bar.update()
            for entrant in entrants:
                yield {
                    "workload": workload.name,
                    "engine": entrant.name,
                    **summarise(runs[entrant], runs[entrants[0]], workload, limit),
                    "peak_mb": entrant.peak_mb,
                    "startup_s": entrant.startup_s,
                }


def summarise(
    runs: list[Attempt], firsts: list[Attempt], workload: Workload, limit: Limit
) -> Fields:
    """`firsts` are the first engine's runs, from the same rounds."""
    last, seconds = runs[-1], median(run.seconds for run in runs)
    num_tokens = sum(map(len, last.tokens))
    ratios = [first.speed() / run.speed() for first, run in zip(firsts, runs, strict=True)]
    deliveries = [times for run in runs for times in run.deliveries.values()]
    gaps = np.concatenate([np.diff(times) for times in deliveries])
    same = [ours == theirs for ours, theirs in zip(firsts[-1].tokens, last.tokens, strict=True)]
    passes = last.forward_passes
    return {
        "tokens_per_s": median(map(Attempt.speed, runs)),
        "speedup": median(ratios),
        "speedup_range": [min(ratios), max(ratios)],
        "first_token_s": median(times[0] for times in deliveries),
        "p99_gap_s": float(np.percentile(gaps, 99)) if len(gaps) else None,
        "passes": passes,
        "launches": last.launches,
        "wasted_share": last.wasted_rows / (last.wasted_rows + num_tokens),
        "bandwidth_share": passes and limit.reading(passes) / seconds,
        "limit_share": limit.seconds(workload, num_tokens) / seconds,
        "hash": output_hash(last.tokens),
        "same_share": sum(same) / len(same),
    }
