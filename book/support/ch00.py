"""Figures for the tour."""

from tinyengine.viz import picture
from tinyengine.viz.style import GREY, INK, cell, subplots


@picture
def calls(counts):
    """`counts` maps a label to an engine's `Stats`."""
    fields = ("forward_passes", "scheduler_calls", "readbacks")
    figure, axes = subplots(8.6, 1.7, 1, 3, sharex=True, sharey=True)
    words = []
    for ax, field in zip(axes, fields, strict=True):
        values = [getattr(stats, field) for stats in counts.values()]
        ax.bar_label(ax.barh(list(counts), values, 0.6, color=[GREY, INK]), padding=3)
        ax.set(title=field.replace("_", " ").capitalize(), xlabel="count")
        ax.margins(x=0.15)
        words.append(f"{field.replace('_', ' ')} {' against '.join(map(str, values))}")
    axes[0].invert_yaxis()
    return figure, f"Bars for {' and '.join(counts)}: {', '.join(words)}."


@picture
def book_map():
    parts = {
        "Scheduler: lists and integers": (
            0,
            [
                "1  a budget of tokens",
                "2  owns every token",
                "3  one counter",
                "4  a pool of blocks",
            ],
        ),
        "Runner: tensors": (
            13,
            ["5  attention metadata", "6  the host's cost", "7  the mega-step", "9  GPU kernels"],
        ),
    }
    figure, ax = subplots(8.6, 3.0)
    ax.set(xlim=(-0.6, 19.6), ylim=(6.9, -0.6))
    ax.axis("off")
    for title, (x, chapters) in parts.items():
        cell(ax, x, 0, title, "solid", INK, 7, 9.5)
        for y, chapter in enumerate(chapters, start=1):
            cell(ax, x, y, width=7)
            ax.text(x, y, chapter, va="center_baseline")
    for y, start, end, label, detail in (
        (1.2, 6.7, 12.3, "a plan", "who runs which tokens"),
        (3.4, 12.3, 6.7, "its output", "the sampled tokens"),
    ):
        ax.annotate("", (end, y), (start, y), arrowprops={"arrowstyle": "-|>", "color": INK})
        ax.text(9.5, y - 0.25, label, ha="center", weight="bold")
        ax.text(9.5, y + 0.6, detail, ha="center", color=GREY)
    cell(
        ax,
        0,
        5.3,
        "8  Are the tokens right? If not, which slot is wrong?",
        "outline",
        GREY,
        20,
        9.5,
    )
    cell(ax, 0, 6.3, "10  The same parts in vLLM's source", "outline", GREY, 20, 9.5)
    return figure, (
        "A map of the book. The scheduler (chapters 1 to 4) sends a plan to the runner (chapters "
        "5, 6, 7 and 9), which returns sampled tokens. Chapters 8 and 10 span both."
    )
