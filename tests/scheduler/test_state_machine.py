"""The scheduler's contract, under the state machine of `machine.py`, and planted bugs."""

from dataclasses import replace

import pytest

pytest.importorskip("hypothesis")

from hypothesis import Phase
from hypothesis import strategies as st
from hypothesis.stateful import initialize, invariant, precondition, rule

from tests.scheduler.machine import CONFIGS, POOLS, Machine, run_machine
from tinyengine.scheduler.async_scheduler import AsyncScheduler
from tinyengine.scheduler.block_pool import BlockPool
from tinyengine.scheduler.request import Request
from tinyengine.scheduler.scheduler import Scheduler


class FirstCome(Machine):
    """What holds only if requests are served in the order that they came, as within one call."""

    has_calls = False

    def check_order(self, plan):
        for oldest_id, oldest in list(self.clients.items())[:1]:
            # It may wait for blocks that a plan in flight holds, but then nobody overtakes it.
            waits = self.in_flight and not plan.scheduled
            assert oldest.plans_in_flight or waits, "the oldest request did not advance"
            assert self.scheduler.running[0].request_id == oldest_id, "the oldest is not first"

    @invariant()
    def check_queue(self):
        queue = [*self.scheduler.running, *self.scheduler.waiting]
        assert [request.request_id for request in queue] == list(self.clients), "the oldest moved"


class Turns(Machine):
    @invariant()
    def check_queue(self):
        queue = [*self.scheduler.running, *self.scheduler.waiting]
        for call in {request.call for request in queue}:
            ids = [request.request_id for request in queue if request.call is call]
            assert ids == sorted(ids), "the order within a call has changed"


class Overlap(Turns):
    scheduler_class = AsyncScheduler
    num_chained = 0

    @initialize(config=CONFIGS, pool=POOLS, depth=st.just(2))
    def start(self, config, pool, depth):
        config = replace(config, num_speculative_tokens=0, pipeline_parallel_size=1)
        super().start(replace(config, async_scheduling=True), pool, depth)

    def check_order(self, plan):
        if self.in_flight and plan.scheduled:
            self.num_chained += 1
            assert not plan.finished_ids and not plan.new_requests, "a chain passed an ending"

    @precondition(lambda self: self.in_flight)
    @rule()
    def land(self):
        """A window that is continued runs to its end."""
        super().land()


@pytest.mark.parametrize("machine", [FirstCome, Turns, Overlap])
def test_the_scheduler_keeps_its_contract(machine):
    totals, chained = [], []

    class Counted(machine):
        def teardown(self):
            if hasattr(self, "scheduler"):
                totals.append(self.scheduler.stats)
                chained.append(getattr(self, "num_chained", 0))

    run_machine(Counted)
    total = sum(totals[1:], totals[0])
    print(len(totals), "runs:", total, "continuations:", sum(chained))
    # A machine that never reached the hard cases would pass too.
    assert total.preemptions and total.cached_tokens and total.wasted_tokens
    assert sum(chained) if machine is Overlap else 0 < total.accepted_tokens < total.drafted_tokens


# Each planted bug wraps one method: it gets the real one, then that method's arguments.
def cache_the_newest_token(real, pool, request, num_written):
    real(pool, request, num_written + (num_written == request.num_tokens - 1))


def cache_chunks_in_flight(real, pool, request, num_written):
    real(pool, request, request.num_computed_tokens)


def keep_a_reused_block_cached(real, pool, request, num_tokens):
    before = dict(pool.block_by_hash), dict(pool.hash_by_block)
    grown = real(pool, request, num_tokens)
    pool.block_by_hash, pool.hash_by_block = before
    return grown


def hash_without_the_parent(real, pool, request, index):
    return bytes(request.token_ids[index * pool.block_size :][: pool.block_size])


def leak_a_block(real, pool, request):
    request.block_ids = request.block_ids[:-1]
    real(pool, request)


def ignore_the_budget(real, scheduler, budget):
    return real(scheduler, scheduler.config.token_budget)


def reserve_no_window(real, scheduler, shares):
    decoding = all(request.num_computed_tokens == request.num_tokens - 1 for request in shares)
    return scheduler.config.mega_step_size if decoding else 1


def never_preempt(real, scheduler, request):
    return scheduler.pool.grow(request, request.num_tokens)


def never_roll_back(real, scheduler, plan, output):
    before = {request: request.num_computed_tokens for request in scheduler.running}
    updates = real(scheduler, plan, output)
    for request in scheduler.running:
        request.num_computed_tokens = before[request]
    return updates


def run_past_a_stop(real, request, sampled):
    request.params = replace(request.params, stop_token_ids=())
    return real(request, sampled)


def restore_no_counter(real, scheduler, plan, output):
    return Scheduler.update_from_output(scheduler, plan, output)


def chain_past_an_ending(real, scheduler, plan):
    return real(scheduler, plan) or (scheduler.finished_ids and scheduler.running)


def cache_a_window_in_flight(real, scheduler, plan, output):
    updates = real(scheduler, plan, output)
    for request in scheduler.running:
        scheduler.pool.cache_full_blocks(request, request.num_computed_tokens)
    return updates


@pytest.mark.parametrize(
    ("owner", "method", "bug", "symptom"),
    [
        (BlockPool, "cache_full_blocks", cache_the_newest_token, "a cached block"),
        (BlockPool, "cache_full_blocks", cache_chunks_in_flight, "a cached block"),
        (BlockPool, "grow", keep_a_reused_block_cached, "a cached block"),
        (BlockPool, "_block_hash", hash_without_the_parent, "wrong tokens"),
        (BlockPool, "release", leak_a_block, "reference counts"),
        (Scheduler, "_admit_waiting", ignore_the_budget, "over the budget"),
        (Scheduler, "_reserve_window", reserve_no_window, "no block was reserved"),
        (Scheduler, "_make_room", never_preempt, "the oldest request did not advance"),
        (Scheduler, "update_from_output", never_roll_back, "the counter is wrong"),
        (Request, "commit", run_past_a_stop, "output is wrong|wrong ending"),
        (AsyncScheduler, "update_from_output", restore_no_counter, "the counter is wrong"),
        (AsyncScheduler, "_has_same_rows", chain_past_an_ending, "passed an ending"),
        (AsyncScheduler, "update_from_output", cache_a_window_in_flight, "a cached block"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_planted_bug_is_found(monkeypatch, owner, method, bug, symptom):
    real = getattr(owner, method)
    monkeypatch.setattr(owner, method, lambda *args: bug(real, *args))
    with pytest.raises(AssertionError, match=symptom):
        run_machine(
            Overlap if owner is AsyncScheduler else FirstCome,
            max_examples=2000,
            phases=[Phase.generate],
        )
