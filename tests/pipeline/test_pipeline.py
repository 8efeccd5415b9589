"""Stages in real processes, against transformers and against one stage, in float64."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
import torch.distributed as dist
from safetensors.torch import load_file, save_file

from tests.helpers import ids, random_prompts
from tests.test_engine import GREEDY, PROMPTS, SEEDED
from tinyengine import LLM, SamplingParams, trace
from tinyengine.config import EngineConfig
from tinyengine.engine import Engine
from tinyengine.loading.checkpoint import open_checkpoint
from tinyengine.models.toy import save_toy_model
from tinyengine.pipeline.stage_runner import StageRunner
from tinyengine.runner.interface import Runner
from tinyengine.scheduler.request import Request
from tinyengine.scheduler.scheduler import Scheduler
from tinyengine.startup.builder import load_runner
from tinyengine.startup.self_check import check_graphs

pytest.importorskip("msgspec")
from tinyengine.pipeline.stage import split_layers  # noqa: E402

EXACT = {"device": "cpu", "dtype": "float64", "block_size": 4}
TWELVE = SamplingParams(max_tokens=12)


@pytest.fixture(scope="module")
def engines(toy, tmp_path_factory):
    """By number of stages: a tied Llama split 3 + 2, and a GPT-2 split 2 + 1 + 1."""
    folder = tmp_path_factory.mktemp("tied")
    save_toy_model(folder, num_hidden_layers=5, tie_word_embeddings=True)
    tensors = load_file(folder / "model.safetensors")
    if "lm_head.weight" in tensors:  # of two tied tensors, safetensors may keep either
        tensors["model.embed_tokens.weight"] = tensors.pop("lm_head.weight")
        tensors = {name: tensor.clone() for name, tensor in tensors.items()}
        save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    with (
        LLM(folder, pipeline_parallel_size=2, **EXACT) as two,
        LLM(toy("gpt2", num_hidden_layers=4), pipeline_parallel_size=3, **EXACT) as three,
    ):
        yield {2: two, 3: three}


@pytest.fixture
def pipeline(engines):
    """pipeline(num_stages, **options) puts a new scheduler before workers that already run."""

    def make(num_stages=2, **options):
        llm = engines[num_stages]
        llm.engine.reset()
        config = replace(llm.config, **options)
        llm.engine.scheduler = Scheduler(config, config.num_blocks or llm.engine.runner.num_blocks)
        return llm

    return make


@pytest.fixture
def assert_same(expected):
    def check(llm, prompts=PROMPTS, params=TWELVE):
        assert ids(llm.generate(prompts, params)) == expected(
            llm.checkpoint.folder, prompts, params
        )
        assert llm.stats.used_blocks == 0

    return check


def workers(llm):
    return llm.engine.runner.link.workers.processes


def after_each_schedule(llm, look):
    schedule = llm.engine.scheduler.schedule

    def spy():
        plan = schedule()
        look(plan)
        return plan

    llm.engine.scheduler.schedule = spy


@pytest.mark.parametrize("drafts", [0, 3])
@pytest.mark.parametrize("tight", [False, True])
@pytest.mark.parametrize("num_stages", [2, 3])
def test_same_tokens_as_one_stage(pipeline, make_llm, assert_same, num_stages, tight, drafts):
    limits = {"num_blocks": 20, "max_num_batched_tokens": 11} if tight else {}
    llm = pipeline(num_stages, num_speculative_tokens=drafts, **limits)
    # A penalty below 1 rewards repeating, which gives the proposer something to find.
    seeded = [replace(p, repetition_penalty=0.3, logprobs=2) for p in SEEDED[:2]] + SEEDED[2:]
    alone = make_llm(llm.checkpoint.folder, mega_step_size=1).generate(PROMPTS, seeded)

    assert_same(llm, PROMPTS, GREEDY)
    staged = llm.generate(PROMPTS, seeded)
    assert ids(staged) == ids(alone)
    assert staged[0].logprobs == [pytest.approx(entry) for entry in alone[0].logprobs]
    stats = llm.stats
    assert (stats.preemptions > 0) == tight
    assert stats.cached_tokens > 0
    assert not drafts or 0 < stats.accepted_tokens < stats.drafted_tokens


@pytest.mark.parametrize("options", [{}, {"kernels": "torch", "graph_mode": "replay"}], ids=str)
def test_stages_replay_their_decode_steps(toy, expected, options):
    """The runners that the workers build, wired up here so that their graphs can be seen."""
    folder, config = toy(num_hidden_layers=3), EngineConfig(pipeline_parallel_size=3, **options)
    checkpoint, config = open_checkpoint(folder), replace(config, device="cpu")
    stages = [load_runner(checkpoint, config, StageRunner, layers) for layers in split_layers(3, 3)]

    class InARow(Runner):
        reset = close = None

        def execute(self, plan):
            result = None
            for stage in stages:
                result = stage.run(plan, result)
            return result

    engine = Engine(Scheduler(config, stages[0].num_blocks), InARow(config, 0, None))
    requests = [Request(index, prompt, TWELVE) for index, prompt in enumerate(PROMPTS)]
    for request in requests:
        engine.scheduler.add_request(request)
    while engine.scheduler.requests:
        engine.step()
    assert [r.token_ids[-12:] for r in requests] == expected(folder, PROMPTS, TWELVE)
    assert all(stage.graphs.graphs for stage in stages)
    for stage in stages:
        check_graphs(
            "replay",
            lambda c, n, mode, s=stage: StageRunner(s.model, c, 64, n, s.backend, mode),
            config,
        )


def test_the_default_kernels_in_real_stages(make_llm, assert_same):
    assert_same(make_llm(pipeline_parallel_size=2, dtype="auto", graph_mode="replay"))


def test_a_scheduler_of_your_own_may_go_over_the_stages_budget(pipeline, assert_same):
    assert_same(pipeline(max_num_batched_tokens=1000), random_prompts(300))


def test_tied_head(pipeline, assert_same):
    llm = pipeline()
    assert "lm_head.weight" not in load_file(llm.checkpoint.folder / "model.safetensors")
    assert_same(llm)


def test_chunks_in_flight(pipeline, assert_same):
    llm = pipeline(max_num_batched_tokens=10)
    depths = []

    def look(plan):
        for request in llm.engine.scheduler.running:
            assert request.num_computed_tokens <= request.num_tokens
            depths.append(1 + len(llm.engine._in_flight))

    after_each_schedule(llm, look)
    assert_same(llm, random_prompts(12, 12))
    assert max(depths) == 2


def test_a_trace_shows_two_chunks_of_one_prompt_in_flight(pipeline):
    llm = pipeline(max_num_batched_tokens=10)
    with trace.record(llm) as run:
        llm.generate(random_prompts(30), max_tokens=1)
    assert run.events[:3] == [("schedule", 0), ("schedule", 1), ("update", 0)]
    chunks = [step.plan.scheduled[0] for step in run.steps]
    assert [chunk.num_computed_tokens for chunk in chunks] == [0, 10, 20]
    assert len({chunk.request_id for chunk in chunks}) == 1


def test_row_moves_in_a_pipeline(pipeline, assert_same):
    llm = pipeline(max_num_batched_tokens=16)
    progress = []  # of the long prompt, in the plan that says that the short request has ended
    after_each_schedule(
        llm,
        lambda plan: plan.finished_ids and progress.append(plan.scheduled[0].num_computed_tokens),
    )
    assert_same(llm, random_prompts(3, 64, 7), [SamplingParams(max_tokens=1), TWELVE, TWELVE])
    assert 0 < progress[0] < 64


def test_send_not_awaited(pipeline, assert_same):
    """The receiver is frozen over and over, so the first stage runs as far ahead as it can."""
    done = threading.Event()

    def slow_down(process):
        while not done.wait(0.005):
            process.send_signal(signal.SIGSTOP)
            time.sleep(0.05)
            process.send_signal(signal.SIGCONT)

    thread = threading.Thread(target=slow_down, args=(workers(pipeline())[1],))
    thread.start()
    try:
        for _ in range(2):
            assert_same(pipeline(max_num_batched_tokens=8), random_prompts(64, 40))
    finally:
        done.set()
        thread.join()


@pytest.mark.parametrize("num_stages", [2, 3])
def test_decoding_requests_are_spread_over_the_plans(pipeline, num_stages):
    llm = pipeline(num_stages)
    plans = []
    after_each_schedule(llm, lambda plan: plans.append((plan, len(llm.engine._in_flight))))
    llm.generate(random_prompts(*[5] * 6), max_tokens=10)
    steady = [(plan, others) for plan, others in plans if plan.scheduled][num_stages:-num_stages]
    shapes = {(len(plan.scheduled), plan.num_steps, others + 1) for plan, others in steady}
    assert shapes == {(6 // num_stages, 1, num_stages)}


def test_abort_with_a_plan_in_flight(pipeline, assert_same):
    llm = pipeline(max_num_batched_tokens=4, num_blocks=24)
    dropped, other = ([llm.frontend.from_prompt(p, TWELVE)] for p in random_prompts(60, 3, seed=3))
    llm.frontend._dispatcher.submit(dropped + other)
    llm.frontend._dispatcher.wait(lambda: llm.stats.scheduler_calls)
    llm.frontend._dispatcher.cancel(dropped)
    assert llm.engine._in_flight
    llm.frontend._dispatcher.wait(other[0].has_ended)
    assert_same(llm)  # in the blocks that the dropped chunk is still writing to


@pytest.mark.parametrize("num_plans", [1, 2, 5])
def test_ctrl_c_with_plans_in_flight(pipeline, assert_same, num_plans):
    llm = pipeline(3, max_num_batched_tokens=8)
    calls = iter(range(10**6))
    after_each_schedule(
        llm, lambda plan: next(calls) == num_plans and signal.raise_signal(signal.SIGINT)
    )
    with pytest.raises(KeyboardInterrupt):
        llm.generate(random_prompts(50, 9, seed=4))
    assert_same(llm)


def test_ctrl_c_while_a_stage_is_stuck(pipeline, assert_same):
    llm = pipeline(max_num_batched_tokens=8)
    workers(llm)[1].send_signal(signal.SIGSTOP)
    threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        llm.generate(random_prompts(50, seed=5))
    workers(llm)[1].send_signal(signal.SIGCONT)
    assert_same(llm)


@pytest.mark.parametrize("stage", [0, 1])
def test_after_ctrl_c_a_stage_that_stays_stuck_is_replaced(
    pipeline, assert_same, monkeypatch, stage
):
    monkeypatch.setattr("tinyengine.pipeline.runner.PATIENCE", 0.1)
    llm = pipeline()
    assert_same(llm)
    before = workers(llm)
    before[stage].send_signal(signal.SIGSTOP)
    threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        llm.generate(PROMPTS)
    assert_same(llm)
    assert all(process.poll() is not None for process in before.values())


def test_a_stage_that_hangs_has_a_deadline_and_is_replaced(pipeline, assert_same, monkeypatch):
    llm = pipeline()
    assert_same(llm)
    before = workers(llm)
    before[1].send_signal(signal.SIGSTOP)
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="stage hangs"):
        patch.setattr("tinyengine.pipeline.runner.DEADLINE_SECONDS", 0.1)
        llm.generate(PROMPTS)
    assert all(process.poll() is not None for process in before.values())
    assert_same(llm)


def test_close_ends_the_calls_that_wait_for_a_stuck_stage(make_llm):
    llm, is_waiting = make_llm(pipeline_parallel_size=2), threading.Event()
    processes = workers(llm)
    processes[0].send_signal(signal.SIGSTOP)
    after_each_schedule(llm, lambda plan: is_waiting.set())
    with ThreadPoolExecutor(3) as pool:
        calls = [pool.submit(llm.generate, PROMPTS) for _ in range(2)]
        is_waiting.wait()
        try:
            pool.submit(llm.close).result(timeout=60)
            assert all(process.poll() is not None for process in processes.values())
        finally:
            processes[0].kill()
    for call in calls:
        with pytest.raises(RuntimeError, match="has been closed"):
            call.result()


def test_an_exception_in_a_stage_names_it_and_costs_no_worker(pipeline, assert_same):
    llm = pipeline(3)
    before = workers(llm)
    llm.engine.scheduler.finished_ids.append(-7)  # a request that no stage has heard of
    with pytest.raises(RuntimeError, match="stage 0 failed with KeyError: -7"):
        llm.generate(PROMPTS)
    assert_same(llm)
    assert workers(llm) is before


def test_a_dead_worker_is_named_and_the_next_call_starts_new_ones(pipeline, assert_same):
    llm = pipeline(3)
    before = workers(llm)
    after_each_schedule(llm, lambda plan: llm.stats.generated_tokens and before[1].kill())
    with pytest.raises(RuntimeError, match=r"stage 1 .*signal 9"):
        llm.generate(PROMPTS)
    assert all(process.poll() is not None for process in before.values())
    assert_same(pipeline(3))


def test_two_engines_leave_the_default_process_group_alone(pipeline, assert_same):
    two, three = pipeline(2), pipeline(3)
    assert not dist.is_initialized()
    for llm in (two, three, two):
        assert_same(llm)


@pytest.mark.skipif(not Path("/proc/net/tcp").exists(), reason="reads Linux's socket table")
def test_only_loopback_is_listened_on(pipeline):
    for pid in [os.getpid(), *(process.pid for process in workers(pipeline()).values())]:
        files = {os.path.realpath(entry) for entry in os.scandir(f"/proc/{pid}/fd")}
        inodes = {file.split("socket:[")[1][:-1] for file in files if "socket:[" in file}
        tables = Path("/proc/net").glob("tcp*")
        rows = [line.split() for table in tables for line in table.read_text().splitlines()]
        listening = {row[1].split(":")[0] for row in rows if row[3] == "0A" and row[9] in inodes}
        assert listening == {"0100007F"}  # 127.0.0.1
