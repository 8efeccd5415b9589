"""However a call ends, no block leaks, no cached prefix is poisoned and no outputs mix."""

import gc
import linecache
import os
import re
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import tinyengine
from tests.helpers import check_pool, ids, random_prompts
from tests.toy_tokenizers import decode, save_text_model, toy_tokenizer
from tinyengine import SamplingParams
from tinyengine.frontend.generation import Generation
from tinyengine.models.toy import save_toy_model
from tinyengine.runner.graphs import StepGraphs
from tinyengine.scheduler.request import Request

PROMPTS = random_prompts(9, 3, vocab_size=90)  # none ends inside a character
PROMPTS.append(PROMPTS[0][:8] + [7])  # it can hit the prefix cache
PARAMS = SamplingParams(max_tokens=7)
LONG = SamplingParams(max_tokens=40)
BYSTANDER = SamplingParams(max_tokens=9, n=2, temperature=1, seed=0, logprobs=0, stop="never")
TIGHT = {"block_size": 2, "num_blocks": 10, "max_num_batched_tokens": 8, "mega_step_size": 3}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_text_model(tmp_path_factory.mktemp("text"), "byte_level", num_hidden_layers=1)


@pytest.fixture
def assert_sound(folder, expected):
    def check(llm):
        assert llm.stats.used_blocks == 0
        check_pool(llm.engine.scheduler.pool, [])
        assert ids(llm.generate(PROMPTS, PARAMS)) == expected(folder, PROMPTS, PARAMS)
        assert not llm.engine.scheduler.requests

    return check


@pytest.fixture
def long_texts(folder, expected):
    return [decode(toy_tokenizer("byte_level"), out) for out in expected(folder, PROMPTS, LONG)]


def strike(patch, owner, name, action, call=1, after=False):
    """Run `action` before or after the given call of a method."""
    real, calls = getattr(owner, name), []

    def wrapper(*args):
        calls.append(None)
        due = len(calls) == call
        if due and not after:
            action()
        result = real(*args)
        if due and after:
            action()
        return result

    patch.setattr(owner, name, wrapper)


def raiser(error):
    def action():
        raise error("planted")

    return action


STAGES = {
    "add_request": lambda engine: engine.scheduler,
    "schedule": lambda engine: engine.scheduler,
    "grow": lambda engine: engine.scheduler.pool,
    "execute": lambda engine: engine.runner,
    "update": lambda engine: engine.runner.batch,
    "run_layers": lambda engine: engine.runner.model,
    "_decode": lambda engine: engine.runner,
    "_read_back": lambda engine: engine.runner,
    "update_from_output": lambda engine: engine.scheduler,
    "cache_full_blocks": lambda engine: engine.scheduler.pool,
    "release": lambda engine: engine.scheduler.pool,
    "add": lambda engine: Generation,
}


@pytest.mark.parametrize("stage", STAGES)
def test_a_failure_at_each_stage_of_a_step(folder, make_llm, assert_sound, stage):
    for error, call, after in [
        (KeyboardInterrupt, 1, False),
        (MemoryError, 1, True),
        (RuntimeError, 3, False),
        (KeyboardInterrupt, 3, True),
    ]:
        llm = make_llm(folder, **TIGHT)
        with pytest.MonkeyPatch.context() as patch, pytest.raises(error, match="planted"):
            strike(patch, STAGES[stage](llm.engine), stage, raiser(error), call, after)
            llm.generate(PROMPTS, PARAMS)
        assert_sound(llm)


def run_traced(llm, on_line, bystanders):
    """Call `on_line` before each line of the package that a `generate` runs beside another call."""
    package = str(Path(tinyengine.__file__).parent)

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(package):
            return None
        if event == "line":
            on_line((frame.f_code.co_filename, frame.f_lineno))
        return trace

    previous = sys.gettrace()
    # With no cached prefix, token bytes or recording, every run takes the same path.
    llm.engine.reset()
    llm.frontend.encoder._kept().pop("memo", None)
    if isinstance(graphs := llm.engine.runner.graphs, StepGraphs):
        graphs.clear()
    bystanders[:] = [llm.frontend.from_prompt(PROMPTS[1], BYSTANDER)]
    llm.frontend._dispatcher.submit(bystanders)
    sys.settrace(trace)
    try:
        llm.generate(PROMPTS, PARAMS, stop="never")
    finally:
        sys.settrace(previous)
        llm.frontend._dispatcher.wait(bystanders[0].is_complete)


@pytest.mark.parametrize("overlap", [False, True])
def test_ctrl_c_at_any_line_ends_only_its_own_call(folder, make_llm, assert_sound, overlap):
    """A line is struck in the middle one of all the times that it runs.

    A third of the delicate files' lines are, and a few of the others. EVERY_LINE=1 for all.
    """
    llm, visits, others = (
        make_llm(folder, dtype="float32", async_scheduling=overlap, **TIGHT),
        [],
        [],
    )
    wanted = llm.generate(PROMPTS[1], BYSTANDER)
    run_traced(llm, visits.append, others)
    assert llm.stats.preemptions and llm.stats.cached_tokens
    # A tracer, unlike a signal, can strike at `try:`, or between a `with` block and its clean-up.
    unreachable = re.compile(r" *(with |try:)").match
    lines = [at for at in dict.fromkeys(visits) if not unreachable(linecache.getline(*at))]
    lines = [at for at in lines if not at[0].endswith("progress.py")]  # __del__ swallows errors
    assert len(lines) > 400
    if not os.environ.get("EVERY_LINE"):
        delicate = ("dispatcher.py", "generation.py", "engine.py", "block_pool.py", "recording.py")
        lines = [
            at
            for n, at in enumerate(lines)
            if n % (3 if at[0].endswith(delicate) else 20) == overlap
        ]
    for line in lines:
        countdown = iter(range(visits.count(line) // 2, -1, -1))

        def interrupt(at, line=line, countdown=countdown):
            if at == line and next(countdown) == 0:
                raise KeyboardInterrupt(line)

        with pytest.raises(KeyboardInterrupt):
            run_traced(llm, interrupt, others)
        assert others[0].result() == wanted, line
        assert_sound(llm)


def test_ctrl_c_spares_another_threads_call_and_the_prefix_cache(
    folder, make_llm, long_texts, assert_sound
):
    llm, [cached] = make_llm(folder), random_prompts(50, seed=5)
    wanted, execute, other = llm.generate(cached, PARAMS), llm.engine.runner.execute, []

    def interrupted(plan):
        if not other:
            other.append(pool.submit(llm.generate, PROMPTS[0], LONG))
            while not llm.frontend._dispatcher._inbox:
                time.sleep(0.001)
            llm.engine.runner.execute = execute
            signal.raise_signal(signal.SIGINT)

    stream = llm.stream(PROMPTS[2], LONG)  # it is in the middle of its output
    start, llm.engine.runner.execute = next(stream), interrupted
    with ThreadPoolExecutor(1) as pool, pytest.raises(KeyboardInterrupt):
        llm.generate(PROMPTS[1], LONG)
    assert start + "".join(stream) == long_texts[2]
    assert other[0].result().text == long_texts[0]
    before = llm.stats.cached_tokens
    assert llm.generate(cached, PARAMS) == wanted and llm.stats.cached_tokens == before + 48
    assert_sound(llm)


def test_the_scheduler_runs_on_the_callers_thread_where_a_debugger_sees_it(folder, make_llm):
    llm, names, previous = make_llm(folder), set(), sys.gettrace()
    sys.settrace(lambda frame, *_: names.add(frame.f_code.co_qualname))
    try:
        llm.generate(PROMPTS[0], PARAMS)
    finally:
        sys.settrace(previous)
    assert "Scheduler.schedule" in names


def test_only_a_stop_string_ends_a_request_through_abort(folder, make_llm, monkeypatch):
    llm, aborted = make_llm(folder), []
    abort = llm.engine.scheduler.abort
    monkeypatch.setattr(
        llm.engine.scheduler, "abort", lambda one: abort(one) or aborted.append(one)
    )
    text = llm.generate(PROMPTS[0], max_tokens=30).text
    assert aborted == []
    assert llm.generate(PROMPTS[0], stop=text[5:8]).finish_reason == "stop" and aborted == [1]


def test_close_in_the_middle_of_this_threads_step(folder, make_llm, monkeypatch):
    """As a handler of SIGTERM would."""
    llm = make_llm(folder)
    strike(monkeypatch, llm.engine.runner, "_decode", llm.close)
    with pytest.raises(RuntimeError, match="has been closed"):
        llm.generate(PROMPTS, LONG)
    assert not hasattr(llm.engine.runner, "kv_cache")


def test_a_second_ctrl_c_during_the_clean_up(folder, make_llm, assert_sound, monkeypatch):
    llm = make_llm(folder)
    strike(monkeypatch, llm.engine.runner, "execute", raiser(KeyboardInterrupt), call=2)
    strike(monkeypatch, llm.engine.runner, "reset", raiser(KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        llm.generate(PROMPTS, PARAMS)
    assert_sound(llm)


@pytest.mark.parametrize("how", ["closed", "dropped", "never started"])
def test_an_abandoned_stream(folder, make_llm, assert_sound, how):
    llm = make_llm(folder, block_size=2)
    stream = llm.stream(PROMPTS[0], LONG)
    if how != "never started":
        next(stream), next(stream)
        assert llm.stats.used_blocks > 0
    if how == "closed":
        stream.close()
    if how == "dropped":
        del stream
    assert_sound(llm)
    assert llm.stats.cached_tokens == (0 if how == "never started" else 16)


def test_a_stream_collected_in_the_middle_of_a_step(folder, make_llm, assert_sound, monkeypatch):
    llm = make_llm(folder)
    cycle = [llm.stream(PROMPTS[0], LONG)]
    cycle.append(cycle)
    next(cycle[0])
    holder = [cycle]
    del cycle
    strike(monkeypatch, llm.engine.runner, "execute", lambda: (holder.clear(), gc.collect()))
    llm.generate([1], max_tokens=1)
    assert_sound(llm)


@pytest.mark.parametrize("num_blocks", [4, 64])
def test_generate_during_open_streams(folder, make_llm, long_texts, assert_sound, num_blocks):
    llm = make_llm(folder, num_blocks=num_blocks, mega_step_size=4)
    first, second = llm.stream(PROMPTS[0], LONG), llm.stream(PROMPTS[1], LONG)
    starts = next(first), next(second)
    assert llm.generate(PROMPTS[2], LONG).text == long_texts[2]
    assert [starts[0] + "".join(first), starts[1] + "".join(second)] == long_texts[:2]
    assert_sound(llm)


def test_an_open_stream_learns_of_a_failure_elsewhere(folder, make_llm, assert_sound, monkeypatch):
    llm = make_llm(folder)
    stream = llm.stream(PROMPTS[0], LONG)
    next(stream)
    strike(monkeypatch, llm.engine.runner, "execute", raiser(MemoryError))
    with pytest.raises(MemoryError):
        llm.generate(PROMPTS, PARAMS)
    assert_sound(llm)
    with pytest.raises(RuntimeError, match="another call .* send it again"):
        list(stream)


@pytest.mark.parametrize("overlap", [False, True])
def test_threads_never_mix_outputs(folder, make_llm, long_texts, assert_sound, overlap):
    llm = make_llm(folder, num_blocks=7, mega_step_size=4, async_scheduling=overlap)
    start = threading.Barrier(3)

    def work(index):
        start.wait()
        texts = set()
        for _ in range(4):
            next(llm.stream(PROMPTS[index], LONG))  # and abandon it
            texts.add(llm.generate(PROMPTS[index], LONG).text)
            texts.add("".join(llm.stream(PROMPTS[index], LONG)))
        return texts

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(3) as pool:
            assert list(pool.map(work, range(3))) == [{text} for text in long_texts]
    finally:
        sys.setswitchinterval(interval)
    assert_sound(llm)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("temperature", [0, 1e-3])
@pytest.mark.parametrize("position", [0, 3])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_non_finite_logits_name_the_request(
    tmp_path, toy, make_llm, expected, value, position, temperature, dtype
):
    """One token's embedding is damaged: in the prompt, or in the middle of a window."""
    healthy, doomed = PROMPTS[:2]
    outputs = expected(toy(), [healthy, doomed], PARAMS)
    weights = load_file(save_toy_model(tmp_path) / "model.safetensors")
    weights["model.embed_tokens.weight"][(doomed + outputs[1])[len(doomed) - 1 + position]] = value
    save_file(weights, tmp_path / "model.safetensors", metadata={"format": "pt"})
    llm = make_llm(tmp_path, dtype=dtype, block_size=2, num_blocks=14)
    with pytest.raises(FloatingPointError, match=f"prompt 1: .* token {position} are not finite"):
        llm.generate([healthy, doomed], PARAMS, temperature=temperature, seed=0)
    assert llm.stats.used_blocks == 0
    assert ids(llm.generate([healthy] * 4, PARAMS)) == outputs[:1] * 4  # in the same blocks


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("budget", [24, 100])
def test_non_finite_logits_poison_no_cached_prefix(
    tmp_path, toy, make_llm, expected, budget, dtype
):
    """Within a chunk, a NaN reaches the tokens before it too, because 0 * NaN is NaN."""
    prefix, damaged = list(range(20)), 199
    weights = load_file(save_toy_model(tmp_path) / "model.safetensors")
    weights["model.embed_tokens.weight"][damaged] = torch.nan
    save_file(weights, tmp_path / "model.safetensors", metadata={"format": "pt"})
    llm = make_llm(tmp_path, dtype=dtype, max_num_batched_tokens=budget)
    params = SamplingParams(max_tokens=1)
    with pytest.raises(FloatingPointError):
        llm.generate([*prefix, damaged, *prefix], params)
    assert ids(llm.generate([prefix], params)) == expected(toy(), [prefix], params)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_nan_does_not_survive_an_abort(tmp_path, toy, make_llm, expected, dtype):
    prefix, damaged = list(range(20)), 199
    weights = load_file(save_toy_model(tmp_path) / "model.safetensors")
    weights["model.embed_tokens.weight"][damaged] = torch.nan
    save_file(weights, tmp_path / "model.safetensors", metadata={"format": "pt"})
    llm = make_llm(tmp_path, dtype=dtype, max_num_batched_tokens=24)
    llm.engine.scheduler.add_request(Request(-1, [*prefix, damaged, *prefix], PARAMS))
    llm.engine.step()
    llm.engine.scheduler.abort(-1)
    assert ids(llm.generate([prefix], PARAMS)) == expected(toy(), [prefix], PARAMS)
