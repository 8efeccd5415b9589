"""Four views of any recorded run. `step` counts plans from 0, as `run.steps` does."""

from itertools import pairwise

from matplotlib.figure import Figure

from tinyengine.config import check_number
from tinyengine.protocol import SCRATCH_BLOCK
from tinyengine.trace import Run, Snapshot, Step
from tinyengine.viz.style import INK, cell, colour, grid_axes, legend, picture, subplots

MOMENTS = ("before_schedule", "after_schedule", "before_update", "after_update")
MAX_LABELLED = 40  # with more columns than this, numbers no longer fit in the cells
MAX_POOL = 256


def get_step(run: Run, step: int) -> Step:
    if not run.steps:
        raise ValueError("this run has no steps: generate inside the `with record(llm)` block")
    return run.steps[check_number("step", step, int, -len(run.steps), len(run.steps) - 1)]


def get_snapshot(run: Run, step: int, moment: str) -> Snapshot:
    if moment not in MOMENTS:
        raise ValueError(f"moment must be one of {', '.join(MOMENTS)}, not {moment!r}")
    snapshot: Snapshot | None = getattr(get_step(run, step), moment)
    if snapshot is None:
        raise ValueError(f"plan {step} was still in flight when the recording ended")
    return snapshot


def _height(rows: int) -> float:
    return min(1.25 + 0.36 * rows, 12)


@picture
def step_grid(run: Run, title: str = "Tokens that each request runs") -> tuple[Figure, str]:
    """Requests down, plans across. A window is one cell, as wide as its steps."""
    get_step(run, 0)
    widths = [step.plan.num_steps for step in run.steps]
    starts = [sum(widths[:index]) for index in range(len(widths))]
    figure, ax = subplots(8.6, _height(len(run.names)))
    grid_axes(ax, sum(widths), list(run.names.values()), "plan (one scheduler call)", "request")
    stride = -(-len(widths) // 24)
    centres = [start + (width - 1) / 2 for start, width in zip(starts, widths, strict=True)]
    ax.set_xticks(centres[::stride], range(0, len(widths), stride))
    any_idle = False
    for step, x, width in zip(run.steps, starts, widths, strict=True):
        entries = {entry.request_id: entry for entry in step.plan.scheduled}
        for y, (request_id, name) in enumerate(run.names.items()):
            request = step.after_schedule.requests.get(request_id)
            if request and (entry := entries.get(request_id)):
                count = request.num_computed_tokens - entry.num_computed_tokens
                count = count if width > 1 else entry.num_scheduled_tokens
                in_prompt = entry.num_computed_tokens < request.num_prompt_tokens
                text = count if sum(widths) <= MAX_LABELLED * width else ""
                used = count if 0 < count < width else width
                cell(ax, x, y, text, "solid" if in_prompt else "light", colour(name), used)
                if used < width:  # it reaches its limit inside the window
                    cell(ax, x + used, y, kind="hatched", width=width - used)
                    any_idle = True
            elif request and request.status in ("waiting", "running"):
                cell(ax, x, y, kind="hatched", width=width)
                any_idle = True
    ax.set_title(title)
    idle = {"hatched": "waiting, or frozen"} if any_idle else {}
    legend(figure, solid="prompt tokens", light="its own output, fed back", **idle)
    first = run.steps[0].plan.scheduled
    shares = ", ".join(f"{e.num_scheduled_tokens} of {run.names[e.request_id]}" for e in first)
    size = f"{len(run.names)} requests by {len(widths)} plans"
    return figure, f"{title}: a grid of {size}. Plan 0 runs tokens: {shares}."


@picture
def token_tape(run: Run, step: int, moment: str = "after_schedule") -> tuple[Figure, str]:
    """Each request's tokens, and where `num_computed_tokens` stands among them."""
    requests = get_snapshot(run, step, moment).requests
    last = run.steps[-1].after_update or run.steps[-1].after_schedule
    lengths = [len(request.token_ids) for request in last.requests.values()]
    columns = max(lengths + [request.num_computed_tokens for request in requests.values()])
    figure, ax = subplots(8.6, _height(len(requests)))
    grid_axes(ax, columns, [run.names[i] for i in requests], "position", "request")

    # A request's oldest plan in flight starts where its finished work ends.
    event = (moment.partition("_")[2], step % len(run.steps))
    past = run.events[: run.events.index(event) + moment.startswith("after")]
    in_flight = [i for kind, i in past if kind == "schedule" and ("update", i) not in past]
    entries = [entry for i in reversed(in_flight) for entry in run.steps[i].plan.scheduled]
    finished = {entry.request_id: entry.num_computed_tokens for entry in entries}

    words = []
    for y, (request_id, request) in enumerate(requests.items()):
        name, tokens = run.names[request_id], request.token_ids
        live, counter = request.status in ("waiting", "running"), request.num_computed_tokens
        done = finished.get(request_id, counter) if live else len(tokens)
        for x in range(max(len(tokens), counter)):
            kind = "light" if x < done else "solid" if x < counter else "outline"
            text = (tokens[x] if x < len(tokens) else "?") if columns <= MAX_LABELLED else ""
            cell(ax, x, y, text, kind, colour(name), size=7.5)
        if live:
            ax.plot([counter - 0.5] * 2, [y - 0.46, y + 0.46], color=INK, linewidth=2.5)
        words.append(f"{name} {counter} of {len(tokens)}" if live else f"{name} has ended")
    title = f"Plan {step}, {moment.replace('_', ' ')}"
    ax.set_title(f"{title}: the bar is num_computed_tokens")
    legend(figure, light="computed", solid="in flight", outline="not yet scheduled")
    return (
        figure,
        f"{title}: a tape of tokens per request. Counted as computed: {', '.join(words)}.",
    )


@picture
def pool_map(run: Run, step: int, moment: str = "after_schedule") -> tuple[Figure, str]:
    """Who holds each block. "B2" is the block at index 2 of B's block table."""
    snapshot = get_snapshot(run, step, moment)
    owners: dict[int, list[tuple[str, int]]] = {}
    for request_id, request in snapshot.requests.items():
        for index, block in enumerate(request.block_ids):
            owners.setdefault(block, []).append((run.names[request_id], index))
    shown = min(run.num_blocks, MAX_POOL) + 1
    columns = min(shown, 10 if shown <= 60 else 20)
    rows = [str(start) for start in range(0, shown, columns)]
    figure, ax = subplots(8.6, _height(len(rows)))
    grid_axes(ax, columns, rows, "block id = row + column", "row")
    for block in range(shown):
        y, x = divmod(block, columns)
        if block == SCRATCH_BLOCK:
            cell(ax, x, y, "scratch", "empty", size=7.5 if columns <= 10 else 5)
        elif held := owners.get(block):
            text = " ".join(f"{name}{index}" for name, index in held)
            text = text if len(held) <= 3 else f"×{len(held)}"
            cell(ax, x, y, text, "solid" if len(held) > 1 else "light", colour(held[0][0]))
        else:
            cell(ax, x, y, kind="hatched" if block in snapshot.cached_blocks else "empty")
    title = f"Plan {step}: {len(owners)} of {run.num_blocks} blocks are held"
    ax.set_title(title + (f" (the first {MAX_POOL} are shown)" if shown <= run.num_blocks else ""))
    legend(figure, light="held", solid="shared", hatched="free, still cached", empty="free")
    tables = [f"{run.names[i]} {r.block_ids}" for i, r in snapshot.requests.items() if r.block_ids]
    return figure, f"A map of the pool. {title}. Block tables: {', '.join(tables) or 'none'}."


@picture
def flat_batch(run: Run, step: int, token: int | None = None) -> tuple[Figure, str]:
    """The tensors of a step's first forward pass. `token` picks out one index of the batch."""
    if not get_step(run, step).forwards:
        raise ValueError(f"plan {step} has no metadata: no forward pass ran in this process")
    forward = run.steps[step].forwards[0]
    count = len(forward.input_ids)
    if token is not None:
        check_number("token", token, int, 0, count - 1)
    per_token = {
        "input_ids": forward.input_ids,
        "positions": forward.positions,
        "block": [slot // run.block_size for slot in forward.slot_mapping],
        "slot_mapping": forward.slot_mapping,
    }
    rows = ["request", *per_token, "seq_lens"]
    figure, ax = subplots(8.6, 2.9)
    grid_axes(ax, count, rows, "index in the flat batch (the lines are query_start_loc)")
    for row, (start, end) in enumerate(pairwise(forward.query_start_loc)):
        name = run.names[forward.request_ids[row]]
        cell(ax, start, 0, name, "solid", colour(name), end - start)
        cell(ax, start, len(rows) - 1, forward.seq_lens[row], "outline", colour(name), end - start)
        for y, values in enumerate(per_token.values(), start=1):
            for x in range(start, end):
                text = values[x] if count <= MAX_LABELLED else ""
                cell(ax, x, y, text, "solid" if x == token else "light", colour(name))
    for edge in forward.query_start_loc:
        ax.axvline(edge - 0.5, color=INK, linewidth=1)
    title = f"Plan {step}: {count} tokens, query_start_loc = {forward.query_start_loc}"
    if token is not None:
        title = f"Token {token}: " + ", ".join(f"{k} {v[token]}" for k, v in per_token.items())
    ax.set_title(title)
    words = [f"{key} {values[:MAX_LABELLED]}" for key, values in per_token.items()]
    return figure, f"A flat batch. {title}. It begins: {'; '.join(words)}."
