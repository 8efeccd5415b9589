"""Figures and checkers for chapter 7."""

import torch

from support.example import run_example, toy_llm
from support.exercises import Mismatch, exercise, expect
from tinyengine import SamplingParams
from tinyengine.attention.metadata import build_metadata
from tinyengine.runner.batch import RequestState
from tinyengine.runner.mega_step import build_window
from tinyengine.viz import picture
from tinyengine.viz.style import GREY, INK, cell, colour, grid_axes, legend, subplots


@picture
def round_trips(runs):
    """The order of events on host and device, after the prompts. `runs` maps titles to runs."""
    figure, axes = subplots(8.6, 0.4 + 1.35 * len(runs), len(runs), 1, squeeze=False)
    words = []
    for ax, (title, run) in zip(axes[:, 0], runs.items(), strict=True):
        grid_axes(ax, 33, ["host", "", "device"], "")
        ax.set(xticks=[], ylim=(2.55, -0.55))
        x = passes = 0
        for step in run.steps[1:]:
            cell(ax, x, 0)
            _arrow(ax, (x + 0.15, 0.45), (x + 0.7, 1.55), GREY)
            for _ in step.forwards:
                x, passes = x + 1, passes + 1
                cell(ax, x, 2, passes, "solid", INK, size=7.5)
            _arrow(ax, (x + 0.3, 1.55), (x + 0.85, 0.45), INK)
            x += 1
            if step is not run.steps[-1]:
                cell(ax, x, 2, kind="hatched")
        cell(ax, x, 0)
        trips = len(run.steps) - 1
        words.append(f"{title}: {passes} passes, {trips} round trip{'s' * (trips > 1)}")
        ax.set_title(words[-1])
    axes[-1, 0].set_xlabel("order of events (widths are not times)")
    legend(figure, light="commit, plan and build", solid="forward pass", hatched="device waits")
    return figure, f"Work passes back and forth between host and device. {'. '.join(words)}."


def _arrow(ax, start, end, ink):
    style = {"arrowstyle": "-|>", "color": ink, "shrinkA": 0, "shrinkB": 0, "linewidth": 0.8}
    ax.annotate("", end, start, arrowprops=style | {"mutation_scale": 8})


@picture
def news(run):
    """What each one-step plan after the first told the runner, besides "one token further"."""
    steps, names = run.steps[1:], list(run.names.values())
    figure, ax = subplots(8.6, 2.35)
    _step_axes(ax, len(steps), names, "step")
    rows = blocks = 0
    for x, step in enumerate(steps):
        for entry in step.plan.scheduled:
            name = run.names[entry.request_id]
            ended = step.after_update.requests[entry.request_id].status != "running"
            lines = [f"block\n{block}" for block in entry.new_block_ids]
            kind = "solid" if lines else "light"
            cell(ax, x, names.index(name), "".join(lines) or "+1", kind, colour(name), size=7)
            if ended:
                end = {"size": 8, "weight": "bold", "va": "center"}
                ax.text(x + 0.55, names.index(name), "ends", **end)
            rows, blocks = rows + 1, blocks + len(lines)
    ax.set_xlim(right=len(steps) + 0.3)
    ax.set_title(f"What {len(steps)} plans had to say")
    legend(figure, light="one token further", solid="one token further, and a new block")
    return figure, (
        f"A grid of requests by steps. Of {rows} entries in {len(steps)} plans, {blocks} bring a "
        "new block. The rest only move a request one token further, until it ends."
    )


def _step_axes(ax, num_steps, rows, xlabel):
    grid_axes(ax, num_steps, rows, xlabel)
    ax.set_xticks(range(num_steps), range(1, num_steps + 1))


@picture
def address(table, block_size, first, last):
    """Request A's positions from `first` to `last`, joined to their slots in the pool."""
    figure, ax = subplots(8.6, 2.5)
    base, num_slots = colour("A"), (max(table[: last // block_size + 1]) + 1) * block_size
    start = table[first // block_size] * block_size
    grid_axes(ax, num_slots, ["position", "", "slot"], "")
    ax.set(xticks=[], xlim=(start - 0.6, num_slots - 0.4), ylim=(3.3, -0.6))
    slots = {
        p: table[p // block_size] * block_size + p % block_size for p in range(first, last + 1)
    }
    left = (start + num_slots - len(slots)) / 2
    for index, (position, slot) in enumerate(slots.items()):
        cell(ax, left + index, 0, position, "light", base)
        _arrow(ax, (left + index, 0.45), (slot, 1.55), base)
    for slot in range(start, num_slots):
        own = slot // block_size in table
        kind = "solid" if slot in slots.values() else "light" if own else "hatched"
        cell(ax, slot, 2, slot, kind, base)
        if slot % block_size == 0:
            ax.plot([slot - 0.4, slot + block_size - 0.6], [2.6, 2.6], color=GREY, linewidth=1)
            ax.text(slot + (block_size - 1) / 2, 3.05, f"block {slot // block_size}", ha="center")
    ax.set_title(f"A's block table is {table}")
    legend(figure, solid="A writes here next", light="A's other slots", hatched="another request's")
    return figure, (
        f"A's positions {first} to {last} are consecutive, but their slots are "
        f"{list(slots.values())}. The slots in between belong to other requests."
    )


@picture
def settle(run):
    """The positions that the window's plan counted on, and those that were really written."""
    step, names = run.steps[1], list(run.names.values())
    figure, ax = subplots(8.6, 2.3)
    planned = {
        i: request.num_computed_tokens for i, request in step.after_schedule.requests.items()
    }
    grid_axes(ax, max(planned.values()) + 1, names, "position")
    words = []
    for y, (request_id, name) in enumerate(run.names.items()):
        start = step.before_schedule.requests[request_id].num_computed_tokens
        tokens = step.after_update.requests[request_id].token_ids
        written = len(tokens) - 1
        for x in range(max(planned[request_id], len(tokens))):
            kind = "light" if x < start else "solid" if x < written else "hatched"
            kind = "outline" if x == written else kind
            cell(ax, x, y, tokens[x] if x < len(tokens) else "", kind, colour(name), size=7.5)
        words.append(f"{name} {start} → {planned[request_id]} → {written}")
    ax.set_title(f"The counter, before → planned → true:   {',   '.join(words)}")
    legend(
        figure,
        light="computed before",
        solid="computed in the window",
        outline="newest token: no KV",
        hatched="counted on, never run",
    )
    return figure, f"Each request's counter before, as planned and in truth: {', '.join(words)}."


@picture
def readback(run, graph_mode):
    """The window's `tokens`. Only the title depends on the machine."""
    forwards, names = run.steps[1].forwards, list(run.names.values())
    figure, ax = subplots(8.6, 2.1)
    _step_axes(ax, len(forwards), names, "step of the window")
    for x, forward in enumerate(forwards):
        for request_id, token in zip(forward.request_ids, forward.sampled, strict=True):
            name = run.names[request_id]
            text, kind = (-1, "empty") if token is None else (token, "light")
            cell(ax, x, names.index(name), text, kind, colour(name))
    if graph_mode == "cuda":
        ax.set_title(f"window.tokens, from a CUDA graph on {torch.cuda.get_device_name()}")
    else:
        ax.set_title("window.tokens, from a Recording on a CPU (no CUDA graph ran here)")
    legend(figure, light="a token", empty="NO_TOKEN: the row had ended")
    return figure, "The window's tokens, by request and step, with -1 after a row has ended."


@exercise(hint="Ten more tokens take ten steps, at positions 10 to 19. The last token is not run.")
def check_by_hand(answer):
    new_blocks, last_slot, counter = answer
    table, start, left = [5, 2, 9, 7, 6, 3], 10, 10
    last = start + left - 1
    expect(new_blocks, table[3 : last // 4 + 1], "The list of new blocks", reveal=False)
    slot = build_metadata([last], [1], [table], 4).slot_mapping[0]
    expect(last_slot, slot, "The last slot", reveal=False)
    expect(counter, start + 4, "The counter", reveal=False)
    return "The plan had advanced the counter to 20, so six steps are taken back."


@exercise(hint="Count down from the longest useful window. A request runs min(steps, left) steps.")
def check_longest_window(longest_window):
    cases = [(blocks, (17, 17, 12)) for blocks in (19, 16, 15, 12, 9, 7, 6)] + [(19, (5, 3, 8))]
    for num_blocks, limits in cases:
        with toy_llm(mega_step_size=16, num_blocks=num_blocks) as llm:
            _, run = run_example(llm, params=[SamplingParams(max_tokens=n) for n in limits])
        before = run.steps[1].before_schedule
        requests = [
            (request.num_computed_tokens, limit - 1, len(request.block_ids))
            for request, limit in zip(before.requests.values(), limits, strict=True)
        ]
        free = len(before.free_blocks)
        call = f"longest_window({requests}, {free})"
        expect(longest_window(requests, free), run.steps[1].plan.num_steps, call)
    return "The real scheduler chose the same length every time."


@exercise(hint="C's last allowed token has position 20. What is `positions` when it is sampled?")
def check_ends_now(ends_now):
    params = SamplingParams(stop_token_ids=[44])
    for position, token in ((9, 87), (9, 44), (18, 189), (19, 149)):
        request = RequestState(0, 0, [1] * (position + 1), params, max_len=21, input_ids=[1])
        metadata = build_metadata([position], [1], [[4, 5, 6, 15, 16]], 4)
        got = bool(ends_now(build_window([request], metadata, 16, 200), torch.tensor([token]))[0])
        length = len([*request.token_ids, token])
        if got != (token == 44 or length == request.max_len):
            raise Mismatch(
                f"A row with stop token 44 and max_lens 21 runs position {position} and samples "
                f"{token}, which makes {length} tokens. It should {'go on' if got else 'end'}"
            )
    return "The scheduler trimmed the extra token, so no hash could show this. Chapter 8 goes on."
