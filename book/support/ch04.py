"""Figures and checkers for chapter 4, and the design that paging replaced."""

import itertools
import sys

from support.example import PROMPTS, reference_tokens, toy_llm
from support.exercises import Mismatch, exercise, expect
from tinyengine import SamplingParams
from tinyengine.scheduler.block_pool import BlockPool
from tinyengine.scheduler.scheduler import Scheduler
from tinyengine.viz import picture
from tinyengine.viz.style import GREY, INK, cell, colour, grid_axes, legend, subplots


class ContiguousPool(BlockPool):
    """Each request gets the first free stretch that could hold it at its longest."""

    def admit(self, request):
        length = self.num_missing(request, request.max_len)
        for start in sorted(self.free):
            if all(block in self.free for block in range(start, start + length)):
                for block in reversed(range(start, start + length)):
                    self.free.move_to_end(block, last=False)
                return self.grow(request, request.max_len)
        return False


class ContiguousScheduler(Scheduler):
    def reset(self):
        super().reset()
        self.pool = ContiguousPool(self.num_blocks, self.config.block_size, False)


class PoolBase:
    """What the engine's statistics and its trace ask of a pool. Nothing here allocates."""

    @property
    def num_free(self):
        return len(self.free)

    @property
    def hash_by_block(self):
        return {block: key for key, block in getattr(self, "cached", {}).items()}

    def cache_full_blocks(self, request, num_written):
        """A pool that shares nothing has nothing to publish."""


def _slots(run, step):
    """For each slot that is held once a step is planned: its holders, and its position in them."""
    slots = {}
    for request_id, request in run.steps[step].after_schedule.requests.items():
        for position in range(len(request.block_ids) * run.block_size):
            index, offset = divmod(position, run.block_size)
            slot = request.block_ids[index] * run.block_size + offset
            slots.setdefault(slot, []).append((request_id, position))
    return slots


@picture
def memory(run, title, columns=36):
    """Every slot of the pool at every step. `columns` keeps two runs on the same scale."""
    size, total = run.block_size, run.num_blocks * run.block_size
    figure, ax = subplots(8.6, 4.3)
    ax.set(xlim=(-0.6, columns - 0.4), ylim=(total - 0.4, -0.6), xlabel="step")
    ax.set_xticks(range(0, columns, 2))
    if size == 1:
        ax.set(ylabel="slot", yticks=range(0, total, 4))
    else:
        ax.set_yticks([b * size + (size - 1) / 2 for b in range(run.num_blocks)])
        ax.set(ylabel=f"block of {size} slots", yticklabels=range(1, run.num_blocks + 1))
        ax.hlines(
            [y - 0.5 for y in range(0, total + 1, size)], -0.5, len(run.steps) - 0.5, INK, lw=0.7
        )
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)
    held = used = 0
    stays = {}  # (request, first slot of a stretch or block) -> the steps at which it is held
    for x, step in enumerate(run.steps):
        slots = _slots(run, x)
        for y in range(total):
            if y + size not in slots:
                cell(ax, x, y, kind="empty")
                continue
            request_id, position = slots[y + size][0]
            written = position < step.after_schedule.requests[request_id].num_computed_tokens
            name = run.names[request_id]
            cell(ax, x, y, kind="solid" if written else "light", base=colour(name))
            held, used = held + 1, used + written
            if position == 0 or (size > 1 and position % size == 0):
                stays.setdefault((name, y), []).append(x)
    for (name, y), steps in stays.items():
        box = {"boxstyle": "round,pad=0.15", "facecolor": "white", "edgecolor": INK, "lw": 0.6}
        x = (steps[0] + steps[-1]) / 2
        ax.text(x, y + 1.5, name, ha="center", va="center", weight="bold", size=8.5, bbox=box)
    summary = f"{len(run.steps)} steps, and {1 - used / held:.0%} of what is held is empty"
    ax.set_title(f"{title}: {summary}")
    legend(figure, solid="holds a key and value", light="held, but empty", empty="free")
    return figure, f"{title}. The pool's {total} slots at each step, by request: {summary}."


def _draw_requests(ax, run, requests):
    size = run.block_size
    columns = max(24, *(len(request.block_ids) * size for request in requests.values()))
    rows = [label for request_id in requests for label in ("", run.names[request_id])]
    grid_axes(ax, columns, rows, "position", "request")
    ax.set_xticks(range(0, columns, size))
    for row, (request_id, request) in enumerate(requests.items()):
        base, y = colour(run.names[request_id]), 2 * row + 1
        for index, block in enumerate(request.block_ids):
            left, right = index * size - 0.42, (index + 1) * size - 0.58
            ax.plot([left, left, right, right], [y - 0.5, y - 0.62, y - 0.62, y - 0.5], INK, lw=0.9)
            ax.text(
                (left + right) / 2, y - 0.68, f"block {block}", ha="center", va="bottom", size=8
            )
        if not request.block_ids:
            ax.text(-0.4, y - 0.68, "waiting, with no blocks", va="bottom", size=8, style="italic")
        for x in range(max(len(request.token_ids), len(request.block_ids) * size)):
            token = request.token_ids[x] if x < len(request.token_ids) else ""
            cell(
                ax,
                x,
                y,
                token,
                "light" if token != "" and request.block_ids else "outline",
                base,
                size=7.5,
            )


def _draw_pool(ax, run, step):
    size, snapshot, slots = run.block_size, run.steps[step].after_schedule, _slots(run, step)
    grid_axes(ax, run.num_blocks + 1, ["", *map(str, range(size))], "block id", "offset in block")
    ax.text(0, (size + 1) / 2, "set aside", ha="center", va="center", rotation=90, color=GREY)
    for block in range(1, run.num_blocks + 1):
        names = [run.names[request_id] for request_id, _ in slots.get(block * size, [])]
        ax.text(block, 0.1, "+".join(names), ha="center", va="center", weight="bold", size=8.5)
        for offset in range(size):
            if not names:
                kind = "hatched" if block in snapshot.cached_blocks else "empty"
                cell(ax, block, offset + 1, kind=kind)
                continue
            request_id, position = slots[block * size + offset][0]
            tokens = snapshot.requests[request_id].token_ids
            if position >= len(tokens):
                cell(ax, block, offset + 1, kind="outline", base=colour(names[0]))
            elif len(names) > 1:
                cell(ax, block, offset + 1, tokens[position], "solid", size=7.5)
            else:
                cell(ax, block, offset + 1, tokens[position], "light", colour(names[0]), size=7.5)


@picture
def tables(run, step, note=""):
    """The same tokens twice: in each request's order, and where their keys and values lie."""
    snapshot = run.steps[step].after_schedule
    live = {i: r for i, r in snapshot.requests.items() if r.status in ("running", "waiting")}
    heights = [0.52 * len(live), 1.3]
    figure, (top, bottom) = subplots(8.6, sum(heights) + 1.9, 2, 1, height_ratios=heights)
    _draw_requests(top, run, live)
    _draw_pool(bottom, run, step)
    held = run.num_blocks - len(snapshot.free_blocks)
    top.set_title(f"Step {step}{note}: what each request sees")
    bottom.set_title(f"The pool: {held} of {run.num_blocks} blocks are held")
    labels = {
        "light": "in the cache after this step",
        "outline": "not in the cache",
        "empty": "free",
    }
    if any(len(holders) > 1 for holders in _slots(run, step).values()):
        labels["solid"] = "shared"
    if set(snapshot.cached_blocks) & set(snapshot.free_blocks):
        labels["hatched"] = "free, still cached"
    legend(figure, **labels)
    words = ", ".join(f"{run.names[i]} {request.block_ids}" for i, request in live.items())
    return figure, f"Step {step}{note}: requests above, the pool below. Block tables: {words}."


@exercise(hint="16 GiB holds 131,072 tokens. A request cannot hold part of a block.")
def check_requests_that_fit(answer):
    contiguous, paged = answer
    slots = 16 * 2**30 // (128 * 2**10)
    expect(contiguous, slots // 4096, "The contiguous count", reveal=False)
    expect(paged, slots // 16 // len(range(0, 500, 16)), "The paged count", reveal=False)
    return f"The same memory serves {paged // contiguous} times as many requests."


class CountedTokens(list):
    """A list that counts the tokens in the slices taken from it."""

    num_read = 0

    def __getitem__(self, index):
        found = super().__getitem__(index)
        self.num_read += len(found) if isinstance(index, slice) else 1
        return found


@exercise(hint="Hash each block's tokens together with the hash of the block before it.")
def check_block_hashes(block_hashes):
    lists = [
        [1, 2, 3, 4, 5, 6, 7, 8, 9],
        [1, 2, 3, 4, 5, 6, 7, 8, 50, 51, 52, 53],
        [9, 2, 3, 4, 5, 6, 7, 8, 50, 51, 52, 53],
        [5, 6, 7, 8, 1, 2, 3, 4],
        [1, 23, 4, 5],
        [12, 3, 4, 5],
        [49151, 300, 2, 1],
        [1, 2, 3],
    ]
    found = []
    for tokens in lists:
        hashes = block_hashes(list(tokens), 4)
        expect(len(hashes), len(tokens) // 4, f"The number of hashes for {tokens}")
        found += [(tokens[: 4 * (index + 1)], value) for index, value in enumerate(hashes)]
    for (one, first), (other, second) in itertools.combinations(found, 2):
        if (one == other) != (first == second):
            verb = "the same hash" if first == second else "different hashes"
            raise Mismatch(f"The last blocks of {one} and {other} get {verb}")
    long = CountedTokens(range(1000))
    last = block_hashes(long, 4)[-1]
    if not isinstance(last, int | str | bytes) or sys.getsizeof(last) > 256:
        raise Mismatch("A hash should be a short number, string or bytes, however long the prefix")
    if long.num_read > 4 * len(long):
        raise Mismatch(f"The hashes are right, but 1,000 tokens took {long.num_read:,} reads")
    return "Two blocks got the same hash exactly when everything up to their ends was the same."


@exercise(hint="Try a request that ends with exactly 12 tokens. Which of them have a key?")
def check_blocks_to_publish(blocks_to_publish):
    class PublishAtTheEnd(BlockPool):
        def cache_full_blocks(self, request, num_written):
            pass

        def release(self, request):
            count = min(blocks_to_publish(request, 4), len(request.block_ids))
            super().cache_full_blocks(request, 4 * count)
            super().release(request)

    llm = toy_llm(enable_prefix_caching=True)
    prompt, params = PROMPTS[0], SamplingParams(max_tokens=8)
    for length in (9, 10, 11, 12):
        llm.engine.scheduler.pool = PublishAtTheEnd(19, 4, True)
        llm.engine.runner.kv_cache.zero_()
        reply = llm.generate(prompt, max_tokens=length - len(prompt), use_tqdm=False)
        next_turn, before = prompt + reply.token_ids + [7], llm.stats.cached_tokens
        got = llm.generate(next_turn, params, use_tqdm=False).token_ids
        reused, wanted = llm.stats.cached_tokens - before, reference_tokens([next_turn], params)[0]
        case = f"After a turn of {length} tokens, the next one reuses {reused}"
        if got != wanted:
            raise Mismatch(f"{case} and gives {got}, where transformers gives {wanted}")
        if reused != 8:
            raise Mismatch(f"{case}, and should reuse 8")
    return "Every next turn reused all that it safely could, and got transformers' tokens."
