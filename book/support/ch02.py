"""Figures and checkers for chapter 2, and the parts of chapter 1 that it starts from."""

import copy
from dataclasses import replace

import torch
from matplotlib.patches import FancyBboxPatch

from support.example import PARAMS, PROMPTS, reference_tokens, run_example, toy_llm
from support.exercises import exercise, expect
from tinyengine.pipeline.stage import split_layers
from tinyengine.scheduler.scheduler import Scheduler
from tinyengine.viz import picture
from tinyengine.viz.style import GREY, INK, cell, colour, grid_axes, legend, subplots


class KVCache:
    """Chapter 1's cache, with its attention."""

    def __init__(self):
        self.keys, self.values = {}, {}  # layer -> [tokens so far, kv_heads, dim]

    def attend(self, layer, query, key, value):
        for store, new in ((self.keys, key), (self.values, value)):
            store[layer] = torch.cat([store.get(layer, new[:0]), new])
        q, k, v = (x.transpose(0, 1) for x in (query, self.keys[layer], self.values[layer]))
        Q, K = q.shape[1], k.shape[1]
        visible = torch.ones(Q, K, dtype=torch.bool).tril(K - Q)
        out = torch.nn.functional.scaled_dot_product_attention(q, k, v, visible, enable_gqa=True)
        return out.transpose(0, 1)


class Sequence:
    """Chapter 1's, less its counter: a plan says where to start."""

    def __init__(self, prompt):
        self.tokens, self.cache = list(prompt), KVCache()


def split(model, num_stages):
    """Models that each run some of `model`'s layers. No weight is copied."""
    parts = []
    for layers in split_layers(len(model.layers), num_stages):
        parts.append(copy.copy(model))
        parts[-1].layers = model.layers[layers.start : layers.stop]
    return parts


class OldScheduler(Scheduler):
    """The engine's scheduler, with plans that carry prompts and no other tokens."""

    def schedule(self):
        plan = super().schedule()
        return replace(plan, scheduled=[replace(e, new_token_ids=[]) for e in plan.scheduled])


def guessing(guess):
    """The engine's scheduler, with `guess(token_ids)` as its source of drafts."""

    class Guessing(Scheduler):
        def _propose_drafts(self, shares):
            drafts = {}
            for request in shares:
                if request.num_computed_tokens == request.num_tokens - 1:
                    drafts[request] = guess(list(request.token_ids))[: request.num_tokens_left - 1]
                    self.pool.grow(request, request.num_tokens + len(drafts[request]))
            return drafts

    return Guessing


def half_right(token_ids):
    """Two drafts for a request of the running example: the right token, then a wrong one."""
    index = [prompt[0] for prompt in PROMPTS].index(token_ids[0])
    return (PROMPTS[index] + reference_tokens()[index])[len(token_ids) :][:1] + [99]


@picture
def ring(run):
    """Who holds which of A's tokens after step 0, if only the sampler writes its token down."""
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
    ax.set_title("Request A after step 0: the one place that needs the token does not have it")
    return figure, (
        f"A ring of scheduler, first stage and last stage. The last stage samples {token} and "
        "returns it to the scheduler. Both hold it after A's prompt. The first stage has a gap."
    )


def _plan_row(ax, y, name, entry, plan, num_tokens):
    """Draw the token ids that the plan carries for one request, each at its position."""
    whole = [new.token_ids for new in plan.new_requests if new.request_id == entry.request_id]
    sent = whole[0] if whole else entry.new_token_ids
    first_sent, start = 0 if whole else num_tokens - len(sent), entry.num_computed_tokens
    for x in range(start, min(start + entry.num_scheduled_tokens, first_sent)):
        cell(ax, x, y, kind="empty")
    for x, token in enumerate(sent, first_sent):
        cell(ax, x, y, token, "solid", colour(name), size=7.5)
    for x, token in enumerate(entry.draft_token_ids, num_tokens):
        cell(ax, x, y, token, "outline", colour(name), size=7.5)
    words = f"start at {entry.num_computed_tokens}, run {entry.num_scheduled_tokens}"
    if num_tokens + len(entry.draft_token_ids) + 3 < ax.get_xlim()[1]:
        ax.text(num_tokens + len(entry.draft_token_ids), y, words, va="center", size=8.5)
    else:
        ax.text(num_tokens - len(sent) - 1, y, words, va="center", ha="right", size=8.5)
    return sent


@picture
def message(run, stage_class, step, columns=14):
    """The scheduler, a plan, and a first stage that has been given every plan up to that one."""
    stage, plan = stage_class(None), run.steps[step].plan
    for earlier in run.steps[: step + 1]:
        stage.update(earlier.plan)
    entries = {entry.request_id: entry for entry in plan.scheduled}
    figure, axes = subplots(8.6, 4.9, 3, 1, sharex=True)
    titles = (f"Step {step}. The scheduler's lists", "The plan", "The first stage")
    for ax, title in zip(axes, titles, strict=True):
        xlabel = "position" if ax is axes[2] else ""
        grid_axes(ax, columns, list(run.names.values()), xlabel, "request")
        ax.set_title(title)

    words, any_wrong, any_drafts = [], False, False
    for y, (request_id, name) in enumerate(run.names.items()):
        request = run.steps[step].before_schedule.requests[request_id]
        tokens, entry = request.token_ids, entries.get(request_id)
        if request.status not in ("waiting", "running"):
            axes[0].text(-0.4, y, "has ended", va="center", size=8.5, color=GREY)
            continue
        for x, token in enumerate(tokens):
            cell(axes[0], x, y, token, "light", colour(name), size=7.5)
        if entry is None:
            continue
        sent = _plan_row(axes[1], y, name, entry, plan, len(tokens))
        inputs = dict(enumerate(stage.input_ids(entry), entry.num_computed_tokens))
        for x, token in (dict(enumerate(stage.seqs[request_id].tokens)) | inputs).items():
            kind = "outline" if x >= len(tokens) else "solid" if x in inputs else "light"
            kind = "alert" if x < len(tokens) and token != tokens[x] else kind
            cell(axes[2], x, y, token, kind, colour(name), size=7.5)
            any_wrong, any_drafts = any_wrong or kind == "alert", any_drafts or kind == "outline"
        words.append(f"{name} is sent {sent} and runs {list(inputs.values())}")
    extra = {"alert": "wrong input"} if any_wrong else {"outline": "draft"} if any_drafts else {}
    solid = "sent by the plan, or run by the stage"
    legend(figure, light="held", solid=solid, empty="to run, with no id sent", **extra)
    return figure, f"Scheduler, plan and first stage at step {step}. {'; '.join(words)}."


@picture
def staircase(run, request_id=0):
    """One request's inputs at each step, with its drafts marked as accepted or not."""
    name = run.names[request_id]
    rows = [(s, e) for s in run.steps for e in s.plan.scheduled if e.request_id == request_id]
    figure, ax = subplots(8.6, 1.3 + 0.34 * len(rows))
    grid_axes(ax, 26, [str(index) for index in range(len(rows))], f"position in {name}", "step")
    ax.set_xticks(range(23))
    gains = []
    for y, (step, entry) in enumerate(rows):
        tokens, start = (
            step.after_schedule.requests[request_id].token_ids,
            entry.num_computed_tokens,
        )
        sampled = step.output.sampled_token_ids[request_id]
        for x, token in enumerate(tokens[start : start + entry.num_scheduled_tokens], start):
            cell(ax, x, y, token, "light", colour(name), size=7.5)
        for index, draft in enumerate(entry.draft_token_ids):
            kind = "solid" if index < len(sampled) - 1 else "alert"
            cell(ax, len(tokens) + index, y, draft, kind, colour(name), size=7.5)
        gains.append(len(step.after_update.requests[request_id].token_ids) - len(tokens))
        ax.text(23.2, y, f"gains {gains[-1]}", va="center", size=8.5)
    title = f"What {name} puts through the model: {sum(gains)} new tokens in {len(rows)} steps"
    ax.set_title(title)
    legend(figure, light="token from its list", solid="draft, accepted", alert="draft, rejected")
    return figure, f"{title}. Step by step, it gains {gains}."


@exercise(hint="Stop at the first miss. Then ask which of the request's tokens have no KV yet.")
def check_after_drafts(answer):
    tokens, drafts, choices = [1] * 20, [5, 6, 7, 8], [5, 6, 9, 8, 3]
    first_miss = [draft == choice for draft, choice in zip(drafts, choices, strict=False)].index(0)
    gained = choices[: first_miss + 1]
    expect(answer["returned"], gained, "returned", reveal=False)
    expect(answer["num_computed_tokens"], len(tokens + gained) - 1, "The start", reveal=False)
    expect(answer["new_token_ids"], gained, "new_token_ids", reveal=False)
    return "The stages have run 5 and 6 already, but only as drafts, so they must still be told."


@exercise(hint="Search backwards, and begin one place before the end, or the pair finds itself.")
def check_look_up(look_up):
    for tokens, wanted in (
        ([1, 2, 3, 4, 5, 6, 1, 2], [3, 4, 5]),
        ([1, 2, 3, 1, 2, 7, 8, 9, 1, 2], [7, 8, 9]),
        ([5, 2, 3, 4, 1, 2], []),
        ([1, 2, 1, 2], [1, 2]),
        ([4, 4, 4], [4]),
        ([7], []),
    ):
        expect(look_up(list(tokens)), wanted, f"look_up({tokens})")
    prompts = [[*prompt, *prompt, *prompt[:2]] for prompt in PROMPTS]
    with toy_llm(scheduler=guessing(look_up), num_blocks=64, max_num_batched_tokens=7) as llm:
        outputs, _ = run_example(llm, prompts)
    expect(outputs, reference_tokens(prompts), "With your drafts, the engine's outputs")
    return "With your drafts, the real engine still gives transformers' tokens."


@exercise(hint="What is in `tokens` after a rejected draft? And after an accepted one is sent?")
def check_next_inputs(next_inputs):
    with toy_llm(scheduler=guessing(half_right), max_num_batched_tokens=8) as llm:
        _, run = run_example(llm, PROMPTS, PARAMS)
    lists = {}
    for index, step in enumerate(run.steps):
        lists |= {new.request_id: list(new.token_ids) for new in step.plan.new_requests}
        forward = step.forwards[0]
        for entry in step.plan.scheduled:
            row = forward.request_ids.index(entry.request_id)
            wanted = forward.input_ids[slice(*forward.query_start_loc[row : row + 2])]
            what = f"In step {index}, {run.names[entry.request_id]}'s input"
            expect(next_inputs(lists[entry.request_id], copy.deepcopy(entry)), wanted, what)
    return f"In all {len(run.steps)} steps, those are the inputs of the engine's own runner."
