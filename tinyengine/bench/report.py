"""Rows of results as a table or a plot."""

from pathlib import Path
from typing import Any

from tinyengine.bench.race import Row

COLUMNS = {  # a row's key -> its heading and format
    "workload": ("workload", "{}"),
    "engine": ("engine", "{}"),
    "tokens_per_s": ("tokens/s", "{:.1f}"),
    "speedup": ("speedup", "{:.2f}"),
    "speedup_range": ("range", "{0[0]:.2f}-{0[1]:.2f}"),
    "first_token_s": ("first s", "{:.2f}"),
    "p99_gap_s": ("gap s", "{:.2f}"),
    "passes": ("passes", "{}"),
    "wasted_share": ("wasted", "{:.0%}"),
    "bandwidth_share": ("bandwidth", "{:.0%}"),
    "limit_share": ("limit", "{:.0%}"),
    "peak_mb": ("peak MB", "{:.0f}"),
    "startup_s": ("start s", "{:.1f}"),
    "hash": ("hash", "{}"),
    "same_share": ("same", "{:.0%}"),
    "measure": ("measure", "{}"),
    "from": ("from", "{:,.1f}"),
    "to": ("to", "{:,.1f}"),
    "ratio": ("ratio", "{:.2f}"),
}
LEGEND = """
speedup: the first engine's tokens/s over this one's. first: median time to the first token.
gap: 99th percentile between deliveries. bandwidth, limit: modelled shares of this machine's best.
same: requests whose tokens equal the first engine's."""


def table(rows: list[Row]) -> str:
    columns = []
    for key, (heading, form) in COLUMNS.items():
        if key in rows[0]:
            cells = [heading, *("-" if r[key] is None else form.format(r[key]) for r in rows)]
            align = str.ljust if isinstance(rows[0][key], str) else str.rjust
            columns.append([align(cell, max(map(len, cells))) for cell in cells])
    lines = ["  ".join(cells) for cells in zip(*columns, strict=True)]
    return "\n".join([*lines, LEGEND] if "speedup" in rows[0] else lines)


def plot(rows: list[Row], file: Path) -> None:
    """One panel of bars for each workload."""
    from matplotlib.figure import Figure

    panels: dict[str, dict[str, float]] = {}
    for row in rows:
        if "engine" in row:
            panels.setdefault(f"{row['workload']}: tokens a second", {})
            panels[f"{row['workload']}: tokens a second"][row["engine"]] = row["tokens_per_s"]
        else:
            panels[row["measure"]] = {"from": row["from"], "to": row["to"]}
    figure = Figure(figsize=(7, 0.3 * len(rows) + 0.8 * len(panels)), layout="constrained")
    all_axes: Any = figure.subplots(len(panels), squeeze=False)[:, 0]
    for axes, (title, values) in zip(all_axes, panels.items(), strict=True):
        colours = ["tab:blue"] + ["silver"] * (len(values) - 1)
        bars = axes.barh(list(values), list(values.values()), color=colours)
        axes.bar_label(bars, fmt="{:,.1f}", padding=3)
        axes.set_title(title, loc="left", fontsize="medium")
        axes.invert_yaxis()
        axes.set_xticks([])
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(file, dpi=150)
