"""Chapter 11's figures and checkers."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import combinations, product
from typing import Any

import torch
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from mine.ch06 import Graph, Recording
from torch import Tensor

from support.example import real_tokenizer
from support.exercises import Mismatch, exercise, expect
from support.patching import around
from tinyengine.trace import Run
from tinyengine.viz.style import (
    ALERT,
    COLOURS,
    FAINT,
    GREY,
    INK,
    cell,
    colour,
    grid_axes,
    legend,
    picture,
    subplots,
)

BLUE = COLOURS[0]


def preemptions(run: Run) -> list[tuple[int, int]]:
    """The id of each request that was preempted, and how many tokens it had produced by then."""
    return [
        (request_id, len(request.token_ids) - request.num_prompt_tokens)
        for step in run.steps
        for request_id, request in step.before_schedule.requests.items()
        if request.status == "running" and request_id in step.plan.finished_ids
    ]


@picture
def two_pools(*results: tuple[list[list[int]], Run]) -> tuple[Figure, str]:
    """Each request's output in two runs, with the second's differences and preemptions marked."""
    (first, run), (second, tight) = results
    names = list(run.names.values())
    figure, ax = subplots(8.6, 3.6)
    rows = [f"{name}, {each.num_blocks} blocks" for name in names for each in (run, tight)]
    grid_axes(ax, max(map(len, first + second)), rows, "output token")
    for index, name in enumerate(names):
        for x, token in enumerate(first[index]):
            cell(ax, x, 2 * index, token, "light", colour(name))
        for x, token in enumerate(second[index]):
            kind = "light" if first[index][x : x + 1] == [token] else "alert"
            cell(ax, x, 2 * index + 1, token, kind, colour(name))
    for index, count in preemptions(tight):
        ax.plot([count - 0.5] * 2, [2 * index + 0.45, 2 * index + 1.5], color=INK, linewidth=3.5)
    ax.set_title("The same seeds in two pools. A black bar is a preemption")
    legend(figure, light="as in the large pool", alert="different")
    stops = [f"{names[index]} after {count} tokens" for index, count in preemptions(tight)]
    changed = [name for name, a, b in zip(names, first, second, strict=True) if a != b]
    return figure, (
        f"The outputs with {run.num_blocks} blocks and with {tight.num_blocks}. Preempted: "
        f"{', '.join(stops) or 'none'}. Changed: {', '.join(changed) or 'none'}."
    )


@picture
def frequencies(wanted: dict[int, float], draws: dict[str, Tensor]) -> tuple[Figure, str]:
    """`wanted` has each kept token's probability; `draws` has a right run and a wrong one."""
    figure, ax = subplots(8.6, 3.1)
    columns = range(len(wanted) + 1)
    ax.bar(columns, [*wanted.values(), 0], color=FAINT, label="calculated")
    for (name, tokens), marker, ink in zip(draws.items(), "ox", (BLUE, ALERT), strict=True):
        counts = [int((tokens == token).sum()) for token in wanted]
        shares = [count / len(tokens) for count in [*counts, len(tokens) - sum(counts)]]
        ax.plot(columns, shares, marker, color=ink, label=name, clip_on=False)
    ax.set_xticks(columns, [*map(str, wanted), "all\nothers"], color=INK)
    ax.set(xlabel="token", ylabel="share of the draws", title="A's first token, drawn many times")
    ax.legend()
    return figure, (
        f"Bars show the calculated probabilities of {len(wanted)} tokens. Marks show how often "
        f"each was drawn: {' and '.join(draws)}."
    )


@dataclass
class Draw:
    """One choice that the engine made."""

    params: Any
    text: list[int]  # the tokens before it
    logits: Tensor  # [vocab]
    token: int


class _Eager(Graph):
    def run(self) -> None:
        self.step(self.inputs)


def record_draws(engine: Any, prompt: list[int], params: Sequence[Any]) -> list[list[Draw]]:
    """Run the prompt once for each of `params`, all in one batch and to the same length."""
    engine.runner.graph_class = _Eager  # a replay calls no Python, so it could not be watched
    steps = []

    def watch(method: Any, logits: Tensor, where: Any) -> Tensor:
        steps.append(logits)
        return method(logits, where)

    with around(engine.runner, "sample", watch), around(engine.runner, "choose", watch):
        outputs = engine.generate([prompt] * len(params), params)
    return [
        [
            Draw(params[row], prompt + output[:n], steps[n][row], token)
            for n, token in enumerate(output)
        ]
        for row, output in enumerate(outputs)
    ]


@picture
def race(draw: Draw, keep_top_p: Callable, gumbel_noise: Callable) -> tuple[Figure, str]:
    """The eight likeliest tokens and the two best placed of the rest, before and after noise."""
    decode, params = real_tokenizer().decode, draw.params
    scores = draw.logits / params.temperature
    kept = keep_top_p(scores[None], torch.tensor([params.top_p]))[0]
    place = torch.tensor([params.seed]), torch.tensor([len(draw.text) - 1])
    noise = gumbel_noise(*place, len(scores))[0]
    scores, probs = scores - scores.max(), kept.softmax(dim=0)
    totals = scores + noise
    shown = scores.topk(8).indices.tolist()
    rest = (totals + 1e6 * kept.isfinite()).topk(10).indices.tolist()  # the kept ones come first
    shown += [token for token in rest if token not in shown][:2]

    figure = Figure(figsize=(8.6, 4.1))  # fixed margins, since the labels change between frames
    left, right = figure.subplots(1, 2, sharey=True, width_ratios=[2, 3])
    figure.subplots_adjust(left=0.21, right=0.98, top=0.83, bottom=0.2, wspace=0.08)
    labels = []
    for y, token in enumerate(shown):
        is_kept = bool(kept[token].isfinite())
        ink = BLUE if token == draw.token else GREY if is_kept else FAINT
        rank = int((scores > scores[token]).sum()) + 1
        labels.append(f"{decode([token])[:13]!r}  #{rank}")
        share = float(probs[token])
        left.barh(y, share, color=ink)
        note = "dropped" if not is_kept else f"{share:.3f}" if share >= 0.001 else "under 0.001"
        left.text(share + 0.02, y, note, va="center", size=8.5, color=INK if is_kept else GREY)
        right.plot([scores[token], totals[token]], [y, y], color=ink, linewidth=2)
        right.plot(scores[token], y, "o", color=ink, markerfacecolor="white")
        right.plot(totals[token], y, "D", color=ink)
    right.axvline(float(totals[draw.token]), color=BLUE, linestyle=":", linewidth=1)
    right.tick_params(left=False)
    right.set(xlabel="score, less the best score", title="The race")
    left.axhline(7.5, color=FAINT, linewidth=0.8)
    left.set_yticks(range(len(shown)), labels, color=INK, size=8.5)
    left.set(xlim=(0, 1.2), xticks=[0, 0.5, 1], ylim=(len(shown) - 0.4, -0.6))
    left.set(xlabel="probability", title=f"Tokens kept: {int(kept.isfinite().sum()):,}")
    handles = [
        Line2D([], [], marker="o", color=GREY, markerfacecolor="white", ls="", label="score"),
        Line2D([], [], marker="D", color=GREY, ls="", label="score + noise"),
        Line2D([], [], color=BLUE, linewidth=4, label="the engine's choice"),
    ]
    figure.legend(handles=handles, loc="lower center", ncols=3, fontsize=8.5)
    before, chosen = decode(draw.text), decode([draw.token])
    figure.text(0.01, 0.94, f"{before}[{chosen}]".replace("\n", "\\n"), size=10.5)
    return figure, (
        f"After {before!r}, at temperature {params.temperature} and top-p {params.top_p}, "
        f"the best sum of score and noise belongs to {chosen!r}."
    )


def _expect_tensor(got: Any, shape: Sequence[int]) -> None:
    if got is ...:
        raise NotImplementedError
    if not torch.is_tensor(got) or got.shape != tuple(shape):
        found = f"of shape {list(got.shape)}" if torch.is_tensor(got) else type(got).__name__
        raise Mismatch(f"Return a tensor of shape {list(shape)}, not {found}")


@exercise("A temperature of 0.5 squares each probability. Make them sum to 1 before top-p.")
def check_by_hand(answer: Any) -> str:
    if not isinstance(answer, tuple | list) or len(answer) != 3:
        raise Mismatch("Give three things: ([kept tokens], probability, token)")
    kept, probability, token = answer
    if any(part is ... for part in answer):
        raise NotImplementedError
    if not isinstance(kept, list | tuple | set) or not all(isinstance(t, int) for t in kept):
        raise Mismatch("Give the kept tokens as a list of ids, such as [0, 2]")
    if not isinstance(probability, int | float):
        raise Mismatch("Give the probability as one number, to two decimals")
    weights, noise = [p**2 for p in (0.1, 0.4, 0.2, 0.3)], (3.0, 0.1, 2.0, 0.9)
    ahead = [sum(other for other in weights if other > weight) for weight in weights]
    wanted = [t for t in range(4) if ahead[t] <= 0.8 * sum(weights)]
    if sorted(kept) != wanted:
        raise Mismatch(f"The kept tokens are not {sorted(kept)}")
    share = weights[1] / sum(weights[t] for t in wanted)
    expect(round(probability, 2), round(share, 2), "The probability", reveal=False)
    winner = max(wanted, key=lambda t: math.log(weights[t]) + noise[t])
    expect(token, winner, "The token", reveal=False)
    return "Token 2 had the best sum of all, but top-p had already dropped it."


@exercise("Sort each row, and gather the score at index top_k - 1. Drop whatever is below it.")
def check_keep_top_k(keep_top_k: Any) -> str:
    def compare(got: Tensor, when: str) -> None:
        for row, k, found in zip(scores.tolist(), top_k.tolist(), got.tolist(), strict=True):
            wanted = [x if sum(other > x for other in row) < k else -math.inf for x in row]
            if found != wanted:
                raise Mismatch(f"{when}, {row} with k={k} gives {found}, and should give {wanted}")

    scores = torch.tensor([[1.0, 4, 2, 3], [-2, -1, -4, -3], [5, 7, 5, 1]])
    top_k = torch.tensor([1, 3, 2])
    with Recording() as recording:
        result = keep_top_k(scores.clone(), top_k)
    _expect_tensor(result, scores.shape)
    compare(result, "In a plain call")
    scores.copy_(scores.flip(1) + 1)
    top_k.copy_(torch.tensor([4, 1, 3]))
    try:
        recording.replay()
    except (RuntimeError, IndexError) as error:
        raise Mismatch("A replay with a larger k fails: no shape may depend on top_k") from error
    compare(result, "In a replay with new values")
    return "It never looks at a value, so it can run inside a window."


@exercise("Compare seed 0 at position 6 with seed 1 at position 5.")
def check_quick_noise(quick_noise: Any) -> str:
    # The far positions catch a sum such as 1000 * seed + position.
    places = [*product(range(20), range(20)), *((0, p) for p in (100, 1000, 1024, 4096, 10_000))]
    seeds, positions = torch.tensor(places).T
    noise = quick_noise(seeds, positions, 50)
    _expect_tensor(noise, (len(places), 50))
    if not torch.equal(quick_noise(seeds[7:30], positions[7:30], 50), noise[7:30]):
        raise Mismatch("A row's noise changes with the batch, or from one call to the next")
    rows = [set(row) for row in noise.tolist()]
    for (a, ours), (b, theirs) in combinations(zip(places, rows, strict=True), 2):
        if len(ours & theirs) > 5:
            raise Mismatch(f"The (seed, position) pairs {a} and {b} get the same noise")
    # Gumbel noise has Euler's constant for its mean, and pi / sqrt(6) for its deviation.
    mean, deviation = float(noise.mean()), float(noise.std(dim=1).mean())
    if not (abs(mean - 0.5772) < 0.05 and abs(deviation - math.pi / 6**0.5) < 0.1):
        raise Mismatch("A row is not Gumbel noise, with a mean of 0.58 and a deviation of 1.28")
    return "Every draw was fair before, too. The fault lay between draws."
