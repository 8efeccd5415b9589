"""Figures and checkers for chapter 2."""

import copy
from importlib import import_module

from matplotlib.patches import FancyBboxPatch

from support.ch01 import two_numbers
from support.example import PROMPTS, reference_logits, run_example, toy_model
from support.exercises import Mismatch, exercise, expect
from support.patching import around
from tinyengine.viz import picture
from tinyengine.viz.style import GREY, INK, cell, colour, grid_axes, legend, subplots

CALL, ANSWER = 170, [7, 8, 9]


def split(model):
    """Two models that each run half of `model`'s layers. No weight is copied."""
    front, back, middle = copy.copy(model), copy.copy(model), len(model.layers) // 2
    front.layers, back.layers = model.layers[:middle], model.layers[middle:]
    return front, back


def watch(engine):
    """`run_example`, where each step also has `held`: the runner's lists as it ran that plan."""
    held = []

    def note(run, plan):
        held.append({i: list(r.token_ids) for i, r in engine.runner.batch.requests.items()})
        return run(plan)

    with around(engine.runner, "run", note):
        outputs, run = run_example(engine)
    for step, lists in zip(run.steps, held, strict=True):
        step.held = lists
    return outputs, run


@picture
def stages(run):
    """Who holds which of A's tokens after plan 0, if only the sampler writes its token down."""
    prompt = run.steps[0].plan.new_requests[0].token_ids
    (token,) = run.steps[0].output.sampled_token_ids[0]
    figure, ax = subplots(8.6, 2.9)
    ax.set(xlim=(-0.9, 26.9), ylim=(5.3, -2.3))
    ax.set_axis_off()
    boxes = {
        "Scheduler": "decides what runs",
        "First stage": "embedding, layer 0",
        "Last stage": "layer 1, logits, sampler",
    }
    for left, (name, job) in zip((0, 10, 20), boxes.items(), strict=True):
        frame = FancyBboxPatch((left - 0.5, -1.8), 7, 4.3, "round,pad=0.2", fc="white", ec=GREY)
        ax.add_artist(frame)
        ax.text(left + 3, -0.9, name, ha="center", weight="bold", size=10.5)
        ax.text(left + 3, 0.1, job, ha="center", color=GREY)
        for x, known in enumerate(prompt):
            cell(ax, left + x, 1.4, known, "light", colour("A"), size=7.5)
        text, kind = ("?", "alert") if name == "First stage" else (token, "solid")
        cell(ax, left + len(prompt), 1.4, text, kind, colour("A"), size=7)
    arrow = {"arrowstyle": "-|>", "color": INK, "linewidth": 1.3}
    for x, label in ((6.7, "plan"), (16.7, "plan,\nhidden\nstates")):
        ax.annotate("", (x + 2.6, 0.6), (x, 0.6), arrowprops=arrow)
        ax.text(x + 1.3, 0.3, label, ha="center", va="bottom", size=8.5)
    ax.plot([23, 23, 3], [2.7, 4, 4], color=INK, linewidth=1.3)
    ax.annotate("", (3, 2.7), (3, 4.1), arrowprops=arrow)
    ax.text(13, 4.8, f"the sampled token, {token}", ha="center", size=8.5)
    ax.set_title("Request A after plan 0: the one place that needs the token does not have it")
    return figure, (
        f"A scheduler, a first stage and a last stage. The last stage samples {token} and "
        "returns it to the scheduler. Both hold it after A's prompt. The first stage has a gap."
    )


def _plan_row(ax, y, name, entry, plan, num_tokens):
    """Draw the token ids that the plan carries for one request, each at its position."""
    whole = [new.token_ids for new in plan.new_requests if new.request_id == entry.request_id]
    sent, start = whole[0] if whole else entry.new_token_ids, entry.num_computed_tokens
    first_sent = num_tokens - len(sent)
    for x in range(start, min(start + entry.num_scheduled_tokens, first_sent)):
        cell(ax, x, y, kind="empty")
    for x, token in enumerate(sent, first_sent):
        cell(ax, x, y, token, "solid", colour(name), size=7.5)
    words = f"start at {start}, run {entry.num_scheduled_tokens}"
    ax.text(num_tokens - 0.2, y, words, va="center", size=8.5)
    return sent


@picture
def message(run, number, columns=14):
    """The scheduler's lists, one plan, and the runner's lists, in a run from `watch`."""
    step = run.steps[number]
    entries = {entry.request_id: entry for entry in step.plan.scheduled}
    figure, axes = subplots(8.6, 4.9, 3, 1, sharex=True)
    titles = ("The scheduler's lists", f"Plan {number}", "The runner's lists")
    for ax, title in zip(axes, titles, strict=True):
        xlabel = "position" if ax is axes[2] else ""
        grid_axes(ax, columns, list(run.names.values()), xlabel, "request")
        ax.set_title(title)

    words, alert = [], {}
    for y, (request_id, name) in enumerate(run.names.items()):
        request = step.before_schedule.requests[request_id]
        tokens, entry = request.token_ids, entries.get(request_id)
        if request.status not in ("waiting", "running"):
            axes[0].text(-0.4, y, "has ended", va="center", size=8.5, color=GREY)
            if request_id in step.plan.finished_ids:
                axes[1].text(-0.4, y, "is in finished_ids", va="center", size=8.5)
            continue
        for x, token in enumerate(tokens):
            cell(axes[0], x, y, token, "light", colour(name), size=7.5)
        if entry is None:
            continue
        sent = _plan_row(axes[1], y, name, entry, step.plan, len(tokens))
        start, held = entry.num_computed_tokens, step.held[request_id]
        stop = start + entry.num_scheduled_tokens
        for x, token in enumerate(held):
            kind = "solid" if start <= x < stop else "light"
            if [token] != tokens[x : x + 1]:
                kind, alert = "alert", {"alert": "not the scheduler's"}
            cell(axes[2], x, y, token, kind, colour(name), size=7.5)
        words.append(f"{name} is sent {sent} and runs {held[start:stop]}")
    solid = "sent by the plan, or run by the runner"
    legend(figure, light="held", solid=solid, empty="to run, with no id sent", **alert)
    return figure, f"The scheduler, plan {number} and the runner. {'; '.join(words)}."


def _saved_chapter():
    """Imported late, so that a saved mistake in the chapter cannot stop its first cell."""
    return import_module("mine.ch02")


@exercise(hint="The prompt takes four plans. Is the 200th token ever in a plan?")
def check_ids_sent(answer):
    whole, differences = two_numbers(answer, "(whole lists, differences)")
    lengths = [1000] * 4 + list(range(1001, 1200))  # of the list, as each plan is written
    expect(whole, sum(lengths), "The count with whole lists", reveal=False)
    expect(differences, lengths[-1], "The count with differences", reveal=False)
    return f"Each token is sent once at most, which saves a factor of {whole / differences:.0f}."


def _with_tool(prompt, max_tokens):
    """What transformers generates if each call is followed by its answer."""
    output = []
    while len(output) < max_tokens:
        token = int(reference_logits(prompt + output)[-1].argmax())
        output += [token, *ANSWER] if token == CALL else [token]
    return output[:max_tokens]


@exercise(hint="Let commit do the appending. Has the answer been through the model, or been sent?")
def check_commit_with_tool(commit_with_tool):
    mine = _saved_chapter()

    class ToolScheduler(mine.Scheduler):
        def take_in(self, request, entry, tokens):
            request.num_computed_tokens += entry.num_scheduled_tokens
            right = copy.deepcopy(request)
            mine.ch01.commit(right, tokens + ANSWER * (tokens == [CALL]))
            commit_with_tool(request, list(tokens))
            when = f"With max_tokens={request.params.max_tokens}, after the result {tokens},"
            for name in ("output", "finish_reason", "num_computed_tokens", "num_sent_tokens"):
                expect(getattr(request, name), getattr(right, name), f"{when} request.{name}")

    for max_tokens in (10, 4, 3, 1):
        engine = mine.build_engine(toy_model(), max_num_batched_tokens=4)
        engine.scheduler = ToolScheduler(engine.scheduler.config)
        (output,) = engine.generate(PROMPTS[:1], [mine.ch01.SamplingParams(max_tokens)])
        expect(output, _with_tool(PROMPTS[0], max_tokens), "A's output")
    return "The answer is just more backlog, and the tokens after it are transformers'."


@exercise(hint="Print the first plan's new_requests before a run, and again after it.")
def check_apply_plan(apply_plan):
    _, run = watch(_saved_chapter().build_engine(toy_model(), max_num_batched_tokens=8))
    for reading in ("the run", "the replay"):
        lists = {}
        for number, step in enumerate(run.steps):
            apply_plan(lists, step.my_plan)
            when = f"In {reading}, after plan {number},"
            if set(lists) != set(step.held):
                raise Mismatch(
                    f"{when} lists has the ids {list(lists)}, and should have {list(step.held)}. "
                    "Change it in place"
                )
            for i, held in step.held.items():
                expect(lists[i], held, f"{when} lists[{i}]")
    return f"All {len(run.steps)} plans give the runner's lists, both times."
