"""The scheduler's contract, with no model: each test plays the runner itself."""

import pytest

from tests.helpers import check_pool
from tinyengine.config import EngineConfig, SamplingParams
from tinyengine.protocol import ModelRunnerOutput
from tinyengine.scheduler.request import Request
from tinyengine.scheduler.scheduler import Scheduler

REPEATING = [1, 2, 3, 4, 5, 6, 1, 2]  # once 3 is sampled, the drafts are 4, 5, 6


def make_scheduler(num_blocks=100, **options):
    return Scheduler(EngineConfig(**{"block_size": 4, "mega_step_size": 1} | options), num_blocks)


def add(scheduler, request_id, prompt, **options):
    if isinstance(prompt, int):
        prompt = range(100 * request_id, 100 * request_id + prompt)
    request = Request(request_id, prompt, SamplingParams(**{"max_tokens": 40} | options))
    scheduler.add_request(request)
    return request


def answer(scheduler, plan, sampled, num_steps=None):
    output = ModelRunnerOutput(sampled, num_steps=num_steps or plan.num_steps)
    updates = scheduler.update_from_output(plan, output)
    check_pool(scheduler.pool, scheduler.requests.values())
    return updates


def step(scheduler, sampled):
    plan = scheduler.schedule()
    answer(scheduler, plan, sampled)
    return plan


def shares(plan):
    return {entry.request_id: entry.num_scheduled_tokens for entry in plan.scheduled}


# The scheduler owns the tokens: https://github.com/vllm-project/vllm/pull/13339


def test_a_new_request_is_sent_whole_and_a_running_one_as_differences():
    scheduler = make_scheduler()
    request = add(scheduler, 0, [7, 8, 9, 10])
    first = step(scheduler, {0: [42]})
    assert [new.token_ids for new in first.new_requests] == [[7, 8, 9, 10]]
    assert first.scheduled[0].new_block_ids == request.block_ids[:1]

    second = step(scheduler, {0: [43]})
    assert second.new_requests == []
    assert second.scheduled[0].new_token_ids == [42]
    assert second.scheduled[0].new_block_ids == request.block_ids[1:2] != []
    third = scheduler.schedule().scheduled[0]
    assert (third.new_token_ids, third.new_block_ids) == ([43], [])


def test_the_plan_after_a_window_carries_all_its_tokens():
    scheduler = make_scheduler(mega_step_size=3)
    add(scheduler, 0, 2)
    step(scheduler, {0: [50]})
    step(scheduler, {0: [51, 52, 53]})
    [entry] = scheduler.schedule().scheduled
    assert (entry.new_token_ids, entry.num_scheduled_tokens) == ([51, 52, 53], 1)


def test_only_the_drafts_that_fit_the_budget_are_sent():
    scheduler = make_scheduler(num_speculative_tokens=3, max_num_batched_tokens=3)
    add(scheduler, 0, REPEATING)
    for sampled in ([], [], [3]):
        step(scheduler, {0: sampled})
    [entry] = scheduler.schedule().scheduled
    assert (entry.new_token_ids, entry.draft_token_ids) == ([3], [4, 5])
    assert entry.num_scheduled_tokens == 3


# The counter advances in schedule(): https://github.com/vllm-project/vllm/pull/15307


def test_two_chunks_of_one_prompt_can_be_in_flight():
    scheduler = make_scheduler(max_num_batched_tokens=10)
    a, b = add(scheduler, 0, 12), add(scheduler, 1, 12)
    first, second, third = (scheduler.schedule() for _ in range(3))
    assert [shares(plan) for plan in (first, second, third)] == [{0: 10}, {0: 2, 1: 8}, {1: 4}]
    assert [entry.num_computed_tokens for entry in second.scheduled] == [10, 0]
    assert scheduler.schedule().scheduled == []  # both now wait for a token

    assert answer(scheduler, first, {0: []}) == []
    answer(scheduler, second, {0: [5], 1: []})
    assert (a.num_computed_tokens, a.num_tokens) == (12, 13)
    assert (b.num_computed_tokens, b.num_tokens) == (12, 12)  # caught up, yet nothing is appended


@pytest.mark.parametrize("sampled", [[9], [4, 9], [4, 5, 9], [4, 5, 6, 9]])
def test_rejected_drafts_lower_the_counter(sampled):
    scheduler = make_scheduler(num_speculative_tokens=3)
    request = add(scheduler, 0, REPEATING)
    step(scheduler, {0: [3]})
    plan = scheduler.schedule()
    assert request.num_computed_tokens == 9 + 3
    answer(scheduler, plan, {0: sampled})
    assert request.num_computed_tokens == 9 + len(sampled) - 1
    assert (scheduler.stats.drafted_tokens, scheduler.stats.accepted_tokens) == (
        3,
        len(sampled) - 1,
    )


def test_steps_that_did_not_run_lower_the_counter():
    scheduler = make_scheduler(mega_step_size=16)
    request = add(scheduler, 0, 5)
    step(scheduler, {0: [1]})
    plan = scheduler.schedule()
    assert request.num_computed_tokens == 5 + 16
    answer(scheduler, plan, {0: [2, 3]}, num_steps=2)
    assert request.num_computed_tokens == 7


def test_prompt_chunks_and_decodes_share_one_budget():
    scheduler = make_scheduler(max_num_batched_tokens=8, mega_step_size=16)
    add(scheduler, 0, 3)
    add(scheduler, 1, 20)
    assert shares(step(scheduler, {0: [1]})) == {0: 3, 1: 5}
    plan = step(scheduler, {0: [2]})
    assert (shares(plan), plan.num_steps) == ({0: 1, 1: 7}, 1)


@pytest.mark.parametrize(
    "sampled, kept, reason",
    [
        ([1, 9, 2, 3], [1, 9], "stop"),
        ([1, 2, 3, 4, 9], [1, 2, 3, 4], "length"),
        ([1, 2, 3, 9], [1, 2, 3, 9], "stop"),  # both at once
        ([1, 2], [1, 2], None),
    ],
)
def test_a_run_of_tokens_is_committed_one_by_one(sampled, kept, reason):
    scheduler = make_scheduler(mega_step_size=16)
    add(scheduler, 0, 3, max_tokens=5, stop_token_ids=[9])
    step(scheduler, {0: [0]})
    [update] = answer(scheduler, scheduler.schedule(), {0: sampled})
    assert (update.token_ids, update.finish_reason) == (kept, reason)
    assert (scheduler.pool.num_free == 100) == (reason is not None)


# The prefix cache


def test_a_block_is_not_cached_while_its_plan_is_in_flight():
    scheduler = make_scheduler()
    add(scheduler, 0, range(9))
    first = scheduler.schedule()
    add(scheduler, 1, range(9))
    assert shares(scheduler.schedule()) == {1: 9}
    answer(scheduler, first, {0: [1]})
    add(scheduler, 2, range(9))
    assert shares(scheduler.schedule())[2] == 1


def test_the_newest_token_does_not_complete_a_block():
    scheduler = make_scheduler()
    add(scheduler, 0, range(7), max_tokens=1)
    step(scheduler, {0: [7]})  # 8 tokens, but the KV of only 7
    add(scheduler, 1, range(10))
    assert shares(scheduler.schedule()) == {1: 6}


def test_a_block_matches_only_after_the_same_prefix():
    scheduler = make_scheduler()
    add(scheduler, 0, [1] * 4 + [2] * 4 + [0], max_tokens=1)
    step(scheduler, {0: [7]})
    add(scheduler, 1, [2] * 4 + [0])
    assert shares(scheduler.schedule()) == {1: 5}


@pytest.mark.parametrize("other_len, num_computed", [(3, 1), (11, 5), (15, 9)])
def test_a_reused_block_leaves_the_cache_last_block_first(other_len, num_computed):
    scheduler = make_scheduler(num_blocks=4)
    for request_id, prompt in enumerate([range(9), other_len]):
        add(scheduler, request_id, prompt, max_tokens=1)
        step(scheduler, {request_id: [7]})
    add(scheduler, 2, range(9), max_tokens=1)
    assert shares(scheduler.schedule()) == {2: num_computed}


# Windows and preemption


def test_a_window_reserves_only_what_each_request_may_produce():
    scheduler = make_scheduler(mega_step_size=16)
    short, long = add(scheduler, 0, 3, max_tokens=3), add(scheduler, 1, 3)
    step(scheduler, {0: [1], 1: [1]})
    assert scheduler.schedule().num_steps == 16
    assert (short.num_computed_tokens, len(short.block_ids)) == (5, 2)
    assert (long.num_computed_tokens, len(long.block_ids)) == (19, 5)


@pytest.mark.parametrize("max_num_seqs, num_steps", [(1, 16), (2, 1)])
def test_a_window_is_planned_only_if_nobody_can_be_admitted(max_num_seqs, num_steps):
    scheduler = make_scheduler(mega_step_size=16, max_num_seqs=max_num_seqs)
    add(scheduler, 0, 3)
    step(scheduler, {0: [1]})
    add(scheduler, 1, 3)
    assert scheduler.schedule().num_steps == num_steps


def test_the_window_shrinks_before_the_youngest_is_preempted():
    scheduler = make_scheduler(num_blocks=6, mega_step_size=16, enable_prefix_caching=False)
    add(scheduler, 0, 4, max_tokens=20)
    young = add(scheduler, 1, 4, max_tokens=20)
    step(scheduler, {0: [1], 1: [2]})
    plan = step(scheduler, {0: [1] * 8, 1: [2] * 8})
    assert (plan.num_steps, scheduler.stats.preemptions) == (8, 0)

    plan = step(scheduler, {0: [1] * 11})
    assert (shares(plan), plan.finished_ids, scheduler.stats.preemptions) == ({0: 1}, [1], 1)
    plan = scheduler.schedule()
    assert plan.new_requests[0].token_ids == young.token_ids == [100, 101, 102, 103] + [2] * 9
    assert shares(plan) == {1: 13}


@pytest.mark.parametrize("state", ["waiting", "running", "in flight"])
def test_an_abort_frees_the_blocks_once(state):
    scheduler = make_scheduler()
    add(scheduler, 0, 9)
    plan = None if state == "waiting" else scheduler.schedule()
    if state == "running":
        answer(scheduler, plan, {0: [1]})
    scheduler.abort(0)
    scheduler.abort(0)
    if state == "in flight":
        assert answer(scheduler, plan, {0: [1]}) == []
    check_pool(scheduler.pool, [])
    add(scheduler, 1, 2)
    assert scheduler.schedule().finished_ids == ([] if state == "waiting" else [0])


@pytest.mark.parametrize("admitted_first", [False, True])
@pytest.mark.parametrize(("budget", "num_plans"), [(100, 1), (4, 2)])
def test_an_id_that_is_reused_in_flight_is_kept_apart(budget, num_plans, admitted_first):
    scheduler = make_scheduler(max_num_batched_tokens=budget)
    add(scheduler, 0, 8)
    stale = [scheduler.schedule() for _ in range(num_plans)]
    scheduler.abort(0)
    new = add(scheduler, 0, [7, 7, 7])
    plan = scheduler.schedule() if admitted_first else None
    for old in stale:
        assert answer(scheduler, old, {0: [11] * (old is stale[-1])}) == []
    assert not scheduler.pool.block_by_hash
    answer(scheduler, plan or scheduler.schedule(), {0: [22]})
    assert new.token_ids == [7, 7, 7, 22]


def test_an_aborted_requests_plan_need_not_come_back():
    scheduler = make_scheduler()
    add(scheduler, 0, 8)
    scheduler.schedule()
    scheduler.abort(0)
    new = add(scheduler, 0, [7])
    step(scheduler, {0: [22]})
    assert new.token_ids == [7, 22]


def test_an_id_that_is_in_use_is_refused():
    scheduler = make_scheduler()
    first = add(scheduler, 0, 3)
    for _ in ("waiting", "running"):
        with pytest.raises(ValueError, match="id 0 is in use"):
            add(scheduler, 0, 5)
        step(scheduler, {0: [1]})
    assert list(scheduler.requests.values()) == [first] and first.num_tokens == 5


@pytest.mark.parametrize("ending", ["abort", "abort in flight", "preemption"])
def test_blocks_that_no_token_has_vouched_for_leave_the_cache(ending):
    scheduler = make_scheduler(7 if ending == "preemption" else 9, max_num_batched_tokens=9)
    older = add(scheduler, 0, 7, max_tokens=9)
    step(scheduler, {0: [1]})
    add(
        scheduler, 1, [*range(4), *range(50, 70)], max_tokens=1
    )  # it finds one block, and writes two
    step(scheduler, {0: [1]})
    assert len(scheduler.pool.block_by_hash) == 4
    if ending == "preemption":
        step(scheduler, {0: [1]})
        assert scheduler.stats.preemptions == 1
    else:
        plan = scheduler.schedule() if ending == "abort in flight" else None
        scheduler.abort(1)
        if plan:
            answer(scheduler, plan, {0: [1]})
    assert set(scheduler.pool.hash_by_block) == set(older.block_ids[:2])
