"""Figures and checkers for chapter 6."""

import timeit
from collections import Counter
from statistics import median

import torch
from matplotlib.ticker import NullFormatter, StrMethodFormatter

from support.exercises import Mismatch, exercise, expect
from tinyengine.runner.graphs import Recording
from tinyengine.viz import picture
from tinyengine.viz.style import FAINT, GREY, INK, cell, colour, grid_axes, legend, look, subplots

PRODUCTS = {"linear", "mm", "addmm", "matmul", "bmm"}
HEAVY = "matrix products\nand attention"
SMALL = "norms, sums, copies,\nindexing, new tensors"
VIEWS = "views, which\ncompute nothing"


@picture
def profile(times):
    """`times` holds the seconds that each call of the four timed methods took."""
    rest = [whole - part for whole, part in zip(times["execute"], times["forward"], strict=True)]
    parts = {
        "schedule": times["schedule"],
        "execute: the forward pass": times["forward"],
        "execute: inputs, sampling, readback": rest,
        "update": times["update_from_output"],
    }
    micros = [1e6 * median(calls) for calls in parts.values()]
    figure, ax = subplots(7.2, 2.2)
    bars = ax.barh(list(parts), micros, color=[GREY, INK, GREY, GREY], height=0.65)
    ax.bar_label(bars, [f"{t:.0f} µs ({t / sum(micros):.0%})" for t in micros], padding=4)
    ax.set(title="One step of the toy, measured on a CPU", xlabel="microseconds (median)")
    ax.set_xlim(0, 1.3 * max(micros))
    ax.tick_params(axis="y", length=0, labelcolor=INK)
    ax.invert_yaxis()
    return figure, (
        "Bars of the measured time in one step: scheduling, the forward pass, the rest of the "
        "runner's work, and the update."
    )


@picture
def op_costs(ops):
    """The ops of one step by kind, beside the time of one addition against its size."""
    rows = dict.fromkeys([HEAVY, SMALL, VIEWS], 0)
    for op in ops:
        name = op.overloadpacket.__name__
        rows[
            HEAVY if name in PRODUCTS or "attention" in name else VIEWS if op.is_view else SMALL
        ] += 1
    figure, (left, right) = subplots(8.6, 2.7, 1, 2)
    bars = left.barh(list(rows), rows.values(), color=[INK, FAINT, FAINT], height=0.6)
    left.bar_label(bars, padding=3)
    left.set(title=f"One step is {len(ops)} ops", xlabel="calls")
    left.tick_params(axis="y", length=0, labelcolor=INK)
    left.margins(x=0.12)
    left.invert_yaxis()

    def microseconds(size):
        x = torch.ones(size, dtype=torch.float64)
        return 1e6 * min(timeit.repeat(lambda: x + x, number=10, repeat=7)) / 10

    sizes = [4**power for power in range(10)]
    right.loglog(sizes, [microseconds(size) for size in sizes], "o-", color=INK)
    right.axvline(3 * 64, color=GREY, linestyle="--", linewidth=1)
    place = {"transform": right.get_xaxis_transform(), "ha": "right", "va": "top", "size": 8.5}
    right.text(160, 0.95, "the toy's hidden\nstate: 3 × 64", color=GREY, **place)
    right.set(title="One x + x, measured on a CPU", xlabel="numbers in x", ylabel="microseconds")
    right.set(xticks=[1, 100, 10_000], ylim=(0.3, max(200, right.get_ylim()[1])))
    for axis in (right.xaxis, right.yaxis):
        axis.set_major_formatter(StrMethodFormatter("{x:,g}"))
        axis.set_minor_formatter(NullFormatter())
    return figure, (
        "Left: the ops of one step by kind, of which few are matrix products. Right: the time of "
        "one addition against its size, which is flat for small tensors."
    )


def _lanes(ax, spans, title, limit):
    """`spans` holds (what, start, end), as the chapter's `timeline` returns them."""
    kinds = {"plan": "light", "launch": "outline", "wait": "hatched", "kernel": "solid"}
    for what, start, end in spans:
        style = look(kinds[what])
        if what == "kernel":
            style |= {"edgecolor": "white", "linewidth": 0.3}
        ax.broken_barh([(start, end - start)], (int(what == "kernel") - 0.36, 0.72), **style)
    total = max(end for _, _, end in spans)
    busy = sum(end - start for what, start, end in spans if what == "kernel") / total
    summary = f"{total} µs, device busy {busy:.0%}"
    ax.set(title=f"{title}: {summary}", xlim=(0, 1.01 * limit), ylim=(1.55, -0.55))
    ax.set_yticks([0, 1], ["host", "device"], color=INK)
    ax.tick_params(axis="y", length=0)
    return f"{title}: {summary}."


@picture
def timelines(designs):
    """One pair of lanes for each title and its spans, all on one scale."""
    figure, axes = subplots(8.6, 0.9 + 1.05 * len(designs), len(designs), 1, squeeze=False)
    limit = max(end for spans in designs.values() for _, _, end in spans)
    said = [
        _lanes(ax, spans, title, limit)
        for ax, (title, spans) in zip(axes[:, 0], designs.items(), strict=True)
    ]
    axes[-1, 0].set_xlabel("microseconds (modelled, not measured)")
    legend(figure, light="plan and prepare", outline="launch", hatched="wait", solid="kernel")
    alt = " ".join(["Modelled timelines of host and device.", *said])
    return figure, alt.replace("µs", "microseconds")  # not a timing, so let the tests compare it


def _by_name(run, step):
    forward = run.steps[step].forwards[0]
    held = run.steps[step].after_schedule.requests
    fields = (forward.input_ids, forward.positions, forward.seq_lens, forward.slot_mapping)
    return {
        run.names[request_id]: ([field[row] for field in fields], held[request_id].block_ids)
        for row, request_id in enumerate(forward.request_ids)
    }


@picture
def metadata_diff(run, steps):
    """The inputs of some decode steps, each marked by how it differs from the step before."""
    fields = ["input_ids", "positions", "seq_lens", "slot_mapping", "block_table"]
    figure, axes = subplots(8.6, 3.1, 1, 3, sharey=True)
    tally = Counter()
    for ax, name in zip(axes, "ABC", strict=True):
        grid_axes(ax, len(steps), [*fields, "", "", ""], "step")
        ax.set_xticks(range(len(steps)), steps)
        ax.set_title(f"Request {name}")
        for x, step in enumerate(steps):
            old, new = (sum(_by_name(run, at)[name], []) for at in (step - 1, step))
            for y, value in enumerate(new):
                change = value - old[y] if 0 < y < len(old) else None
                kind = {0: "empty", 1: "light"}.get(change, "solid")
                tally[kind] += 1
                cell(ax, x, y, value, kind, colour(name))
    legend(figure, empty="as in the step before", light="one more", solid="new")
    return figure, (
        f"The inputs of steps {steps[0]} to {steps[-1]}. Of {tally.total()} numbers, "
        f"{tally['empty']} are unchanged, {tally['light']} are one more than in the step before, "
        f"and {tally['solid']} are new."
    )


@picture
def replays(run):
    """How each step ran. A replay never calls `forward`, so the trace has no pass for it."""
    figure, ax = subplots(8.6, 2.1)
    grid_axes(ax, len(run.steps), list(run.names.values()), "step", "request")
    tally = Counter()
    for x, step in enumerate(run.steps):
        eager = any(entry.num_scheduled_tokens > 1 for entry in step.plan.scheduled)
        kind = "outline" if eager else "solid" if step.forwards else "light"
        tally[kind] += 1
        for y, (request_id, name) in enumerate(run.names.items()):
            for token in step.output.sampled_token_ids.get(request_id, []):
                cell(ax, x, y, token, kind, colour(name))
    ax.set_title("The tokens, and how each step ran")
    legend(figure, outline="eager", solid="recorded", light="replayed")
    return figure, (
        f"The tokens of A, B and C by step. {tally['outline']} step is eager, {tally['solid']} are "
        f"recorded and {tally['light']} are replayed."
    )


@picture
def what_ran(checks):
    """`checks` maps each check to None if it ran and passed, or else to why it was skipped.

    That depends on the machine, so it is in the picture alone, which no test compares.
    """
    figure, ax = subplots(8.0, 0.45 + 0.32 * len(checks))
    grid_axes(ax, 10, [""] * len(checks), "")
    ax.set(title="On the machine that ran this notebook", xticks=[])
    for y, (check, why_not) in enumerate(checks.items()):
        ax.text(-0.5, y, check, va="center_baseline")
        verdict = f"skipped: {why_not}" if why_not else "ran, and passed"
        cell(ax, 6.7, y, verdict, "empty" if why_not else "solid", INK, width=3.2)
    return figure, f"Whether each of these checks ran here or was skipped: {'; '.join(checks)}."


def cuda_report(ran):
    why_not = None if ran else "no CUDA device"
    checks = ("A CUDA graph of one op", "The engine on CUDA graphs, against transformers")
    return what_ran(dict.fromkeys(checks, why_not))


@exercise(hint="A kernel starts once it has been launched and the one before it has finished.")
def check_step_times(answer):
    eager, graph = answer
    plan, ops, launch, kernel = 300, 600, 10, 2
    if eager == plan + ops * launch:
        raise Mismatch("Nearly. When the last launch ends, one kernel has still to run")
    expect(eager, plan + ops * launch + kernel, "The eager time", reveal=False)
    expect(graph, plan + launch + ops * kernel, "The time with a graph", reveal=False)
    return f"The graph wins by a factor of {eager / graph:.1f}, and planning is now a fifth of it."


@exercise(hint="The recording needs an input tensor of its own, and the caller an output tensor.")
def check_graphed(graphed):
    calls = []

    def function(x):
        calls.append(x.shape)
        return (x * x).cumsum(0)

    fast = graphed(function)
    values = [[1, 2, 3], [4, 5, 6], [7, 8], [9, 1, 2], [3, 4], [[5], [6]], [5, 6, 7]]
    inputs, results = [torch.tensor(value) for value in values], []
    wanted = [(x * x).cumsum(0).tolist() for x in inputs]
    for x, value, right in zip(inputs, values, wanted, strict=True):
        seen, num_calls = x.shape in calls, len(calls)
        results.append(fast(x))
        expect(results[-1], right, f"fast({value})")
        if seen and len(calls) > num_calls:
            raise Mismatch(f"fast({value}) ran the function's Python for a shape it had seen")
    expect(inputs, values, "After all the calls, the caller's inputs")
    expect(results, wanted, "After all the calls, the caller's results")
    return "Three recordings served seven calls, and nobody's tensor was overwritten."


@exercise(hint="Which numbers pass through Python? A tensor can be indexed by other tensors.")
def check_next_slots(next_slots):
    tables = [[1, 2, 7], [3, 11, 12], [4, 5, 6]]
    table, positions = torch.tensor([[1, 2, 0], [3, 0, 0], [4, 5, 0]]), torch.tensor([5, 1, 4])
    with Recording() as recording:
        slots = next_slots(table, positions)
    for _ in range(6):
        now = positions.tolist()
        wanted = [blocks[p // 4] * 4 + p % 4 for blocks, p in zip(tables, now, strict=True)]
        expect(slots, wanted, f"At positions {now}, slots")
        positions += 1
        for row, column in enumerate((positions // 4).tolist()):
            table[row, column] = tables[row][column]  # a block arrives when it is needed
        recording.replay()
    return "One recording followed all three requests across a block edge."
