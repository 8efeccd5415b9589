"""Figures and test helpers for chapter 10."""

from tinyengine.config import EngineConfig
from tinyengine.scheduler.scheduler import Scheduler
from tinyengine.viz import picture
from tinyengine.viz.style import ALERT, GREY, INK, cell, colour, grid_axes, legend, subplots


def create_scheduler(cls=Scheduler, **options):
    """A scheduler with no model behind it: blocks of four, prefix caching on, no windows."""
    defaults = {"block_size": 4, "enable_prefix_caching": True, "mega_step_size": 1}
    return cls(EngineConfig(**defaults | options), num_blocks=64)


def run_test(test, cls):
    """Run `test(cls)`, and print a line as pytest would."""
    try:
        test(cls)
    except AssertionError as error:
        print(f"FAILED {test.__name__}[{cls.__name__}]: {error}")
    else:
        print(f"PASSED {test.__name__}[{cls.__name__}]")


@picture
def route():
    """The classes that a request meets in vLLM 0.35.0, drawn from its source."""
    lanes = {
        "Front end\n(text)": ["LLM, LLMEngine", "InputProcessor", "EngineCoreClient"],
        "Engine core\n(ids and blocks)": ["EngineCore", "Scheduler", "KVCacheManager"],
        "Worker\n(tensors)": ["Worker", "GPUModelRunner", "model, Sampler"],
    }
    known = {"EngineCore", "Scheduler", "KVCacheManager", "GPUModelRunner", "model, Sampler"}
    messages = [
        ("EngineCoreRequest", "EngineCoreOutputs", "over ZeroMQ"),
        ("SchedulerOutput", "ModelRunnerOutput", "through an Executor"),
    ]
    lanes["Front end\n(text)"].append("OutputProcessor")
    figure, ax = subplots(8.6, 3.5)
    ax.set(xlim=(-0.6, 11.6), ylim=(5.2, -0.6), title="A request's route through vLLM 0.35.0")
    ax.set_yticks([0, 2.3, 4.6], list(lanes), color=INK)
    ax.set_xticks([])
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)
    for row, names in enumerate(lanes.values()):
        width = 12 / len(names)
        for column, name in enumerate(names):
            kind = "solid" if name in known else "outline"
            cell(ax, column * width, 2.3 * row, name, kind, width=width, size=9.5)
    for row, (down, up, how) in enumerate(messages):
        top, bottom = 2.3 * row + 0.5, 2.3 * row + 1.8
        arrow = {"arrowstyle": "-|>", "color": INK}
        ax.annotate("", (0.2, bottom), (0.2, top), arrowprops=arrow)
        ax.annotate("", (10.8, top), (10.8, bottom), arrowprops=arrow)
        ax.text(0.4, top + 0.65, down, va="center")
        ax.text(10.6, top + 0.65, up, va="center", ha="right")
        ax.text(5.5, top + 0.65, how, va="center", ha="center", color=GREY, style="italic")
    legend(figure, solid="you have met its counterpart", outline="new to you")
    return figure, (
        "Three layers of vLLM. The front end sends an EngineCoreRequest to the engine core, which "
        "holds the Scheduler and sends a SchedulerOutput to the worker, which holds the "
        "GPUModelRunner. A ModelRunnerOutput and then EngineCoreOutputs come back."
    )


@picture
def three_loops(passes=8, pass_time=2):
    """A model: a plan takes the host one tick, and a pass takes the device `pass_time`."""
    steps = range(passes)
    in_a_row = [1 + pass_time * i for i in steps]
    designs = {  # when each plan starts, and when each pass does
        "one at a time": (
            [(1 + pass_time) * i for i in steps],
            [1 + (1 + pass_time) * i for i in steps],
        ),
        "async": ([0, *in_a_row[:-1]], in_a_row),
        "window": ([0], in_a_row),
    }
    figure, ax = subplots(8.6, 3.1)
    rows = [f"{name}: {side}" for name in designs for side in ("host", "device")]
    grid_axes(ax, (1 + pass_time) * passes, rows, "tick")
    for row, (plans, starts) in enumerate(designs.values()):
        for number, tick in enumerate(plans):
            cell(ax, tick, 2 * row, number, "outline")
        for tick in range(starts[-1]):
            if not any(start <= tick < start + pass_time for start in starts):
                cell(ax, tick, 2 * row + 1, kind="hatched")
        for tick in starts:
            cell(ax, tick, 2 * row + 1, "A", "solid", colour("A"), width=pass_time)
        if row:
            ax.axhline(2 * row - 0.5, color=GREY, linewidth=0.6)
    ax.set_title(
        f"Three ways to decode {passes} tokens (modelled: a plan 1 tick, a pass {pass_time})"
    )
    legend(figure, outline="the host writes this plan", solid="a pass", hatched="the device waits")
    words = [
        f"{name}, {starts[-1] + pass_time} ticks and a plan count of {len(plans)}"
        for name, (plans, starts) in designs.items()
    ]
    return figure, f"Modelled host and device timelines for {passes} tokens: {'; '.join(words)}."


@picture
def inheritance(first, second):
    """What one recorded request wrote, and what the next took from the prefix cache."""
    written = {position for step in first.steps for f in step.forwards for position in f.positions}
    (before,) = first.steps[-1].after_update.requests.values()
    (after,) = second.steps[0].after_schedule.requests.values()
    start = second.steps[0].plan.scheduled[0].num_computed_tokens
    figure, ax = subplots(7.2, 2.2)
    grid_axes(ax, len(after.token_ids), ["A, first turn", "A, second turn"], "position")
    for x, token in enumerate(before.token_ids):
        cell(ax, x, 0, token, "solid" if x in written else "outline", colour("A"))
    for x, token in enumerate(after.token_ids):
        kind = "solid" if x >= start else "light" if x in written else "alert"
        cell(ax, x, 1, token, kind, colour("A"))
    for edge in range(first.block_size, len(after.token_ids), first.block_size):
        ax.axvline(edge - 0.5, color=INK, linestyle=":")
    ax.set_title("With the patch (dotted lines are block edges)")
    legend(figure, solid="computed", outline="only sampled", light="cached", alert="never written")
    return figure, (
        f"The first turn has {len(before.token_ids)} tokens and writes keys for {len(written)}. "
        f"The second takes {start} from the cache, and {start - len(written)} was never written."
    )


@picture
def sweep(test, classes, size=12):
    """Run `test(cls, prompt_len, max_tokens)` at every pair of lengths from 1 to `size`."""
    figure, axes = subplots(8.6, 3.9, 1, len(classes))
    lengths, words = range(1, size + 1), []
    for ax, cls in zip(axes, classes, strict=True):
        grid_axes(ax, size, [str(n) for n in lengths], "tokens generated", "prompt length")
        ax.set_xticks(range(size), lengths)
        failures = 0
        for y, prompt_len in enumerate(lengths):
            for x, max_tokens in enumerate(lengths):
                try:
                    test(cls, prompt_len, max_tokens)
                except AssertionError:
                    failures += 1
                    cell(ax, x, y, "×", "alert")
                else:
                    cell(ax, x, y)
        words.append(f"{cls.__name__} fails {failures} of {size * size}")
        ax.set_title(words[-1], color=ALERT if failures else INK)
    legend(figure, light="passed", alert="failed")
    return figure, f"Test results by prompt length and tokens generated: {'; '.join(words)}."
