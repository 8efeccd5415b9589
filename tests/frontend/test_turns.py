"""A call is not held up by another: counted in plans, never in seconds."""

import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest

from tests.helpers import ids, random_prompts
from tinyengine import SamplingParams
from tinyengine.config import EngineConfig
from tinyengine.protocol import ModelRunnerOutput
from tinyengine.scheduler.request import Call, Request
from tinyengine.scheduler.scheduler import Scheduler

PATIENCE = 60  # seconds; it is reached only if the test fails


def plans_waited(llm, prompts, max_tokens, arrives_at=3):
    """Send a one-token call during a plan of a large one. Count the plans that land before its own.

    Once it has its token, the large call stands still in its next plan until the small one returns.
    """
    scheduler, dispatcher, landed = llm.engine.scheduler, llm.dispatcher, []
    update, submit = scheduler.update_from_output, dispatcher.submit
    submitted, small = threading.Event(), []

    def counting(plan, output):
        if any(landed):
            small[0].result(PATIENCE)
        elif len(landed) == arrives_at:
            dispatcher.submit = lambda generations: (submit(generations), submitted.set())
            small.append(pool.submit(llm.generate, [7, 8], max_tokens=1))
            assert submitted.wait(PATIENCE)
        landed.append(any(entry.request_id == len(prompts) for entry in plan.scheduled))
        return update(plan, output)

    scheduler.update_from_output = counting
    with ThreadPoolExecutor(1) as pool:
        llm.generate(prompts, max_tokens=max_tokens)
    assert len(landed) > landed.index(True) + 2
    return landed.index(True) - arrives_at


@pytest.mark.parametrize("overlap", [False, True])
def test_a_small_call_waits_two_plans_at_most_when_there_is_room(make_llm, overlap):
    llm = make_llm(async_scheduling=overlap)
    assert plans_waited(llm, random_prompts(4, 5, 6, 7), 200) == 1 + overlap


@pytest.mark.parametrize("overlap", [False, True])
def test_it_passes_a_queue_that_waits_for_more_blocks_than_it_needs(make_llm, overlap):
    llm = make_llm(async_scheduling=overlap, num_blocks=12, mega_step_size=1)
    assert plans_waited(llm, random_prompts(*[65] * 6), 15) == 1 + overlap


@pytest.mark.parametrize("rows", [1, 8])
@pytest.mark.parametrize("overlap", [False, True])
def test_it_gets_the_next_row_of_a_full_engine(make_llm, overlap, rows):
    """Each wave of the batch takes a plan for its prompts, and three windows."""
    llm = make_llm(async_scheduling=overlap, max_num_seqs=rows, mega_step_size=2)
    assert plans_waited(llm, random_prompts(*[3] * 40), 7, arrives_at=5) == 3


def test_a_caller_whose_result_exists_does_not_step(make_llm, toy, expected):
    llm, (prompts, params) = make_llm(), (random_prompts(3, 4), SamplingParams(max_tokens=5))
    long = llm.intake.from_prompt([1], SamplingParams(max_tokens=500))
    llm.dispatcher.submit([long])
    assert ids(llm.generate(prompts, params)) == expected(toy(), prompts, params)
    assert llm.stats.scheduler_calls == 2


def test_ctrl_c_in_a_caller_that_is_not_stepping_harms_nobody(make_llm, toy, expected):
    llm, inside, leave = make_llm(), threading.Event(), threading.Event()
    step, params = llm.engine.step, SamplingParams(max_tokens=20)
    llm.engine.step = lambda: (inside.set(), leave.wait(PATIENCE), step())[2]
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(llm.generate, [1, 2], params)
        assert inside.wait(PATIENCE)
        with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(llm.dispatcher, "wait", interrupt)
            llm.generate([3])
        leave.set()
    assert [other.result().token_ids] == expected(toy(), [[1, 2]], params)
    assert (llm.stats.generated_tokens, llm.stats.used_blocks) == (20, 0)


def interrupt(*args):
    raise KeyboardInterrupt


class Queue:
    """A scheduler with one-token requests, which tells whose were admitted in each plan."""

    def __init__(self, rows):
        self.scheduler, self.ids, self.names = (
            Scheduler(EngineConfig(max_num_seqs=rows), 99),
            count(),
            {},
        )

    def send(self, name, size):
        call = Call()
        for index in range(size):
            request = Request(next(self.ids), [1], SamplingParams(max_tokens=1))
            request.call, self.names[request.request_id] = call, f"{name}{index}"
            self.scheduler.add_request(request)

    def step(self):
        plan = self.scheduler.schedule()
        admitted = [entry.request_id for entry in plan.scheduled]
        self.scheduler.update_from_output(plan, ModelRunnerOutput({i: [0] for i in admitted}))
        return " ".join(self.names[i] for i in admitted)


def test_calls_take_turns_and_each_keeps_its_order():
    queue = Queue(rows=4)
    queue.send("a", 9)
    assert queue.step() == "a0 a1 a2 a3"
    queue.send("b", 4)
    queue.send("c", 1)
    assert [queue.step() for _ in range(3)] == ["b0 c0 a4 b1", "a5 b2 a6 b3", "a7 a8"]


def test_a_call_gets_its_turn_wherever_a_policy_has_put_it():
    queue = Queue(rows=2)
    queue.send("a", 9)
    queue.step()
    queue.send("b", 1)
    queue.scheduler.waiting.rotate(3)
    assert "b0" in queue.step()


def test_a_stream_of_small_calls_does_not_starve_a_large_one():
    queue, served = Queue(rows=1), []
    queue.send("a", 9)
    for _ in range(12):
        queue.send("x", 1)
        served.append(queue.step())
    # Each time, it waits for those that arrived before its last request ended, and no others.
    assert "".join(name[0] for name in served) == "axxaxxxaxxxx"
