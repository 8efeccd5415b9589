"""Drive the real scheduler at random, against a fake runner that knows what every slot holds.

`Machine` holds for any order of admission and preemption, so it can test a policy of your own.
Set PROPERTY_EXAMPLES for a longer run.
"""

import os
import zlib
from collections import deque
from dataclasses import dataclass, field

from hypothesis import HealthCheck, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from tests.helpers import check_pool
from tinyengine.config import EngineConfig, SamplingParams
from tinyengine.protocol import NON_FINITE, SCRATCH_BLOCK, ModelRunnerOutput
from tinyengine.scheduler.request import Request
from tinyengine.scheduler.scheduler import Scheduler

EXAMPLES = int(os.environ.get("PROPERTY_EXAMPLES", 100))
DEFAULTS = SamplingParams()
STOP = 2  # the other tokens are 0 and 1: so few that drafts and prefixes often match


def next_token(context):
    """The model: a hash of every token so far."""
    draw = zlib.crc32(context) % 97
    return NON_FINITE if draw == 0 else STOP if draw < 10 else draw % 2


def run_alone(prompt, params):
    """The right output and finish reason, worked out with no scheduler."""
    output = []
    while len(output) < params.max_tokens:
        token = next_token(prompt + bytes(output))
        if token == NON_FINITE:
            return output, "error"
        output.append(token)
        if token in params.stop_token_ids:
            return output, "stop"
    return output, "length"


@dataclass
class Row:
    tokens: bytes
    stop_token_ids: tuple
    max_len: int
    blocks: list = field(default_factory=list)
    on_device: bytes | None = None  # its tokens after its last window; None if that ended it


class FakeRunner:
    """It knows only what plans tell it. As a token's KV depends on every token before it, a
    slot holds the ids of the whole context that it was computed from.
    """

    def __init__(self, config):
        self.config = config
        self.rows = {}
        self.slots = {}
        self.window_rows = []  # of the last plan, if that was all decodes

    def slot(self, blocks, position):
        index, offset = divmod(position, self.config.block_size)
        assert index < len(blocks), "no block was reserved for this token"
        assert blocks[index] != SCRATCH_BLOCK
        return blocks[index], offset

    def check_reads_back(self, blocks, tokens):
        for position in range(len(tokens)):
            held = self.slots.get(self.slot(blocks, position))
            assert held == tokens[: position + 1], "a slot holds the wrong tokens"

    def forward(self, row, context):
        self.slots[self.slot(row.blocks, len(context) - 1)] = context
        return next_token(context)

    def execute(self, plan, max_steps):
        for request_id in plan.finished_ids:
            del self.rows[request_id]
        for new in plan.new_requests:
            assert new.request_id not in self.rows
            stops = (*new.params.stop_token_ids, NON_FINITE)
            self.rows[new.request_id] = Row(bytes(new.token_ids), stops, new.max_len)
        assert len(self.rows) <= self.config.max_num_seqs, "the runner is out of rows"
        num_steps, rows = min(plan.num_steps, max_steps), {}
        for entry in plan.scheduled:
            row = rows[entry.request_id] = self.rows[entry.request_id]
            row.tokens += bytes(entry.new_token_ids)
            row.blocks += entry.new_block_ids
        behind = [len(rows[e.request_id].tokens) - e.num_computed_tokens for e in plan.scheduled]
        if is_chained := min(behind) <= 0:
            assert self.config.async_scheduling, "the plan runs unknown tokens"
            assert list(rows) == self.window_rows, "a continuation has other rows than its window"
        self.window_rows = list(rows) if max(behind) <= 1 else []
        sampled = {e.request_id: self.run(e, num_steps, is_chained) for e in plan.scheduled}
        return ModelRunnerOutput(sampled, num_steps=num_steps)

    def run(self, entry, num_steps, is_chained):
        row = self.rows[entry.request_id]
        tokens = row.on_device if is_chained else row.tokens
        if tokens is None:
            return []
        start = entry.num_computed_tokens
        end = start + entry.num_scheduled_tokens
        context = tokens + bytes(entry.draft_token_ids)
        assert start < len(tokens) and end <= len(context), "the plan runs unknown tokens"
        assert end < row.max_len
        self.check_reads_back(row.blocks, context[:start])
        drawn = [self.forward(row, context[: position + 1]) for position in range(start, end)]
        drawn = drawn[len(tokens) - 1 - start :]  # nothing, for an unfinished prompt

        sampled = drawn[:1]
        for draft, following in zip(entry.draft_token_ids, drawn[1:], strict=True):
            if draft != sampled[-1]:
                break
            sampled.append(following)
        for _ in range(num_steps - 1):
            if sampled[-1] in row.stop_token_ids or len(context) + 1 == row.max_len:
                break
            context += bytes(sampled[-1:])
            sampled.append(self.forward(row, context))
        goes_on = sampled and sampled[-1] not in row.stop_token_ids
        row.on_device = context + bytes(sampled[-1:]) if goes_on else None
        return sampled


@dataclass
class Client:
    """What the test knows of a request, from plans and updates alone."""

    tokens: bytes
    max_len: int
    rest: list  # the output still to come
    reason: str
    counter: int = 0
    plans_in_flight: int = 0


CONFIGS = st.builds(
    EngineConfig,
    block_size=st.sampled_from([2, 1, 3, 4, 16]),
    mega_step_size=st.sampled_from([4, 1, 2, 16]),
    max_num_seqs=st.sampled_from([8, 1, 2, 3]),
    max_num_batched_tokens=st.sampled_from([64, 1, 3, 7]),
    enable_prefix_caching=st.sampled_from([True, True, True, False]),
    num_speculative_tokens=st.sampled_from([0, 1, 4]),
    pipeline_parallel_size=st.sampled_from([1, 1, 2, 3]),
)
POOLS = st.sampled_from([16, 8, 24, 32, 120])  # in tokens
ARRIVALS = st.tuples(
    st.sampled_from([0, 0, 0, 2, 5, 8, 17]),  # tokens borrowed from the request before
    st.lists(st.integers(0, 1), min_size=1, max_size=8).map(bytes),  # tokens of its own
    st.sampled_from([12, 20, 20, 1, 2, 5]),  # max_tokens
    st.sampled_from([(), (STOP,)]),
)


class Machine(RuleBasedStateMachine):
    scheduler_class = Scheduler
    has_calls = True  # whether requests that arrive together take turns with others as one call

    @initialize(config=CONFIGS, pool=POOLS, depth=st.integers(1, 3))
    def start(self, config, pool, depth):
        self.config, self.depth = config, depth
        self.scheduler = self.scheduler_class(config, config.blocks_for(pool))
        self.runner = FakeRunner(config)
        self.clients = {}  # oldest first
        self.everyone = []  # ended ones too
        self.in_flight = deque()

    @rule(arrivals=st.lists(ARRIVALS, min_size=1, max_size=4))
    def arrive(self, arrivals):
        """A prompt may start with the tokens of the request before, output included."""
        room = self.scheduler.num_blocks * self.config.block_size
        call = object() if self.has_calls else None
        for borrowed, tail, max_tokens, stops in arrivals:
            prompt = (self.everyone[-1].tokens[:borrowed] if self.everyone else b"") + tail
            prompt = prompt[: room - 1]
            max_tokens = min(max_tokens, room - len(prompt))
            params = SamplingParams(max_tokens=max_tokens, stop_token_ids=stops)
            client = Client(prompt, len(prompt) + max_tokens, *run_alone(prompt, params))
            request = Request(len(self.everyone), prompt, params)
            request.call = call
            self.scheduler.add_request(request)
            self.clients[len(self.everyone)] = client
            self.everyone.append(client)

    @precondition(lambda self: self.clients)
    @rule(back=st.integers(1, 5))
    def abort(self, back):
        """It may be waiting, running, in flight or ended. A stop string ends a request this way."""
        request_id = (len(self.everyone) - back) % len(self.everyone)
        self.scheduler.abort(request_id)
        self.clients.pop(request_id, None)

    @precondition(lambda self: len(self.in_flight) < self.depth)
    @rule()
    def schedule(self):
        plan = self.scheduler.schedule()
        for request in self.scheduler.waiting:
            client = self.clients[request.request_id]
            assert not client.plans_in_flight, "a request was preempted in flight"
            client.counter = 0
        new_ids = {new.request_id for new in plan.new_requests}
        for entry in plan.scheduled:
            client = self.clients[entry.request_id]
            if entry.request_id not in new_ids:
                assert entry.num_computed_tokens == client.counter, "the counter is wrong"
            later_steps = min(plan.num_steps, client.max_len - 1 - entry.num_computed_tokens) - 1
            client.counter = entry.num_computed_tokens + entry.num_scheduled_tokens + later_steps
            client.plans_in_flight += 1

        shares = [entry.num_scheduled_tokens for entry in plan.scheduled]
        assert sum(shares) <= self.config.token_budget, "the plan is over the budget"
        assert 0 not in shares
        assert 1 <= plan.num_steps <= self.config.mega_step_size
        assert plan.num_steps == 1 or set(shares) == {1}
        self.check_order(plan)
        if plan.scheduled:
            self.in_flight.append(plan)
        else:
            assert not plan.finished_ids, "the runner never sees an empty plan"

    def check_order(self, plan):
        """For what a policy promises about who goes first."""

    @precondition(lambda self: self.in_flight)
    @rule(max_steps=st.sampled_from([16, 1, 3]))
    def land(self, max_steps=16):
        """Run the oldest plan in flight. The runner is free to leave a window early."""
        plan = self.in_flight.popleft()
        output = self.runner.execute(plan, max_steps)
        for entry in plan.scheduled:
            if entry.request_id in self.clients:
                self.clients[entry.request_id].plans_in_flight -= 1
        due = [id_ for id_, got in output.sampled_token_ids.items() if got and id_ in self.clients]
        updates = self.scheduler.update_from_output(plan, output)
        assert [update.request_id for update in updates] == due
        for update in updates:
            client, count = self.clients[update.request_id], len(update.token_ids)
            assert update.token_ids == client.rest[:count], "the output is wrong"
            client.tokens += bytes(update.token_ids)
            client.rest = client.rest[count:]
            if not client.plans_in_flight:
                client.counter = len(client.tokens) - 1
            if update.finish_reason:
                assert (update.finish_reason, client.rest) == (client.reason, []), "wrong ending"
                del self.clients[update.request_id]

    @precondition(lambda self: self.clients)
    @rule(count=st.sampled_from([3, 1, 8]))
    def step(self, count=1):
        """What an engine does: fill the pipeline, then take one result."""
        for _ in range(count):
            for _ in range(self.depth - len(self.in_flight)):
                self.schedule()
                self.check()
            if self.in_flight:
                self.land()
                self.check()

    @precondition(lambda self: self.clients)
    @rule()
    def finish_all(self):
        """Some request gets one token further at least once per trip of a plan."""
        for _ in range(self.depth * (1 + sum(c.max_len for c in self.clients.values()))):
            if self.clients:
                self.step()
        assert not self.clients, "a request never finished"
        assert self.scheduler.pool.num_free == self.scheduler.num_blocks

    @invariant()
    def check(self):
        scheduler, pool = self.scheduler, self.scheduler.pool
        queue = [*scheduler.running, *scheduler.waiting]
        assert sorted(request.request_id for request in queue) == list(self.clients)
        assert scheduler.proposers.keys() <= scheduler.requests.keys() == self.clients.keys()
        check_pool(pool, scheduler.running)

        for request in queue:
            client = self.clients[request.request_id]
            assert bytes(request.token_ids) == client.tokens
            assert request.num_computed_tokens == client.counter, "the counter is wrong"
            if not client.plans_in_flight:
                self.runner.check_reads_back(request.block_ids, client.tokens[: client.counter])

        size = self.config.block_size
        for block_hash, block in pool.block_by_hash.items():
            held = [self.runner.slots.get((block, offset), b"") for offset in range(size)]
            tokens, start = held[-1], len(held[-1]) - size
            whole = start % size == 0 and held == [tokens[: start + n + 1] for n in range(size)]
            assert tokens and whole, "a cached block is not fully written"
            owner = Request(0, tokens, DEFAULTS)
            assert pool._block_hash(owner, start // size) == block_hash, "a cached block is stale"
            assert any(c.tokens.startswith(tokens) for c in self.everyone), "a cached block guesses"


def run_machine(machine, **options):
    options = {
        "max_examples": EXAMPLES,
        "deadline": None,
        "database": None,
        "stateful_step_count": 30,
    } | options
    chosen = settings(
        suppress_health_check=list(HealthCheck), report_multiple_bugs=False, **options
    )
    run_state_machine_as_test(seed(0)(lambda: machine()), settings=chosen)
