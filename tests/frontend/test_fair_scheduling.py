"""A call is not held up by another: counted in plans, never in seconds."""

import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest

from tests.helpers import ids, random_prompts
from tinyengine import SamplingParams
from tinyengine.config import EngineConfig
from tinyengine.protocol import ModelRunnerOutput
from tinyengine.scheduler.request import Request
from tinyengine.scheduler.scheduler import Scheduler

PATIENCE = 60  # seconds; it is reached only if the test fails


def plans_waited(llm, prompts, max_tokens, arrives_at=3):
    """Send a one-token call during a plan of a large one. Count the plans that land before its own.

    Once it has its token, the large call stands still in its next plan until the small one returns.
    """
    scheduler, dispatcher, landed = llm.engine.scheduler, llm.frontend._dispatcher, []
    update, submit = scheduler.update_from_output, dispatcher.submit
    submitted, small = threading.Event(), []

    def counting(plan, output):
        if any(landed):
            small[0].result(PATIENCE)
        elif len(landed) == arrives_at:
            dispatcher.submit = lambda generations: (submit(generations), submitted.set())
            small.append(pool.submit(llm.generate, [7], max_tokens=1))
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


@pytest.mark.parametrize("overlap", [False, True])
def test_with_a_single_row_it_gets_that_when_it_is_next_free(make_llm, overlap):
    """Each request of the batch takes a plan for its prompt, and three windows."""
    llm = make_llm(async_scheduling=overlap, max_num_seqs=1, mega_step_size=2)
    assert plans_waited(llm, random_prompts(*[3] * 40), 7, arrives_at=5) == 3


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize(
    "full",
    [{"max_num_seqs": 8}, {"max_num_batched_tokens": 8}, {"num_blocks": 8, "block_size": 128}],
    ids=str,
)
def test_in_a_full_engine_it_gets_a_row_by_preemption(make_llm, overlap, full):
    llm = make_llm(async_scheduling=overlap, mega_step_size=2, **full)
    assert plans_waited(llm, random_prompts(*[1] * 8), 99, arrives_at=5) <= 2
    assert llm.stats.preemptions == 1


def test_beside_128_samples_and_their_tokens_stay_the_same(make_llm):
    llm, params = make_llm(), SamplingParams(n=128, max_tokens=60, temperature=1, seed=0)
    large = llm.frontend.from_prompt([1, 2], params)
    llm.frontend._dispatcher.submit([large])
    llm.frontend._dispatcher.wait(lambda: len(llm.engine.scheduler.running) == 128)
    before = llm.stats.scheduler_calls
    llm.generate([7, 8], max_tokens=1)
    assert llm.stats.scheduler_calls - before == llm.stats.preemptions == 1
    llm.frontend._dispatcher.wait(large.is_complete)
    assert large.result() == llm.generate([1, 2], params)


def test_a_caller_whose_result_exists_does_not_step(make_llm, toy, expected):
    llm, (prompts, params) = make_llm(), (random_prompts(3, 4), SamplingParams(max_tokens=5))
    long = llm.frontend.from_prompt([1], SamplingParams(max_tokens=500))
    llm.frontend._dispatcher.submit([long])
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
            patch.setattr(llm.frontend._dispatcher, "wait", interrupt)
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
        call = object()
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
    assert [queue.step() for _ in range(3)] == ["a4 b0 c0 a5", "b1 a6 b2 a7", "b3 a8"]


def test_admission_looks_at_each_request_a_few_times_however_long_the_queue(monkeypatch):
    looks = count()

    def call_of(request):
        next(looks)
        return vars(request)["call"]

    watched = property(call_of, lambda request, call: vars(request).update(call=call))
    monkeypatch.setattr(Request, "call", watched, raising=False)
    queue = Queue(rows=4)
    for name in "ab":
        queue.send(name, 1000)
    while queue.step():
        pass
    assert next(looks) < 2000 * 20


def test_a_call_gets_its_turn_wherever_a_policy_has_put_it():
    queue = Queue(rows=2)
    queue.send("a", 9)
    queue.step()
    queue.send("b", 1)
    queue.scheduler.waiting = sorted(queue.scheduler.waiting, key=lambda r: r.request_id % 3)
    assert "b0" in queue.step()


def test_a_stream_of_small_calls_does_not_starve_a_large_one():
    queue, served = Queue(rows=1), []
    queue.send("a", 9)
    for _ in range(12):
        queue.send("x", 1)
        served.append(queue.step())
    # Each time, it waits for those that arrived before its last request ended, and no others.
    assert "".join(name[0] for name in served) == "axaxxaxxxaxx"
