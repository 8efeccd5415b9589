"""`async_scheduling` changes when a plan is launched, and never a token or a logprob."""

from dataclasses import replace

import pytest
import torch

from tests.devices import CUDA
from tests.helpers import ids, random_prompts
from tests.toy_tokenizers import save_text_model
from tinyengine import LLM, SamplingParams, trace
from tinyengine.frontend.generation import Generation
from tinyengine.protocol import SCRATCH_BLOCK
from tinyengine.runner.mega_step import Window
from tinyengine.runner.model_runner import ModelRunner
from tinyengine.scheduler.async_scheduler import AsyncScheduler
from tinyengine.scheduler.request import Request
from tinyengine.scheduler.scheduler import Scheduler

PROMPTS = random_prompts(1, 37, 16, 5, 15, 9, vocab_size=90)
LONG = SamplingParams(max_tokens=70, logprobs=2)
ENGINES = {  # how the step runs
    "eager": {},
    "padded replay": {"graph_mode": "replay"},
    "numba": {"dtype": "float32"},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_text_model(tmp_path_factory.mktemp("text"), "byte_level")


@pytest.fixture(scope="module")
def params(folder):
    """Requests that end at different times and in each way, most of them with a penalty."""
    params = [
        replace(LONG, temperature=i % 2, seed=i, repetition_penalty=[1.5, 1, 0.7][i % 3])
        for i in range(len(PROMPTS))
    ]
    params[5] = replace(params[5], frequency_penalty=1)
    with LLM(folder, device="cpu", dtype="float64") as llm:
        free = llm.generate(PROMPTS, params)
    for index, position in ((0, 50), (3, 21)):
        params[index] = replace(params[index], stop_token_ids=[free[index].token_ids[position]])
    params[1] = replace(params[1], stop=free[1].text[30:33])
    params[4] = replace(params[4], max_tokens=41)
    return params


@pytest.fixture(params=["when it is waited for", "at once"])
def work_runs(request, monkeypatch):
    """The two extremes of a GPU. A CPU on its own does the first."""

    def launch_at_once(runner, plan):
        results = runner._start(plan)
        return lambda: runner._read_back(results)

    if request.param == "at once":
        monkeypatch.setattr(ModelRunner, "launch", launch_at_once)


def continuations(run):
    """The steps that were planned before the one ahead of them was processed."""
    at = run.events.index
    return [n for n in range(1, len(run.steps)) if at(("schedule", n)) < at(("update", n - 1))]


def assert_same(ours, theirs, tolerance):
    assert [(c.token_ids, c.text, c.finish_reason) for c in ours] == [
        (c.token_ids, c.text, c.finish_reason) for c in theirs
    ]
    for one, other in zip(ours, theirs, strict=True):
        assert one.logprobs == [pytest.approx(step, abs=tolerance) for step in other.logprobs]


@pytest.mark.usefixtures("work_runs")
@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("window", [1, 5, 16])
def test_the_same_tokens_and_logprobs(folder, make_llm, expected, params, window, engine):
    options = ENGINES[engine] | {"mega_step_size": window, "block_size": 4}
    plain = make_llm(folder, **options).generate(PROMPTS, params)
    assert [c.finish_reason for c in plain].count("stop") == 3
    assert ids(plain)[2::2] == expected(folder, PROMPTS[2::2], params[2::2])
    for limits in ({}, {"num_blocks": 45, "max_num_batched_tokens": 11}, {"max_num_seqs": 2}):
        llm = make_llm(folder, async_scheduling=True, **options, **limits)
        abandoned = llm.stream(PROMPTS[5], LONG)
        next(abandoned)
        with trace.record(llm) as run:
            first = llm.generate(PROMPTS[:3], params[:3])
            abandoned.close()
            outputs = llm.generate(PROMPTS, params)
        assert_same(first + outputs, plain[:3] + plain, 0 if engine == "numba" else 1e-9)
        assert continuations(run) and all(step.output for step in run.steps)
        assert (llm.stats.preemptions > 0) == ("num_blocks" in limits)
        assert llm.stats.used_blocks == 0


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=CUDA)])
@pytest.mark.parametrize("graph_mode", ["off", "cuda"])
@pytest.mark.parametrize("window", [1, 5, 16])
def test_the_same_on_a_gpu(device, folder, make_llm, params, window, graph_mode):
    options = {"device": device, "dtype": "float32", "mega_step_size": window, "num_blocks": 64}
    plain = make_llm(folder, graph_mode="off", **options).generate(PROMPTS, params)
    llm = make_llm(folder, graph_mode=graph_mode, async_scheduling=True, **options)
    assert_same(llm.generate(PROMPTS, params), plain, 1e-3)


@pytest.mark.usefixtures("work_runs")
def test_an_abort_in_the_middle_of_a_chain(folder, make_llm, expected):
    llm = make_llm(folder, async_scheduling=True, mega_step_size=3, block_size=2, num_blocks=60)
    engine, requests = llm.engine, [Request(n, PROMPTS[n], LONG) for n in (0, 3, 5)]
    for request in requests[:2]:
        engine.scheduler.add_request(request)
    for _ in range(4):
        engine.step()
    assert engine.scheduler.is_in_flight(requests[0])
    engine.scheduler.abort(0)
    engine.scheduler.add_request(requests[2])  # it gets the blocks that are still being written
    while engine.scheduler.requests:
        engine.step()
    assert [r.token_ids[-70:] for r in requests[1:]] == expected(folder, PROMPTS[3::2], LONG)


def test_a_plan_is_launched_before_the_last_is_read_or_turned_into_text(
    folder, make_llm, monkeypatch
):
    llm, log = make_llm(folder, async_scheduling=True, mega_step_size=4), []

    def note(owner, name):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: log.append(name) or real(*args))

    note(llm.engine.runner, "launch")
    note(llm.engine.runner, "_read_back")
    add = Generation.add
    monkeypatch.setattr(Generation, "add", lambda *args: log.append("detokenize") or add(*args))
    with trace.record(llm) as run:
        llm.generate(PROMPTS[3], max_tokens=13)
    prompt, window = ["_read_back", "launch", "detokenize"], ["launch", "_read_back", "detokenize"]
    assert log == ["launch", *prompt, *window, *window, "_read_back", "detokenize"]
    assert continuations(run) == [2, 3]
    positions = [forward.positions for step in run.steps[1:] for forward in step.forwards]
    assert positions == [[position] for position in range(5, 17)]


def test_a_row_that_has_stopped_sits_out_the_continuation(folder, make_llm, expected):
    stop = expected(folder, PROMPTS[3:4], LONG)[0][2]
    llm = make_llm(folder, async_scheduling=True, mega_step_size=4)
    with trace.record(llm) as run:
        llm.generate(PROMPTS[2:4], [LONG, replace(LONG, stop_token_ids=[stop])])
    for forward in run.steps[2].forwards:
        assert (forward.request_ids, forward.active) == ([0, 1], [True, False])
        assert forward.slot_mapping[1] == SCRATCH_BLOCK
    assert continuations(run)[:2] == [2, 4]  # the ending broke the chain


def test_the_last_ending_leaves_nothing_in_flight(folder, make_llm, expected):
    stop = expected(folder, PROMPTS[3:4], LONG)[0][2]
    engine = make_llm(folder, async_scheduling=True, mega_step_size=4).engine
    engine.scheduler.add_request(Request(0, PROMPTS[3], replace(LONG, stop_token_ids=[stop])))
    with trace.record(engine) as run:
        while engine.scheduler.requests:
            engine.step()
    assert [step.output.sampled_token_ids for step in run.steps[2:]] == [{0: []}]


@pytest.mark.parametrize("lost", range(5))
def test_each_piece_of_carried_state_matters(folder, make_llm, params, monkeypatch, lost):
    def recorded():
        llm = make_llm(folder, async_scheduling=True, mega_step_size=5)
        llm.engine.runner.kv_cache.zero_()
        with trace.record(llm) as run:
            llm.generate(PROMPTS[::3], params[::3])
        return [step.forwards for step in run.steps]

    right, state = recorded(), Window.state
    monkeypatch.setattr(Window, "state", lambda w: state(w)[:lost] + state(w)[lost + 1 :])
    assert recorded() != right


def test_a_launch_never_waits_for_the_device(make_llm, monkeypatch):
    """`meta` tensors have no values, so any look at one raises."""
    monkeypatch.setattr("tinyengine.startup.choices.choose_device", lambda _: torch.device("meta"))
    monkeypatch.setattr("tinyengine.runner.model_runner.start_read_back", lambda *_: None)
    engine = make_llm(async_scheduling=True, num_blocks=9).engine
    engine.scheduler.add_request(Request(0, [1], replace(LONG, repetition_penalty=2)))
    for _ in range(2):
        engine.runner.launch(engine.scheduler.schedule())
    assert engine.stats.forward_passes == 32


@pytest.mark.usefixtures("work_runs")
def test_a_scheduler_that_chains_nothing_gives_the_same(folder, make_llm, params):
    llm = make_llm(folder, async_scheduling=True, max_num_batched_tokens=11)
    assert isinstance(llm.engine.scheduler, AsyncScheduler)
    llm.engine.scheduler = Scheduler(llm.config, llm.engine.scheduler.num_blocks)
    assert_same(llm.generate(PROMPTS, params), make_llm(folder).generate(PROMPTS, params), 1e-9)


def test_a_policy_that_reorders_the_rows_breaks_the_chain(folder, make_llm, expected):
    llm, prompts = make_llm(folder, async_scheduling=True), [[5, 6, 7], [8, 9, 10]]
    scheduler, schedule = llm.engine.scheduler, llm.engine.scheduler.schedule
    scheduler.schedule = lambda: scheduler.running.reverse() or schedule()
    assert ids(llm.generate(prompts, LONG)) == expected(folder, prompts, LONG)


def test_drafts_are_refused(tmp_path):
    with pytest.raises(ValueError, match="async_scheduling or num_speculative_tokens"):
        LLM(tmp_path, async_scheduling=True, num_speculative_tokens=2)
