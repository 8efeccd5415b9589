"""The profiler's ranges, and a trace's spans."""

from collections import Counter

import pytest
import torch

from tests.devices import on_each_device
from tests.helpers import ids, random_prompts
from tinyengine import SamplingParams, trace
from tinyengine.kernels.cpu.compiler import kernel

PROMPTS, PARAMS = random_prompts(5, 9), SamplingParams(max_tokens=21)
# A pass over the prompts, and windows of 16 and 4. A plan's batch and tensors are prepared apart.
COUNTS = {"schedule": 3, "prepare": 6, "step": 21, "readback": 3, "update": 3, "detokenize": 3}


def ranges(llm):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        llm.generate(PROMPTS, PARAMS)
    names = [event.name.partition("tinyengine.")[2] for event in profile.events()]
    return Counter(filter(None, names))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_profiler_shows_each_phase(make_llm, dtype):
    assert ranges(make_llm(dtype=dtype)) == COUNTS


def test_with_async_scheduling_and_with_stages(make_llm):
    found = ranges(make_llm(async_scheduling=True))
    assert found.pop("schedule") > 3  # it also asks while a plan is in flight
    assert found == {name: count for name, count in COUNTS.items() if name != "schedule"}
    assert set(ranges(make_llm(pipeline_parallel_size=2))) == set(COUNTS) - {"step"}


@pytest.mark.parametrize("timing_only", [False, True])
def test_replayed_steps_are_timed_and_stay_replayed(make_llm, monkeypatch, timing_only):
    llm, bound, bind = make_llm(dtype="auto"), [], kernel.__call__
    wanted = ids(llm.generate(PROMPTS, PARAMS))
    monkeypatch.setattr(
        kernel, "__call__", lambda k, *a, **o: (bound.append(k.body.__name__), bind(k, *a, **o))
    )
    with trace.record(llm, timing_only=timing_only) as run:
        assert ids(llm.generate(PROMPTS, PARAMS)) == wanted
    assert bound.count("_pick_best") == 1  # the prompts' step
    assert Counter(span.phase for span in run.spans) == COUNTS
    assert len(run.steps) == (0 if timing_only else 3)


def test_spans_on_a_clock_that_only_known_work_moves(make_llm, monkeypatch):
    llm, clock = make_llm(), [100.0]

    def charge(owner, name, seconds):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: clock.append(seconds) or real(*args))

    charge(llm.engine.scheduler, "schedule", 0.007)
    charge(llm.engine.runner.model, "run_layers", 0.002)
    with monkeypatch.context() as patch:
        patch.setattr("time.perf_counter", lambda: sum(clock))
        with trace.record(llm, timing_only=True) as run:
            llm.generate(PROMPTS, max_tokens=3)
    steps = [1e3 * t for span in run.spans if span.on_device for t in (span.start, span.end)]
    assert steps == pytest.approx([7, 9, 16, 18, 18, 20])

    viz = pytest.importorskip("tinyengine.viz")
    assert "Host 14.0 ms and device 6.0 ms, of 20.0" in viz.timeline(run).alt
    assert "Host 7.0 ms and device 2.0 ms, of 9.0" in viz.timeline(run, 8, 17).alt
    with pytest.raises(ValueError, match="nothing ran between"):
        viz.timeline(run, 30, 40)


@on_each_device
def test_each_step_has_one_span_on_the_device(make_llm, device):
    llm = make_llm(device=device, dtype="float32", num_blocks=9)
    with trace.record(llm, timing_only=True) as run:
        llm.generate(PROMPTS, PARAMS)
    times = [t for span in run.spans if span.on_device for t in (span.start, span.end)]
    assert len(times) == 2 * 21 and times == sorted(times)
