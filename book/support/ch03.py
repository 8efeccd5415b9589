"""Figures and checkers for chapter 3, and the parts of chapter 2 that it starts from."""

import copy
from collections import deque
from itertools import product

import torch

from support.ch02 import Sequence, guessing, half_right
from support.example import PARAMS, PROMPTS, reference_tokens, toy_llm
from support.exercises import exercise, expect
from tinyengine import SamplingParams, trace
from tinyengine.protocol import ModelRunnerOutput, SchedulerOutput
from tinyengine.runner.model_runner import ModelRunner
from tinyengine.scheduler.request import Request, RequestUpdate
from tinyengine.scheduler.scheduler import Scheduler
from tinyengine.viz import picture
from tinyengine.viz.style import INK, cell, colour, grid_axes, legend, subplots

C = PROMPTS[2]


class BaseScheduler(Scheduler):
    """Chapter 2's messages, with all that touches the counter left to the reader."""

    def add_request(self, request):
        super().add_request(request)
        self.running.append(self.waiting.pop())

    def write_plan(self, shares, drafts=None):
        """A plan for {request: share}. It also books the cache that the engine's runner needs."""
        if not shares:
            return SchedulerOutput([])
        drafts = drafts or {}
        for request in shares:
            if not self.pool.grow(request, request.num_tokens + len(drafts.get(request, ()))):
                raise ValueError("this scheduler cannot wait for memory: raise num_blocks")
        return self._write_plan(shares, drafts, num_steps=1)

    def update_from_output(self, plan, output):
        """Give each entry's result to `take_in`, which returns the tokens that it committed."""
        updates = []
        for entry in plan.scheduled:
            request = self.requests[entry.request_id]
            kept = self.take_in(request, entry, output.sampled_token_ids[entry.request_id])
            updates.append(RequestUpdate(entry.request_id, kept, [], request.finish_reason))
            if request.finish_reason:
                self.abort(entry.request_id)
        return updates


class BaseRunner(ModelRunner):
    """Chapter 2's runner in one piece, with `sample` left to the reader."""

    def reset(self):
        self.seqs = {}

    def execute(self, plan):
        for request_id in plan.finished_ids:
            del self.seqs[request_id]
        self.seqs |= {new.request_id: Sequence(new.token_ids) for new in plan.new_requests}
        return ModelRunnerOutput({entry.request_id: self.run(entry) for entry in plan.scheduled})

    def run(self, entry):
        seq, start = self.seqs[entry.request_id], entry.num_computed_tokens
        seq.tokens += entry.new_token_ids
        for store in (seq.cache.keys, seq.cache.values):
            store |= {layer: tensor[:start] for layer, tensor in store.items()}
        positions = start + torch.arange(entry.num_scheduled_tokens)
        input_ids = torch.tensor(seq.tokens + entry.draft_token_ids)[positions]
        hidden = self.model.embed(input_ids, positions)
        logits = self.model.logits(self.model.run_layers(hidden, positions, seq.cache.attend))
        return self.sample(entry, logits.argmax(dim=-1).tolist(), seq.tokens)


def _span(step):
    """The positions that a plan runs for its first request."""
    entry = step.plan.scheduled[0]
    return range(entry.num_computed_tokens, entry.num_computed_tokens + entry.num_scheduled_tokens)


def _start_ticks(run, num_stages):
    """When each plan enters the first stage, if a stage takes one tick and messages take none."""
    starts, now = [], 0
    for kind, index in run.events:
        if kind == "schedule":
            starts.append(max(now, starts[-1] + 1 if starts else 0))
        else:
            now = starts[index] + num_stages
    return starts


@picture
def timeline(runs, num_stages=2):
    """The plans of each {title: run of C alone}, in their real order, on a modelled clock."""
    figure, axes = subplots(8.6, 0.9 + 1.15 * len(runs), len(runs), 1, squeeze=False, sharex=True)
    starts = {title: _start_ticks(run, num_stages) for title, run in runs.items()}
    ticks, words = max(each[-1] for each in starts.values()) + num_stages, []
    for ax, (title, run) in zip(axes[:, 0], runs.items(), strict=True):
        xlabel = "tick (modelled time)" if ax is axes[-1, 0] else ""
        grid_axes(ax, ticks, ["first", *[""] * (num_stages - 2), "last"], xlabel, "stage")
        spans = dict(zip(starts[title], map(_span, run.steps), strict=True))
        for stage in range(num_stages):
            for tick in range(max(spans) + num_stages):
                if span := spans.get(tick - stage):
                    text = f"{span[0]} to {span[-1]}" if len(span) > 1 else span[0]
                    cell(
                        ax, tick, stage, text, "solid" if span[0] < len(C) else "light", colour("C")
                    )
                else:
                    cell(ax, tick, stage, kind="hatched")
        first = min(tick for tick, span in spans.items() if len(C) - 1 in span) + num_stages
        words.append(f"{title}: C's first token takes {first} ticks")
        ax.set_title(words[-1])
    legend(figure, solid="prompt positions", light="its own output, fed back", hatched="idle")
    return figure, f"A modelled timeline of {num_stages} pipeline stages. {'. '.join(words)}."


def _tape(ax, run, title, columns, rows):
    """A row for each event of a run of C alone. Returns its counters, and what went wrong."""
    right = C + reference_tokens()[2]
    labels = [f"{kind} {index}" for kind, index in run.events]
    grid_axes(ax, columns, labels + [""] * (rows - len(labels)), "position in C")
    ax.set_title(title)
    flying, landed, counters, faults = {}, set(), [], set()
    for y, (kind, index) in enumerate(run.events):
        step = run.steps[index]
        if kind == "schedule":
            flying[index] = _span(step)
        else:
            landed.update(flying.pop(index))
        (request,) = getattr(step, f"after_{kind}").requests.values()
        for x, token in enumerate(request.token_ids):
            plans = sum(x in span for span in flying.values())
            look, text = "solid" if plans else "light" if x in landed else "outline", token
            if plans + (x in landed) > 1:
                look, text = "alert", f"×{plans + (x in landed)}"
                faults.add("Some positions are run more than once.")
            elif token != right[x]:
                look = "alert"
                faults.add("Wrong tokens are appended.")
            cell(ax, x, y, text, look, colour("C"), size=7.5)
        if request.status == "running":
            counters.append(request.num_computed_tokens)
            edge = min(counters[-1], columns) - 0.5
            ax.plot([edge, edge], [y - 0.46, y + 0.46], color=INK, linewidth=3, clip_on=False)
    return " ".join([f"{title}: the counter reads {counters}.", *sorted(faults)]), bool(faults)


@picture
def tapes(runs):
    """C's tokens after every call to the scheduler, for each {title: run of C alone}."""
    rows = max(len(run.events) for run in runs.values())
    width = 8.6 if len(runs) > 1 else 7
    figure, axes = subplots(width, 1.3 + 0.29 * rows, 1, len(runs), squeeze=False)
    panels = zip(axes[0], runs.items(), strict=True)
    drawn = [_tape(ax, run, title, len(C) + 3, rows) for ax, (title, run) in panels]
    axes[0, 0].set_ylabel("after this call (the bar is the counter)")
    alert = {"alert": "run again, or wrong"} if any(faulty for _, faulty in drawn) else {}
    legend(figure, light="has been run", solid="in flight", outline="not yet planned", **alert)
    return figure, "C's tokens after each scheduler call. " + " ".join(words for words, _ in drawn)


@picture
def rollback(runs, step=1):
    """A's tokens and counter around one step with drafts. `runs` is {label of the update: run}."""
    first = next(iter(runs.values())).steps[step]
    drafts = first.plan.scheduled[0].draft_token_ids
    rows = {
        "before schedule": first.before_schedule.requests[0],
        "after schedule": first.after_schedule.requests[0],
    } | {label: run.steps[step].after_update.requests[0] for label, run in runs.items()}
    figure, ax = subplots(8.6, 1.3 + 0.38 * len(rows))
    grid_axes(ax, 14, list(rows), "position in A")
    ax.set_xticks(range(11))
    start, words = rows["before schedule"].num_computed_tokens, []
    for y, (label, request) in enumerate(rows.items()):
        tokens, counter = request.token_ids, request.num_computed_tokens
        for x, token in enumerate(tokens + drafts if y == 1 else tokens):
            kind = "outline" if x >= counter else "solid" if y == 1 and x >= start else "light"
            unrun = y > 1 and len(tokens) - 1 == x < counter
            cell(ax, x, y, token, "alert" if unrun else kind, colour("A"))
        ax.plot([counter - 0.5] * 2, [y - 0.46, y + 0.46], color=INK, linewidth=3)
        note = f"{len(tokens)} − {counter} = {len(tokens) - counter}".replace("-", "−")
        ax.text(10.3, y, f"backlog {note}", va="center", size=8.5)
        words.append(f"{label}, {counter} of {len(tokens)}")
    ax.set_title(f"Step {step}, with drafts {drafts}: the bar is the counter")
    legend(
        figure,
        light="run",
        solid="in flight",
        outline="not yet planned",
        alert="counted, never run",
    )
    return figure, f"A's counter around a step with drafts: {'; '.join(words)}."


def _pipelined(llm, prompts, params, depth):
    """Run the engine with `depth` plans in flight, and yield those plans before each lands."""
    scheduler, in_flight = llm.engine.scheduler, deque()
    for request_id, (prompt, each) in enumerate(zip(prompts, params, strict=True)):
        scheduler.add_request(Request(request_id, prompt, each))
    while scheduler.requests:
        while len(in_flight) < depth and (plan := scheduler.schedule()).scheduled:
            in_flight.append(plan)
        yield list(in_flight)
        plan = in_flight.popleft()
        scheduler.update_from_output(plan, llm.engine.runner.execute(plan))


@exercise(
    hint="There are 8 chunks. When does the last enter the first stage, and then leave the last?"
)
def check_ticks(answer):
    for got, depth, what in zip(answer, (1, 4), ("one plan", "four plans"), strict=True):
        # The same eight chunks, of one token each.
        with toy_llm(max_num_batched_tokens=1) as llm, trace.record(llm) as run:
            list(_pipelined(llm, [C[:8]], [SamplingParams(max_tokens=1)], depth))
        expect(got, _start_ticks(run, 4)[-1] + 4, f"The count with {what} in flight", reveal=False)
    return f"The first token comes {answer[0] / answer[1]:.1f} times sooner, on the same hardware."


@exercise(hint="A request may be in several of the plans, or in none. Where does its oldest start?")
def check_num_landed(num_landed):
    with toy_llm(scheduler=guessing(half_right), max_num_batched_tokens=3) as llm:
        written = {}  # (request id, position) -> the token whose KV the runner has put there
        for in_flight in _pipelined(llm, PROMPTS, PARAMS, depth=3):
            for i, request in llm.engine.scheduler.requests.items():
                wanted = sum(written.get((i, p)) == t for p, t in enumerate(request.token_ids))
                entries = [e for plan in in_flight for e in plan.scheduled if e.request_id == i]
                counter = request.num_computed_tokens
                counts = [entry.num_scheduled_tokens for entry in entries]
                what = f"With the counter at {counter} and shares {counts} in flight, your answer"
                expect(num_landed(copy.deepcopy(request), copy.deepcopy(in_flight)), wanted, what)
            for entry in in_flight[0].scheduled:
                i, start = entry.request_id, entry.num_computed_tokens
                tokens = llm.engine.scheduler.requests[i].token_ids + entry.draft_token_ids
                written |= {
                    (i, p): tokens[p] for p in range(start, start + entry.num_scheduled_tokens)
                }
    return "At every moment, that is how many of the request's tokens the runner had really run."


@exercise(hint="In the explorer, on the right, update 1 brings no token. What is in flight?")
def check_take_in(take_in):
    for depth, guess in product((1, 2), (half_right, lambda token_ids: [99, 99])):
        llm = toy_llm(scheduler=guessing(guess), max_num_batched_tokens=3)
        with llm, trace.record(llm) as run:
            list(_pipelined(llm, PROMPTS, PARAMS, depth))
        for step in run.steps:
            for i, sampled in step.output.sampled_token_ids.items():
                before, after = step.before_update.requests[i], step.after_update.requests[i]
                request = Request(i, PROMPTS[i], PARAMS[i])
                request.token_ids = list(before.token_ids)
                request.num_computed_tokens = before.num_computed_tokens
                kept = take_in(request, list(sampled))
                expect(kept, after.token_ids[len(before.token_ids) :], "What it returns")
                expect(request.token_ids, after.token_ids, "token_ids")
                if after.status == "running":
                    what = (
                        f"At depth {depth}, a request has {len(before.token_ids)} tokens and its "
                        f"counter at {before.num_computed_tokens}. After the result {sampled}, "
                        "the counter"
                    )
                    expect(request.num_computed_tokens, after.num_computed_tokens, what)
    return "It agrees with the engine's scheduler after every plan, with one in flight or two."
