"""Figures and checkers for chapter 13. A run is (timings, spans), as its `simulate` returns."""

import math
from collections import Counter
from collections.abc import Generator
from itertools import islice, zip_longest
from numbers import Real

from support.example import PARAMS, PROMPTS, reference_tokens, toy_model
from support.exercises import Mismatch, exercise, expect
from tinyengine.viz import picture
from tinyengine.viz.style import COLOURS, INK, colour, legend, look, subplots


def _end(timings):
    return max(timing.token_times[-1] for timing in timings.values())


def _longest_gap(timings):
    return max(gap for timing in timings.values() for gap in timing.gaps)


def _first_token(timings, share):
    waits = sorted(timing.time_to_first_token for timing in timings.values())
    return waits[math.ceil(share * len(waits)) - 1]


def _lanes(ax, title, timings, spans):
    edge = {"edgecolor": "white", "linewidth": 0.6}
    for lane in (0, 1):
        bars = [(span[2 * lane], span[2 * lane + 1] - span[2 * lane]) for span in spans]
        ax.broken_barh(bars, (lane - 0.3, 0.6), **look("solid") | edge)
    names = [chr(ord("A") + index) for index in range(len(timings))]
    for lane, (name, timing) in enumerate(zip(names, timings.values(), strict=True), 2):
        times, band = timing.token_times, (lane - 0.3, 0.6)
        ax.broken_barh([(timing.arrival, timing.time_to_first_token)], band, **look("hatched"))
        ax.broken_barh([(times[0], times[-1] - times[0])], band, **look("light", colour(name)))
        ax.vlines(sorted(set(times)), lane - 0.36, lane + 0.36, color=colour(name), linewidth=2)
        for moment, count in Counter(times).items():
            if count > 1:
                place = {"textcoords": "offset points", "ha": "right", "va": "center_baseline"}
                ax.annotate(count, (moment, lane), (-2, 0), size=7, **place)
    ax.set_yticks(range(2 + len(names)), ["host", "device", *names], color=INK)
    ax.tick_params(axis="y", length=0)
    summary = (
        f"{title}: worst first token {_first_token(timings, 1):.0f}, "
        f"longest gap {_longest_gap(timings):.0f}, all done at {_end(timings):.0f}"
    )
    ax.set(title=summary, ylim=(len(names) + 1.6, -0.6))
    return summary


@picture
def timelines(runs, others=()):
    """The time axis has room for the `others` too, so that it stays still in an explorer."""
    height = sum(0.55 + 0.29 * (2 + len(timings)) for timings, _ in runs.values())
    figure, axes = subplots(8.6, 0.6 + height, len(runs), 1, squeeze=False, sharex=True)
    said = [
        _lanes(ax, title, *run) for ax, (title, run) in zip(axes[:, 0], runs.items(), strict=True)
    ]
    limit = max(_end(timings) for timings, _ in [*runs.values(), *others])
    axes[-1, 0].set(xlim=(0, 1.01 * limit), xlabel="milliseconds (modelled, not measured)")
    legend(
        figure,
        solid="busy",
        hatched="waiting for a first token",
        light="streaming: a line is one token, or as many as it says",
    )
    return figure, f"Modelled timelines of host, device and requests. {'. '.join(said)}."


def _throughput(timings):
    return 1000 * sum(len(timing.token_times) for timing in timings.values()) / _end(timings)


@picture
def load_curves(results):
    """results[window][rate] is what `serve` returned."""
    panels = {
        "Throughput": ("tokens a second", _throughput),
        "First token": ("ms, 90th percentile", lambda timings: _first_token(timings, 0.9)),
        "Longest gap": ("ms", _longest_gap),
    }
    figure, axes = subplots(8.6, 3.1, 1, 3)
    for ax, (title, (unit, measure)) in zip(axes, panels.items(), strict=True):
        for (window, runs), shade, marker in zip(results.items(), COLOURS, "os^", strict=False):
            values = [measure(timings) for timings in runs.values()]
            ax.plot(list(runs), values, color=shade, marker=marker, label=f"windows of {window}")
        ax.set(title=f"{title}, modelled", ylabel=unit, xlabel="arrivals a second", ylim=0)
        ax.set_xticks(list(runs))
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    most = [
        f"{max(map(_throughput, runs.values())):.0f} with windows of {window}"
        for window, runs in results.items()
    ]
    return figure, (
        "Modelled throughput, time to first token and longest gap, against the rate of arrivals. "
        f"The most tokens a second: {', '.join(most)}."
    )


def table(results):
    """results[host time][design] is what `serve` returned."""
    print("Host  Design        Mean gap  Longest gap  Worst first token  (modelled ms)")
    for host, designs in results.items():
        for name, timings in designs.items():
            gaps = [gap for timing in timings.values() for gap in timing.gaps]
            print(
                f"{host:4}  {name:12}{sum(gaps) / len(gaps):10.1f}{max(gaps):13.0f}"
                f"{_first_token(timings, 1):19.0f}"
            )


@exercise("Host and device either take turns, or overlap. A window shares a plan among its tokens.")
def check_token_times(answer):
    is_four = isinstance(answer, tuple | list) and len(answer) == 4
    if is_four and any(value is ... for value in answer):
        raise NotImplementedError
    if not is_four or not all(isinstance(value, Real) for value in answer):
        raise Mismatch("Give four numbers, in milliseconds: (neither, windows, async, both)")
    host, step, window = 9, 2, 3
    wanted = {
        "neither": host + step,
        "windows": (host + window * step) / window,
        "async": max(host, step),
        "both": max(host, window * step) / window,
    }
    for value, (name, right) in zip(answer, wanted.items(), strict=True):
        expect(round(value, 6), right, f"The time for '{name}'", reveal=False)
    return "It would take windows of 5 to hide this host."


class _Plans:
    """A fresh engine, and a clock on which each of its plans takes 2, and 4 more for each step."""

    def __init__(self, **options):
        from mine.ch13 import build_engine

        self.engine, self.now, self.count = build_engine(toy_model(), **options), 0, 0
        execute = self.engine.runner.execute

        def timed(plan):
            self.now, self.count = self.now + 2 + 4 * plan.num_steps, self.count + 1
            return execute(plan)

        def step(run=self.engine.step):
            if not self.engine.scheduler.requests:
                raise Mismatch("It called engine.step() with no request in the engine")
            run()

        self.engine.runner.execute, self.engine.step = timed, step

    def perf_counter(self):
        return self.now

    def sleep(self, duration):
        self.now += duration


@exercise("Count the tokens that you have yielded. Put the loop in a try, with a finally.")
def check_stream(stream):
    def start(plans, index):
        tokens = stream(plans.engine, PROMPTS[index], PARAMS[index]) if callable(stream) else None
        if not isinstance(tokens, Generator):
            raise Mismatch("Give a function of (engine, prompt, params) that yields token ids")
        return tokens

    plans = _Plans(mega_step_size=4, max_num_batched_tokens=4)
    tokens, wanted = start(plans, 0), reference_tokens()
    expect(list(islice(tokens, 5)), wanted[0][:5], "A's stream")
    expect(plans.count, 3, "The number of plans for two chunks of prompt and one window")
    tokens.close()
    expect(len(plans.engine.scheduler.requests), 0, "The number of requests left after close()")

    plans = _Plans(mega_step_size=4)
    turns = list(islice(zip_longest(*(start(plans, index) for index in range(3))), 40))
    for index, name in enumerate("ABC"):
        got = [turn[index] for turn in turns if turn[index] is not None]
        expect(got, wanted[index], f"With three streams read in turn, {name}'s")

    plans = _Plans(mega_step_size=4)
    paused = start(plans, 0)
    got = list(islice(paused, 1))
    list(islice(start(plans, 1), 40))  # B's plans bring A some tokens
    count = plans.count
    got += islice(paused, 1)
    if plans.count != count:
        raise Mismatch("A's stream ran a plan, although B's plans had left it tokens to yield")
    list(islice(start(plans, 2), 40))  # and C's bring it the rest
    got += islice(paused, 40)
    expect(got, wanted[0], "After it was paused while the others ran to their ends, A's stream")
    return "Whichever stream runs dry runs a plan for them all."


@exercise("B arrives at 10. What does the clock say when the loop first looks at B?")
def check_first_token_times(measure):
    from mine.ch13 import serve

    for times in (0, 10, 20), (5, 30, 400):
        arrivals = list(zip(times, PROMPTS, PARAMS, strict=True))
        theirs, ours = _Plans(), _Plans()
        got = measure(theirs.engine, list(arrivals), theirs) if callable(measure) else None
        if not isinstance(got, list | tuple):
            raise Mismatch("Give a function that returns a list, with a time for each request")
        wanted = [t.time_to_first_token for t in serve(ours.engine, arrivals, ours).values()]
        expect(got, wanted, f"For arrivals at {times}, waits")
    return "A benchmark that stops its watch whenever the server stalls will never see a stall."
