"""One step of a window: the tokens so far, the delta beside a full rebuild, and the KV cache."""

import functools
from dataclasses import dataclass
from typing import Any

from matplotlib.figure import Figure

from tinyengine.attention.metadata import build_metadata
from tinyengine.config import check_number
from tinyengine.protocol import SCRATCH_BLOCK
from tinyengine.trace import Forward, Run, Step
from tinyengine.viz.explorer import Explorer, slider
from tinyengine.viz.figures import MAX_LABELLED, get_snapshot, get_step
from tinyengine.viz.style import ALERT, GREY, INK, Picture, cell, colour, picture

FIELDS = ("input_ids", "positions", "seq_lens", "slot_mapping", "active")
MAX_ROWS = 6
WIDTH = 31.2  # of the drawing, in cells
LEFT = 1.4  # where the cells start, after the request's name


@dataclass(frozen=True)
class Row:
    """One request at one step of a window."""

    name: str
    start: int  # its position when the window began
    block_ids: list[int]
    sampled: list[int | None]  # up to and including this step
    written: list[int]  # the slots that it wrote in those steps
    before: dict[str, int]
    after: dict[str, int]
    rebuilt: dict[str, int] | None  # None once it has ended: a rebuild would leave it out
    status: str  # when the window is over
    stray: str  # what is wrong with this step's write, if anything

    @property
    def wrong(self) -> list[str]:
        expected = self.rebuilt or {"active": False}
        return [field for field, value in expected.items() if self.after[field] != value]


def window_scrubber(run: Run, step: int | None = None, start: int = 1) -> Explorer:
    """Slide through the window `run.steps[step]`, by default the first of the longest."""
    index = _find_window(run, step)

    @functools.cache
    def draw(window_step: int) -> Picture:
        return _draw(run, index, window_step)

    return Explorer(draw, window_step=slider(1, len(run.steps[index].forwards), start))


def window_step(run: Run, number: int, step: int | None = None) -> Picture:
    """One frame of the scrubber. `number` counts the window's steps from 1."""
    return _draw(run, _find_window(run, step), number)


def _find_window(run: Run, step: int | None) -> int:
    def length(candidate: Step) -> int:
        return sum(forward.after is not None for forward in candidate.forwards)

    if step is None:
        step = max(range(len(run.steps)), key=lambda i: length(run.steps[i]), default=0)
    if not length(get_step(run, step)):
        raise ValueError(f"step {step} is not a window: no decode step ran in this process")
    return step


def _rows(run: Run, index: int, number: int) -> list[Row]:
    step, after = run.steps[index], get_snapshot(run, index, "after_update")
    forward = step.forwards[number - 1]
    assert forward.after is not None

    def values(state: Forward, row: int) -> dict[str, int]:
        return {field: getattr(state, field)[row] for field in FIELDS}

    rows = []
    for entry in sorted(step.plan.scheduled, key=lambda entry: entry.request_id)[:MAX_ROWS]:
        row, request = forward.request_ids.index(entry.request_id), after.requests[entry.request_id]
        block_ids = step.after_schedule.requests[entry.request_id].block_ids

        # The rebuild uses only what the scheduler knows, and none of the window's tensors.
        position, rebuilt = entry.num_computed_tokens + number, None
        end = len(request.token_ids) - (request.status != "running")  # the last token is not run
        if position < end:
            fresh = build_metadata([position], [1], [[*block_ids, SCRATCH_BLOCK]], run.block_size)
            rebuilt = {"input_ids": request.token_ids[position], "active": True}
            rebuilt |= {field: int(getattr(fresh, field)) for field in FIELDS[1:3]}
            if position < len(block_ids) * run.block_size:  # else the next plan brings its block
                rebuilt["slot_mapping"] = int(fresh.slot_mapping)
        before = values(forward, row)
        due = position - 1 if position <= end else None
        rows.append(
            Row(
                name=run.names[entry.request_id],
                start=entry.num_computed_tokens,
                block_ids=block_ids,
                sampled=[f.sampled[row] for f in step.forwards[:number] if f.sampled],
                written=[f.slot_mapping[row] for f in step.forwards[:number]],
                before=before,
                after=values(forward.after, row),
                rebuilt=rebuilt,
                status=request.status,
                stray=_find_stray(before, due, block_ids, run.block_size),
            )
        )
    return rows


def _find_stray(before: dict[str, int], due: int | None, block_ids: list[int], size: int) -> str:
    """`due` is the position that the row should have written, or None if it had ended."""
    slot = before["slot_mapping"]
    if due is None:
        if before["active"]:
            return f"ran past its end: wrote slot {slot}"
        return "" if slot // size == SCRATCH_BLOCK else f"frozen, but wrote slot {slot}"
    if due // size >= len(block_ids):
        return f"has no block: wrote slot {slot}"
    own = block_ids[due // size] * size + due % size
    return "" if slot == own else f"wrote slot {slot}, not {own}"


def _describe(row: Row, block_size: int) -> str:
    if row.wrong or row.stray:
        differs = f"differs from the rebuild in {', '.join(row.wrong)}" if row.wrong else ""
        return "; ".join(filter(None, [differs, row.stray and f"stray write ({row.stray})"]))
    if not row.before["active"]:
        return "frozen: writes to scratch"
    if not row.after["active"]:
        return "hits its limit: freezes" if row.status == "length" else "stop token: freezes"
    if row.rebuilt and "slot_mapping" not in row.rebuilt:
        return "its next block is not yet given"
    if row.after["positions"] % block_size == 0:
        return f"block edge: on to block {row.after['slot_mapping'] // block_size}"
    return "next slot, same block"


@picture
def _draw(run: Run, index: int, number: int) -> tuple[Figure, str]:
    num_steps = len(run.steps[index].forwards)
    check_number("number", number, int, 1, num_steps)
    rows = _rows(run, index, number)
    count, total = len(rows), len(run.steps[index].plan.scheduled)
    height = 8.6 + 3.85 * count
    figure = Figure(figsize=(9.6, 0.315 * height))
    ax = figure.add_axes((0, 0, 1, 1), xlim=(-0.6, WIDTH), ylim=(height - 0.9, -0.9))
    ax.axis("off")
    title = f"Step {number} of {num_steps}"
    _text(ax, WIDTH - 0.8, 0, title, size=13, weight="bold", ha="right", color=INK)
    if total > count:
        _text(ax, WIDTH - 0.8, height - 1.5, f"{count} of {total} rows", ha="right")
    _draw_tokens(ax, 0, rows, num_steps)
    _draw_delta(ax, count + 2.6, rows)
    _draw_cache(ax, 2 * count + 5.4, rows, run.block_size)
    words = [
        f"{row.name}: position {row.before['positions']} to {row.after['positions']}, slot "
        f"{row.before['slot_mapping']} to {row.after['slot_mapping']}, "
        f"{_describe(row, run.block_size)}."
        for row in rows
    ]
    return figure, f"{title} in a window, with the delta beside a full rebuild. {' '.join(words)}"


def _text(ax: Any, x: float, y: float, text: object, **options: Any) -> None:
    ax.text(x, y, str(text), **{"va": "center_baseline", "size": 8, "color": GREY} | options)


def _heading(ax: Any, x: float, y: float, text: str) -> None:
    _text(ax, x, y, text, size=10, weight="bold", color=INK)


def _name(ax: Any, y: float, row: Row) -> None:
    cell(ax, 0.2, y, row.name, "solid" if row.before["active"] else "empty", colour(row.name))


def _draw_tokens(ax: Any, top: float, rows: list[Row], num_steps: int) -> None:
    _heading(ax, -0.25, top, "1  Sample a token, and store it on the device")
    width, now = min(1.81, 29 / num_steps), len(rows[0].sampled) - 1
    labelled = num_steps <= MAX_LABELLED
    size = 8.5 if max(token or 0 for row in rows for token in row.sampled) < 1000 else 7
    _text(ax, 0.2, top + 1.1, "step", ha="center")
    for column in range(num_steps):
        x = LEFT + column * width
        if labelled:
            _text(ax, x + (width - 1) / 2, top + 1.1, column + 1, ha="center")
        for y, row in enumerate(rows):
            token = row.sampled[column] if column <= now else None
            kind = "solid" if column == now else "light"
            if token is None:
                kind = "hatched" if column <= now else "empty"
            text = token if labelled and token is not None else ""
            cell(ax, x, top + 2 + y, text, kind, colour(row.name), width, size)
    for y, row in enumerate(rows):
        _name(ax, top + 2 + y, row)


def _draw_delta(ax: Any, top: float, rows: list[Row]) -> None:
    right, wide, narrow = 20.2, 3.5, 2.05
    _heading(ax, -0.25, top, "2  Change the same tensors in place")
    _heading(ax, right - 0.45, top, "A full rebuild, to compare")
    for column, short in enumerate(("input", "position", "length", "slot", "active")):
        _text(ax, LEFT + column * wide + (wide - 1) / 2, top + 1.1, FIELDS[column], ha="center")
        _text(ax, right + column * narrow + (narrow - 1) / 2, top + 1.1, short, ha="center")
    for y, row in enumerate(rows):
        at, base = top + 2 + y, colour(row.name)
        _name(ax, at, row)
        for column, field in enumerate(FIELDS):
            old, new = row.before[field], row.after[field]
            # Adding one is the routine. Anything else is worth a look.
            jumps = field in ("slot_mapping", "active") and new not in (old, old + 1)
            kind = "solid" if jumps else "empty" if old == new else "light"
            kind = "alert" if field in row.wrong else kind
            text = new if old == new else f"{old} → {new}"
            cell(ax, LEFT + column * wide, at, text, kind, base, wide)
            if row.rebuilt:
                kind = "alert" if field in row.wrong else "outline"
                value = row.rebuilt.get(field, "none")
                cell(ax, right + column * narrow, at, value, kind, base, narrow)
        if not row.rebuilt:
            cell(ax, right, at, "ended: would leave the batch", "empty", width=5 * narrow)
        sign = "≠" if row.wrong else "=" if row.rebuilt else ""
        _text(ax, right - 1.15, at, sign, size=13, ha="center", color=ALERT if row.wrong else INK)


def _draw_cache(ax: Any, top: float, rows: list[Row], block_size: int) -> None:
    _heading(ax, -0.25, top, "3  Where the keys and values go: each request's KV cache slots")
    spans = [row.block_ids[row.start // block_size :] for row in rows]  # what the window touches
    gap = 0.45
    width = min(1.1, 19 / max(len(blocks) * (block_size + gap) for blocks in spans))
    pitch, scratch = (block_size + gap) * width, 22
    key = {"light": "written earlier", "solid": "written now", "outline": "next"}
    key["empty"] = "reserved"
    for y, (row, blocks) in enumerate(zip(rows, spans, strict=True)):
        at, base = top + 1.9 + 1.85 * y, colour(row.name)
        _name(ax, at, row)
        written, following = row.before["slot_mapping"], row.after["slot_mapping"]
        centres = {}
        for index, block in enumerate(blocks):
            x = LEFT + index * pitch
            _text(ax, x - 0.45, at - 0.75, f"block {block}" if pitch > 2 else block, size=7)
            for offset in range(block_size):
                slot = block * block_size + offset
                position = (row.start // block_size + index) * block_size + offset
                kind = "light" if position <= row.before["positions"] else "empty"
                if kind == "light" and position >= row.start and slot not in row.written:
                    kind = "alert"  # attention reads it, but the write went somewhere else
                    key["alert"] = "missed or stray"
                kind = "solid" if slot == written else "outline" if slot == following else kind
                kind = "alert" if slot == written and row.stray else kind
                text: object = slot if width >= 0.8 else ""
                cell(ax, x + offset * width, at, text, kind, base, width, 7.5)
                centres[slot] = x + offset * width + (width - 1) / 2
        # A write outside the blocks that are drawn goes in the box after them.
        kind = "empty" if written in centres else "alert" if row.stray else "solid"
        elsewhere = written not in centres and written // block_size != SCRATCH_BLOCK
        text = f"slot {written}" if elsewhere else "scratch"
        cell(ax, scratch, at, text, kind, width=2.2, size=7.5)
        if not elsewhere:
            centres[SCRATCH_BLOCK * block_size] = scratch + 0.6
        if row.stray:
            key["alert"] = "missed or stray"
        if written != following and written in centres and following in centres:
            ends = [(centres[slot], at + 0.42) for slot in (following, written)]
            bend = f"arc3,rad={0.7 / max(1.0, ends[0][0] - ends[1][0])}"
            arrow = {"arrowstyle": "-|>", "color": INK, "connectionstyle": bend}
            ax.annotate("", *ends, arrowprops=arrow | {"shrinkA": 0, "shrinkB": 0})
        note = "differs from the rebuild" if row.wrong else _describe(row, block_size)
        ink = ALERT if row.wrong or row.stray else INK
        _text(ax, scratch + 2, at, row.stray or note, size=8.5, color=ink)
    for index, (kind, label) in enumerate(key.items()):
        x, at = LEFT + 5 * index, top + 1.75 + 1.85 * len(rows)
        cell(ax, x, at, kind=kind)
        _text(ax, x + 0.7, at, label)
