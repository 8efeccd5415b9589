from itertools import pairwise

import pytest

from tinyengine import SamplingParams, trace
from tinyengine.scheduler.request import Request

PROMPTS = [[1, 2, 3, 4, 5, 6], [7, 8, 9], [9, 8, 7, 6, 5, 4, 3, 2, 1]]
PARAMS = [SamplingParams(max_tokens=n) for n in (17, 5, 12)]


def traced(llm):
    with trace.record(llm) as run:
        llm.generate(PROMPTS, PARAMS, use_tqdm=False)
    return run


@pytest.mark.parametrize("graph_mode", ["off", "replay"])
@pytest.mark.parametrize("mega_step_size", [1, 16])
def test_every_token_is_recorded_once_in_its_slot(
    make_llm, toy, expected, graph_mode, mega_step_size
):
    options = {"graph_mode": graph_mode, "mega_step_size": mega_step_size}
    llm = make_llm(block_size=4, max_num_batched_tokens=8, **options)
    run = traced(llm)
    inputs = [[], [], []]
    for step in run.steps:
        for forward in step.forwards:
            for row, span in enumerate(pairwise(forward.query_start_loc)):
                request_id = forward.request_ids[row]
                blocks = step.after_schedule.requests[request_id].block_ids
                for index in range(*span) if not forward.active or forward.active[row] else ():
                    position = len(inputs[request_id])
                    assert forward.positions[index] == position
                    assert forward.slot_mapping[index] == blocks[position // 4] * 4 + position % 4
                    inputs[request_id].append(forward.input_ids[index])
    outputs = expected(toy(), PROMPTS, PARAMS)
    assert inputs == [prompt + out[:-1] for prompt, out in zip(PROMPTS, outputs, strict=True)]
    assert sum(len(step.forwards) for step in run.steps) == llm.stats.forward_passes


def test_a_window_holds_its_tokens_and_each_delta(make_llm, toy, expected):
    forwards = traced(make_llm(block_size=4, graph_mode="replay")).steps[1].forwards
    row = forwards[0].request_ids.index(1)
    tokens = expected(toy(), PROMPTS, PARAMS)[1]
    assert [forward.sampled[row] for forward in forwards] == tokens[1:] + [None] * 12
    assert [forward.after.active[row] for forward in forwards] == [True] * 3 + [False] * 13
    assert all(a.after.slot_mapping == b.slot_mapping for a, b in pairwise(forwards))


def test_a_recording_that_ends_with_a_plan_in_flight(make_llm):
    engine = make_llm(max_num_batched_tokens=4, async_scheduling=True).engine
    with trace.record(engine) as run:
        engine.add(Request(5, PROMPTS[0], PARAMS[0]))
        engine.step()
    assert run.events == [("schedule", 0), ("update", 0), ("schedule", 1)]
    assert [step.after_schedule.requests[5].num_computed_tokens for step in run.steps] == [4, 6]
    assert [len(step.forwards) for step in run.steps] == [1, 0]
    assert run.steps[1].output is None and run.names == {5: "A"}


def test_a_pipeline_has_events_and_no_metadata(make_llm):
    run = traced(make_llm(pipeline_parallel_size=2, max_num_batched_tokens=4))
    assert run.events[:3] == [("schedule", 0), ("schedule", 1), ("update", 0)]
    assert not any(step.forwards for step in run.steps)
    assert {r.status for r in run.steps[-1].after_update.requests.values()} == {"length"}


def test_nothing_is_left_behind_even_after_an_error(make_llm):
    llm = make_llm(graph_mode="replay")
    parts = (llm.engine.scheduler, llm.engine.runner, llm.engine.runner.graphs)
    before = [set(vars(part)) for part in parts]
    with pytest.raises(KeyError), trace.record(llm) as outer:
        inner = traced(llm)
        raise KeyError
    assert [set(vars(part)) for part in parts] == before
    assert traced(llm).names == {3: "A", 4: "B", 5: "C"}
    assert len(outer.steps) == len(inner.steps) == 2


def test_recordings_may_end_in_any_order(make_llm):
    llm = make_llm()
    before = set(vars(llm.engine.scheduler))
    first, second = trace.record(llm), trace.record(llm)
    runs = first.__enter__(), second.__enter__()
    first.__exit__(None, None, None)
    llm.generate(PROMPTS, PARAMS)
    second.__exit__(None, None, None)
    assert [len(run.steps) for run in runs] == [0, 2]
    assert set(vars(llm.engine.scheduler)) == before


def test_only_an_engine_can_be_recorded():
    with pytest.raises(TypeError, match="LLM or an Engine"), trace.record("gpt2"):
        pass
