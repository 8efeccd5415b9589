"""Figures and checkers for chapter 1."""

from numbers import Real

import torch

from support.example import run_example, toy_llm
from support.exercises import Mismatch, exercise, expect
from tinyengine import SamplingParams
from tinyengine.viz import picture
from tinyengine.viz.style import GREY, INK, cell, colour, grid_axes, legend, subplots


@picture
def work(steps, title):
    """`steps` holds the positions that each step of request A ran."""
    figure, ax = subplots(6.4, 4.0)
    rows = [str(index) if index % 2 == 0 else "" for index in range(len(steps))]
    grid_axes(ax, max(map(max, steps)) + 1, rows, "position in request A", "step")
    ax.tick_params(labelsize=8)
    seen = set()
    for y, positions in enumerate(steps):
        for x in range(max(positions) + 1):
            kind = "empty" if x not in positions else "light" if x in seen else "solid"
            cell(ax, x, y, kind=kind, base=colour("A"))
        seen.update(positions)
    total = sum(map(len, steps))
    ax.set_title(f"{title}: {total} tokens through the model")
    legend(figure, solid="computed, first time", light="computed again", empty="read from cache")
    return figure, (
        f"{title}: a grid of steps by positions. Of {total} tokens that go through the "
        f"model, {total - len(seen)} have been through it before."
    )


@picture
def batching_cost(seconds):
    """`seconds` is {tokens: the time of one layer's product for that many}."""
    sizes, times = list(seconds), [1000 * time for time in seconds.values()]
    figure, (whole, each) = subplots(8.6, 3.2, 1, 2)
    alone = [times[0] / sizes[0] * size for size in sizes]
    whole.plot(sizes, alone, "--", color=GREY, label="one at a time (first point × tokens)")
    whole.plot(sizes, times, "o-", color=INK, label="all at once (measured)")
    whole.set(title="One 4096 × 4096 layer on a CPU", ylabel="milliseconds", yscale="log")
    whole.yaxis.set_major_formatter("{x:g}")
    whole.set_ylim(top=4 * max(alone + times))
    whole.legend(loc="upper left", fontsize=8.5)
    each.plot(sizes, [t / n for t, n in zip(times, sizes, strict=True)], "o-", color=INK)
    each.set(title="The cost of each token", ylabel="milliseconds a token", ylim=(0, None))
    for ax in (whole, each):
        ax.set(xscale="log", xlabel="tokens in the step")
        ax.set_xticks(sizes, map(str, sizes))
        ax.minorticks_off()
    return figure, (
        f"The time of one large layer for {sizes[0]} to {sizes[-1]} tokens, all at once and one "
        "at a time, and beside it the time for each token."
    )


def two_numbers(answer, shape):
    """The answer, if it is a pair of numbers. `shape` names them."""
    is_pair = isinstance(answer, tuple | list) and len(answer) == 2
    if is_pair and any(part is ... for part in answer):
        raise NotImplementedError
    if not is_pair or not all(isinstance(part, Real) for part in answer):
        raise Mismatch(f"Give a pair of numbers, {shape}, and not {answer!r}")
    return answer


@exercise(hint="The first step runs the 100 prompt tokens. Is the 50th output ever an input?")
def check_tokens_run(answer):
    naive, cached = two_numbers(answer, "(naive, cached)")
    lengths = range(100, 150)  # of the sequence, at each of the 50 steps
    expect(naive, sum(lengths), "The naive count", reveal=False)
    expect(cached, lengths[-1], "The cached count", reveal=False)
    return f"The cache saves a factor of {naive / cached:.0f}."


@exercise(hint="Once a request has its first token, its backlog is 1 at every step, not 0.")
def check_first_token_steps(first_token_steps):
    for lengths, budget in (([6, 3, 9], 18), ([6, 3, 9], 8), ([6, 3, 9], 4), ([1, 1, 12, 2], 5)):
        got = first_token_steps(list(lengths), budget)
        with toy_llm(max_num_batched_tokens=budget, num_blocks=64) as llm:
            prompts = [[7] * length for length in lengths]
            _, run = run_example(llm, prompts, SamplingParams(max_tokens=12))
        sampled = [step.output.sampled_token_ids for step in run.steps]
        wanted = [next(n for n, out in enumerate(sampled) if out.get(i)) for i in run.names]
        expect(got, wanted, f"first_token_steps({lengths}, {budget})")
    return "The package's engine gave each request its first token at just those steps."


@exercise(hint="Write out the mask for 1 query and 7 keys. Which keys does is_causal let it see?")
def check_fast_attention(fast_attention):
    random = {"generator": torch.Generator().manual_seed(0), "dtype": torch.float64}
    for case, new, total in (("a whole prompt", 6, 6), ("a decode", 1, 7), ("a chunk", 3, 9)):
        query = torch.randn(new, 4, 16, **random)
        keys, values = torch.randn(2, total, 2, 16, **random)
        got = fast_attention(query, keys, values)
        if not isinstance(got, torch.Tensor):
            raise Mismatch(f"Return a tensor [Q, heads, dim], and not {type(got).__name__}")
        expect(list(got.shape), list(query.shape), "The result's shape")
        for row, position in enumerate(range(total - new, total)):
            k, v = (x[: position + 1].repeat_interleave(2, dim=1) for x in (keys, values))
            weights = (torch.einsum("hd,khd->hk", query[row], k) / 16**0.5).softmax(dim=-1)
            if not torch.allclose(got[row].double(), torch.einsum("hk,khd->hd", weights, v)):
                raise Mismatch(
                    f"For {case} (Q = {new}, K = {total}), query {row} does not attend to exactly "
                    f"keys 0 to {position}"
                )
    return "It is right for prompts, decodes and chunks."
