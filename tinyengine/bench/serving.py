"""Latency under random arrivals for each length of window, and what HTTP costs in speed."""

import asyncio
import http.client
import json
import multiprocessing
import socket
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import median

import numpy as np

from tinyengine.bench.engines import Attempt, TinyEngine, alternate, attempt, speed_ratio
from tinyengine.bench.race import Fields
from tinyengine.bench.workloads import Workload, random_prompts
from tinyengine.config import SamplingParams
from tinyengine.llm import LLM

NUM_ARRIVALS, PROMPT_TOKENS, OUTPUT_TOKENS = 24, 32, 48
LOADS = (0.25, 0.5, 0.75)  # arrival rates, as shares of what the engine gets through offline
WINDOWS = {  # name -> the longest window, and whether it is shortened as for any stream
    "window of 1": (1, True),
    "window of 4": (4, True),
    "window of 16": (16, True),
    "window of 16, never shortened": (16, False),
}


def arrivals(folder: Path, options: Fields, repeats: int) -> Iterator[Fields]:
    ours = TinyEngine(folder, **options | {"mega_step_size": 16, "max_num_seqs": NUM_ARRIVALS})
    with ours.llm as llm:
        prompts = random_prompts(NUM_ARRIVALS, PROMPT_TOKENS, llm.frontend.encoder.vocab_size)
        workload = Workload("", prompts, OUTPUT_TOKENS, NUM_ARRIVALS, ignore_eos=True)
        capacity = NUM_ARRIVALS / min(attempt(ours, workload).seconds for _ in range(3))

        def run(rate: float, size: int, is_paced: bool, random: np.random.RandomState) -> Attempt:
            llm.engine.scheduler.config = replace(llm.config, mega_step_size=size)
            times = random.exponential(1 / rate, NUM_ARRIVALS).cumsum().tolist()
            return asyncio.run(_arrive(llm, workload, times, is_paced))

        for rate in (load * capacity for load in LOADS):
            # The same seed gives every window the same times of arrival in each round.
            runs = {n: partial(run, rate, *w, np.random.RandomState(0)) for n, w in WINDOWS.items()}
            for name, attempts in alternate(runs, repeats).items():
                yield _row(f"{rate:.1f} arrivals/s", name, attempts)


async def _arrive(llm: LLM, workload: Workload, times: list[float], is_paced: bool) -> Attempt:
    run, params = Attempt(), SamplingParams(max_tokens=workload.max_tokens, ignore_eos=True)

    async def request(number: int) -> list[int]:
        await asyncio.sleep(times[number] - run.elapsed())
        generation = llm.frontend.from_prompt(workload.prompts[number], params)
        generation.request.is_streamed = is_paced
        async for _ in llm.frontend.deliveries([generation]):
            run.deliveries[number].append(run.elapsed() - times[number])  # since it was due
        return generation.token_ids

    run.tokens = await asyncio.gather(*map(request, range(len(times))))
    run.seconds = run.elapsed()
    return run


def over_http(folder: Path, workload: Workload, options: Fields, repeats: int) -> Iterator[Fields]:
    """Streaming clients, each sending its next request when the last ends, beside `generate`."""
    from tinyengine.server.connection import listen

    with listen("127.0.0.1", 0) as listener:
        port, context = listener.getsockname()[1], multiprocessing.get_context("spawn")
        server = context.Process(target=_serve, args=(folder, options, listener), daemon=True)
        server.start()
    try:
        ours = TinyEngine(folder, **options)
        engines: Fields = {"offline": ours, "served": partial(_clients, port)}
        with ours.llm:
            runs = {name: partial(attempt, engine, workload) for name, engine in engines.items()}
            offline, served = alternate(runs, repeats).values()
    finally:
        server.terminate()
        server.join()
    share, share_range = speed_ratio(served, offline)
    yield _row(workload.name, "offline", [replace(run, deliveries={}) for run in offline])
    row = _row(workload.name, f"{workload.at_a_time} HTTP clients", served)
    yield row | {"offline_share": share, "offline_range": share_range}


def _serve(folder: Path, options: Fields, listener: socket.socket) -> None:
    from tinyengine.server.app import Server

    with LLM(folder, **options) as llm:
        Server(llm, "model", key=None, is_local=True).run([listener])


def _clients(port: int, workload: Workload, run: Attempt) -> None:
    fields: Fields = {"temperature": 0, "max_tokens": workload.max_tokens, "stream": True}
    fields |= {"stream_options": {"include_usage": True}}

    client, connections = threading.local(), ExitStack()

    def connect() -> None:
        """Each client keeps its connection from one request to the next, as real ones do."""
        connection = http.client.HTTPConnection("127.0.0.1", port)
        client.connection = connections.enter_context(closing(connection))

    def request(number: int) -> list[int]:
        sent, body = run.elapsed(), json.dumps(fields | {"prompt": workload.prompts[number]})
        headers = {"Content-Type": "application/json"}
        client.connection.request("POST", "/v1/completions", body, headers)
        for line in client.connection.getresponse():
            event = json.loads(line.removeprefix(b"data: ")) if b"{" in line else {}
            if "error" in event:
                raise RuntimeError(f"the server said: {event['error']['message']}")
            if event.get("choices"):
                run.deliveries[number].append(run.elapsed() - sent)
            elif event:
                count = event["usage"]["completion_tokens"]
        return [0] * count  # the API gives no token ids

    with connections, ThreadPoolExecutor(workload.at_a_time, initializer=connect) as clients:
        run.tokens = list(clients.map(request, range(len(workload.prompts))))


def _row(workload: str, engine: str, runs: list[Attempt]) -> Fields:
    row: Fields = {
        "workload": workload,
        "engine": engine,
        "tokens_per_s": median(map(Attempt.speed, runs)),
    }
    deliveries = [times for run in runs for times in run.deliveries.values()]
    firsts = [times[0] for times in deliveries]
    gaps = [later - at for times in deliveries for at, later in pairwise(times)]
    for name, seconds in {"first_token": firsts, "gap": gaps}.items():
        for percent in (50, 99):
            value = 1e3 * np.percentile(seconds, percent) if seconds else None
            row[f"{name}_p{percent}_ms"] = value
    return row | {"offline_share": None, "offline_range": None}
