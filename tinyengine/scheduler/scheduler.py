"""Plan the next step, and take in its result.

The plan carries the input tokens, after https://github.com/vllm-project/vllm/pull/13339, and
the counter advances when a plan is made, after https://github.com/vllm-project/vllm/pull/15307.
"""

import math
from collections import defaultdict, deque
from collections.abc import Callable

from tinyengine.config import EngineConfig
from tinyengine.protocol import (
    ModelRunnerOutput,
    NewRequest,
    ScheduledRequest,
    SchedulerOutput,
    Stats,
)
from tinyengine.scheduler.block_pool import BlockPool
from tinyengine.scheduler.drafts import NGRAM, NgramProposer
from tinyengine.scheduler.request import Request, RequestUpdate
from tinyengine.scheduler.turns import next_in_line

Shares = dict[Request, int]  # how many of its own tokens each request runs in a plan
Drafts = dict[Request, list[int]]


class Scheduler:
    _shorten_window: Callable[[int, Shares], int] | None = None  # for streams: `frontend/pacing.py`

    def __init__(self, config: EngineConfig, num_blocks: int) -> None:
        self.config = config
        self.num_blocks = num_blocks
        self.stats = Stats()
        self._plans_written = 0
        self.reset()

    def reset(self) -> None:
        """Forget every request and cached block. It is safe whatever state they were left in."""
        config = self.config
        self.pool = BlockPool(self.num_blocks, config.block_size, config.enable_prefix_caching)
        self.requests: dict[int, Request] = {}
        self.running: list[Request] = []  # in order of admission, so the oldest is first
        self.waiting: deque[Request] = deque()
        self.finished_ids: list[int] = []  # for the next plan to pass on
        self.proposers: dict[int, NgramProposer] = defaultdict(NgramProposer)

    def check_fits(self, request: Request) -> None:
        """A request that fits alone can always finish: at worst, all younger ones make way."""
        needed = self.config.blocks_for(request.max_len)
        if needed > self.num_blocks:
            raise ValueError(
                f"{request.num_tokens} prompt tokens and max_tokens={request.params.max_tokens} "
                f"need {needed} blocks of {self.config.block_size} tokens, but num_blocks="
                f"{self.num_blocks}; raise num_blocks, or lower max_tokens or max_model_len"
            )

    def add_request(self, request: Request) -> None:
        self.check_fits(request)
        if request.request_id in self.requests:
            raise ValueError(f"the request id {request.request_id!r} is in use")
        request.num_earlier_plans = self._plans_written
        self.requests[request.request_id] = request
        self.waiting.append(request)
        if request.call:
            request.call.num_requests += 1

    def abort(self, request_id: int) -> None:
        """Drop a request. One that has already ended is left alone."""
        request = self.requests.pop(request_id, None)
        self.proposers.pop(request_id, None)
        if request and request.call:
            request.call.num_requests -= 1
        if request in self.running:
            self._evict(request)
        elif request is not None:
            self.waiting.remove(request)

    def schedule(self) -> SchedulerOutput:
        self.stats.scheduler_calls += 1
        shares = self._share_among_running()
        shares |= self._admit_waiting(self.config.token_budget - sum(shares.values()))
        if not shares:  # everything is in flight, or there is nothing to do
            return SchedulerOutput(scheduled=[])
        drafts = self._propose_drafts(shares)
        num_steps = 1 if drafts else self._reserve_window(shares)
        plan = self._write_plan(shares, drafts, num_steps)

        # Advance now, as if the plan had run and all went well. The next plan can then be made
        # before this one is back.
        for request, share in shares.items():
            later_steps = min(num_steps, request.num_steps_left) - 1
            request.num_computed_tokens += share + len(drafts.get(request, ())) + later_steps
            request.num_plans_in_flight += 1
        return plan

    def update_from_output(
        self, plan: SchedulerOutput, output: ModelRunnerOutput
    ) -> list[RequestUpdate]:
        updates = []
        for entry in plan.scheduled:
            request = self.requests.get(entry.request_id)
            # It was aborted while the plan was in flight. Its id may be a newer request's by now.
            if request is None or 0 < plan.number <= request.num_earlier_plans:
                self.stats.wasted_tokens += output.num_steps
                continue
            request.num_plans_in_flight -= 1
            if request.is_being_scored:
                request.prompt_logprobs |= output.prompt_logprobs.get(entry.request_id, {})
            sampled = output.sampled_token_ids.get(entry.request_id)
            if not sampled:  # a chunk of an unfinished prompt
                chunk_end = entry.num_computed_tokens + entry.num_scheduled_tokens
                self.pool.cache_full_blocks(request, chunk_end)
                continue

            kept = request.commit(sampled)
            # Take back what did not happen: rejected drafts, and steps past a stop or not run.
            # What remains is every token but the newest, which has not been through the model.
            request.num_computed_tokens = min(request.num_computed_tokens, request.num_tokens - 1)
            self.pool.cache_full_blocks(request, request.num_computed_tokens)

            self.stats.generated_tokens += len(kept)
            self.stats.wasted_tokens += max(output.num_steps, len(sampled)) - len(kept)
            if entry.draft_token_ids:
                self.stats.accepted_tokens += min(len(sampled) - 1, len(kept))
            logprobs = output.logprobs.get(entry.request_id, [])[: len(kept)]
            updates.append(RequestUpdate(entry.request_id, kept, logprobs, request.finish_reason))
            if request.finish_reason:
                self._finish(request)
        return updates

    def count_as_wasted(self, num_tokens: int) -> None:
        """For committed tokens that turn out to follow a stop string."""
        self.stats.generated_tokens -= num_tokens
        self.stats.wasted_tokens += num_tokens

    def _finish(self, request: Request) -> None:
        if request.finish_reason == "error":  # a NaN can spread to all of its blocks
            self.pool.uncache(request.block_ids)
        self.abort(request.request_id)  # subclasses count on every request leaving through it

    def _share_among_running(self) -> Shares:
        shares: Shares = {}
        budget = self.config.token_budget
        # A pipeline keeps one plan in flight per stage, so each plan takes only its part.
        max_requests = math.ceil(len(self.running) / self.config.pipeline_parallel_size)
        for request in self.running:  # preemption only removes requests that come later
            share = min(request.num_tokens - request.num_computed_tokens, budget)
            if share <= 0:  # no budget is left, or its next token is still in flight
                continue
            if len(shares) == max_requests or not self._make_room(request):
                break
            shares[request] = share
            budget -= share
        return shares

    def _make_room(self, request: Request) -> bool:
        """Find blocks for the request's tokens, preempting the youngest if need be."""
        while not self.pool.grow(request, request.num_tokens):
            youngest = self.running[-1]
            if youngest is request or youngest.num_plans_in_flight:
                return False  # wait for an older request to end, or for that plan to land
            # Its tokens are kept and its KV is not: it comes back as a longer prompt.
            self._evict(youngest)
            self.waiting.appendleft(youngest)
            self.stats.preemptions += 1
        return True

    def _evict(self, request: Request) -> None:
        """Take away a request's blocks and its row. The runner sees preemption as an ending."""
        self.running.remove(request)
        # A NaN spreads back through its chunk, and only a sampled token shows that there was none.
        if request.num_tokens_left == request.params.max_tokens:
            self.pool.uncache(request.block_ids[request.num_found_blocks :])
        self.pool.release(request)
        self.finished_ids.append(request.request_id)
        if request.call:
            request.call.last_plan = self._plans_written
        request.num_computed_tokens = request.num_sent_tokens = request.num_sent_blocks = 0

    def _admit_waiting(self, budget: int) -> Shares:
        shares: Shares = {}
        while self.waiting and budget > 0 and len(self.running) < self.config.max_num_seqs:
            request = next_in_line(self.waiting, self.running)
            if not self.pool.admit(request):
                break  # nobody jumps the queue, or a long prompt might wait for ever
            self.waiting.remove(request)
            self.running.append(request)
            request.num_computed_tokens = request.num_cached_blocks * self.config.block_size
            self.stats.cached_tokens += request.num_computed_tokens
            if request.num_cached_tokens is None:
                request.num_cached_tokens = request.num_computed_tokens
            shares[request] = min(request.num_tokens - request.num_computed_tokens, budget)
            budget -= shares[request]
        return shares

    def _propose_drafts(self, shares: Shares) -> Drafts:
        """Spend what is left of the budget and the pool on guesses. They never preempt."""
        config = self.config
        if not config.num_speculative_tokens:
            return {}
        # Alone, a request checks a guess almost for free. In a batch, it needs better evidence.
        min_match = min(len(shares), NGRAM)
        guesses: Drafts = {}
        for request in filter(_is_decoding, shares):
            # Checking n drafts can yield n + 1 tokens.
            if limit := min(config.num_speculative_tokens, request.num_tokens_left - 1):
                proposer = self.proposers[request.request_id]
                guesses[request] = proposer.propose(request.token_ids, limit, min_match)
        has_windows = config.mega_step_size > 1 and config.pipeline_parallel_size == 1
        too_few = 2 * sum(map(bool, guesses.values())) < len(shares)
        if too_few and has_windows and all(map(_is_decoding, shares)):
            return {}  # a few requests' guesses are not worth everybody's window

        drafts: Drafts = {}
        budget = config.token_budget - sum(shares.values())
        for request, guess in guesses.items():
            room = (len(request.block_ids) + self.pool.num_free) * config.block_size
            if guess := guess[: min(budget, room - request.num_tokens)]:
                self.pool.grow(request, request.num_tokens + len(guess))
                drafts[request] = guess
                budget -= len(guess)
                self.stats.drafted_tokens += len(guess)
        return drafts

    def _reserve_window(self, shares: Shares) -> int:
        """Reserve blocks for the longest window that the free ones allow; return its length."""
        if self.config.pipeline_parallel_size > 1:
            return 1  # each token has to travel back to the first stage, by way of a plan
        if not all(map(_is_decoding, shares)):
            return 1

        def tokens_written(request: Request, num_steps: int) -> int:
            return request.num_computed_tokens + min(num_steps, request.num_steps_left)

        def blocks_missing(num_steps: int) -> int:
            return sum(self.pool.num_missing(r, tokens_written(r, num_steps)) for r in shares)

        num_steps = min(self.config.mega_step_size, max(r.num_steps_left for r in shares))
        if self._shorten_window:
            num_steps = self._shorten_window(num_steps, shares)
        while blocks_missing(num_steps) > self.pool.num_free:  # one step is already paid for
            num_steps -= 1
        for request in shares:
            self.pool.grow(request, tokens_written(request, num_steps))
        return num_steps

    def _write_plan(self, shares: Shares, drafts: Drafts, num_steps: int) -> SchedulerOutput:
        self._plans_written += 1
        plan = SchedulerOutput([], [], self.finished_ids, num_steps, self._plans_written)
        self.finished_ids = []
        for request, share in shares.items():
            if request.num_sent_tokens == 0:
                tokens = list(request.token_ids)
                plan.new_requests.append(
                    NewRequest(request.request_id, tokens, request.params, request.max_len)
                )
                request.num_sent_tokens = len(tokens)
            guess = drafts.get(request, [])
            plan.scheduled.append(
                ScheduledRequest(
                    request_id=request.request_id,
                    num_computed_tokens=request.num_computed_tokens,
                    num_scheduled_tokens=share + len(guess),
                    new_token_ids=request.token_ids[request.num_sent_tokens :],
                    new_block_ids=request.block_ids[request.num_sent_blocks :],
                    draft_token_ids=guess,
                )
            )
            request.num_sent_tokens = request.num_tokens
            request.num_sent_blocks = len(request.block_ids)
        return plan


def _is_decoding(request: Request) -> bool:
    return request.num_computed_tokens >= request.num_tokens - 1
