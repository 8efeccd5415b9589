"""Figures and checkers for chapter 5."""

from itertools import pairwise

import torch
from matplotlib.patches import ConnectionPatch

from support.exercises import Mismatch, exercise, expect
from tinyengine.attention.metadata import build_metadata
from tinyengine.viz import picture
from tinyengine.viz.style import GREY, INK, cell, colour, grid_axes, legend, subplots


def _rows(run, forward):
    """The row, and the request's letter, of each token of a flat batch."""
    spans = enumerate(pairwise(forward.query_start_loc))
    return [(row, run.names[forward.request_ids[row]]) for row, span in spans for _ in range(*span)]


@picture
def one_mask(run):
    """What one causal mask lets through in a run's first flat batch."""
    forward = run.steps[0].forwards[0]
    names = [name for _, name in _rows(run, forward)]
    labels = [f"{name}{at}" for name, at in zip(names, forward.positions, strict=True)]
    figure, ax = subplots(6.4, 4.6)
    grid_axes(ax, len(names), labels, "key (request and position)", "query")
    ax.set_xticks(range(len(names)), labels, color=INK)
    ax.tick_params(labelsize=8)
    pairs = [(x, y) for y in range(len(names)) for x in range(y + 1)]
    for x, y in pairs:
        own = names[x] == names[y]
        cell(ax, x, y, "" if own else "×", "solid" if own else "alert", colour(names[y]))
    wrong = sum(names[x] != names[y] for x, y in pairs)
    summary = f"{wrong} of the {len(pairs)} visible pairs cross between requests"
    ax.set_title(f"One causal mask: {summary}", size=10)
    legend(figure, solid="its own request's key", alert="another request's key")
    return figure, f"A triangular mask over a flat batch of {len(names)} tokens: {summary}."


@picture
def follow(run, step, token):
    """One token's way from the flat batch, through its request's table, into the pool."""
    forward, size = run.steps[step].forwards[0], run.block_size
    rows = _rows(run, forward)
    token = min(token, len(rows) - 1)
    (row, name), position, slot = rows[token], forward.positions[token], forward.slot_mapping[token]
    table, (index, offset) = forward.block_table[row], divmod(position, size)
    block, base = table[index], colour(name)
    figure, (batch, own, pool) = subplots(8.6, 4.8, 3, 1, height_ratios=[1, 2, 4])

    grid_axes(batch, 12, ["flat batch"], "")
    batch.annotate(
        "index", (0, 0), (-4, -4), "axes fraction", "offset points", ha="right", va="top"
    )
    batch.set_xticks(range(len(rows)))
    for x, (_, letter) in enumerate(rows):
        kind = "solid" if x == token else "light"
        cell(batch, x, 0, f"{letter}{forward.positions[x]}", kind, colour(letter))

    grid_axes(own, 24, ["position", "block"], "")
    own.set_xticks([])
    for x in range(forward.seq_lens[row]):
        cell(
            own, x, 0, x, "solid" if x == position else "light" if x < position else "outline", base
        )
    for entry, x in enumerate(range(0, forward.seq_lens[row], size)):
        cell(own, x, 1, table[entry], "solid" if entry == index else "empty", base, size)

    grid_axes(pool, 13, [str(y) for y in range(size)], "block id", "offset in block")
    held = {}
    for r, request_id in enumerate(forward.request_ids):
        for at in range(forward.seq_lens[r]):
            held[forward.block_table[r][at // size], at % size] = run.names[request_id], at
    for x in range(1, 13):
        for y in range(size):
            if (x, y) not in held:
                cell(pool, x, y, kind="empty")
                continue
            letter, at = held[x, y]
            kind = "outline" if letter != name or at > position else "light"
            kind = "solid" if x * size + y == slot else kind
            cell(pool, x, y, f"{letter}{at}", kind, colour(letter))
    pool.text(0, (size - 1) / 2, "set aside", rotation=90, ha="center", va="center", color=GREY)
    address = f"{block} × {size} + {offset} = {slot}"
    batch.set_title(
        f"Step {step}: index {token} → position {position} of {name} → table entry {index} → "
        f"block {block} → slot {address}"
    )
    figure.get_layout_engine().set(hspace=0.14)
    for start, end, above, below in (
        ((token + 0.3, 0.42), (position, -0.42), batch, own),
        ((index * size + 1.5, 1.42), (block, -0.45), own, pool),
    ):
        style = {"arrowstyle": "-|>", "color": INK, "linewidth": 1.1, "in_layout": False}
        figure.add_artist(ConnectionPatch(start, end, above.transData, below.transData, **style))
    legend(figure, solid="written, then read", light="read", outline="hidden from this token")
    return figure, (
        f"Step {step}: index {token} of the flat batch is position {position} of {name}, which is "
        f"in block {block}, at slot {address}. It reads {position + 1} slots, all of them {name}'s."
    )


@picture
def pages(names, metadata, indptr, indices, last_page_len):
    """The padded block table beside its compressed form."""
    table = metadata.block_table.tolist()
    figure, (left, right) = subplots(8.6, 2.5, 1, 2, width_ratios=[3, 6])
    rows = [
        f"{name}, seq_len {n}" for name, n in zip(names, metadata.seq_lens.tolist(), strict=True)
    ]
    grid_axes(left, len(table[0]), rows, "entry")
    grid_axes(right, len(indices), ["request", "indices", "last_page_len"], "the lines are indptr")
    for y, (name, (start, end)) in enumerate(zip(names, pairwise(indptr), strict=True)):
        for x, block in enumerate(table[y]):
            cell(left, x, y, block, "light" if x < end - start else "hatched", colour(name))
        cell(right, start, 0, name, "solid", colour(name), end - start)
        for x in range(start, end):
            cell(right, x, 1, indices[x], "light", colour(name))
        cell(right, end - 1, 2, last_page_len[y], "outline", colour(name))
    right.vlines([x - 0.5 for x in indptr], -0.55, 2.55, INK, linewidth=1)
    right.set_xticks([x - 0.5 for x in indptr], indptr)
    left.set_title("block_table")
    right.set_title("The same blocks, compressed")
    legend(figure, light="a block in use", hatched="must not be read")
    return figure, (
        f"The block table {table} beside its compressed form: indptr {indptr}, indices {indices}, "
        f"last_page_len {last_page_len}."
    )


@exercise(hint="The chunk starts at position 6. Which entry of the table holds position 8?")
def check_by_hand(answer):
    wanted = build_metadata([4, 6], [1, 3], [[3, 6, 0], [9, 5, 2]], block_size=4)
    for field in ("query_start_loc", "positions", "seq_lens", "slot_mapping"):
        expect(answer[field], getattr(wanted, field), field, reveal=False)
    return "The chunk's slots jump from 23 back to 8."


@exercise(hint="The token at position p reads the slots of its own request's positions 0 to p.")
def check_pool_mask(pool_mask):
    for case, computed, counts, table, size in (
        ("three decodes", [7, 4, 0], [1, 1, 1], [[1, 2], [3, 7], [5, 0]], 4),
        ("a decode and a chunk", [4, 6], [1, 3], [[3, 6, 0], [9, 5, 2]], 4),
        ("a shared prefix", [3, 3], [2, 4], [[4, 1, 8], [4, 7, 2]], 3),
    ):
        got = pool_mask(build_metadata(computed, counts, table, size), 40)
        expect(list(got.shape), [sum(counts), 40], f"For {case}, the shape")
        rows = iter(got)
        for start, count, blocks in zip(computed, counts, table, strict=True):
            slots = [block * size + offset for block in blocks for offset in range(size)]
            for position in range(start, start + count):
                seen, wanted = (
                    next(rows).nonzero().flatten().tolist(),
                    sorted(slots[: position + 1]),
                )
                if seen != wanted:
                    raise Mismatch(
                        f"For {case}, position {position} of the request with table {blocks} "
                        f"reads slots {seen}, and should read {wanted}"
                    )
    return "It is right, and it costs T × slots: every query pays for the whole pool."


@exercise(hint="A masked slot gets a weight of exactly 0. What is 0 times NaN?")
def check_decode_all(decode_all):
    random = {"generator": torch.Generator().manual_seed(0), "dtype": torch.float64}
    table, seq_lens = torch.tensor([[1, 2, 8], [3, 7, 0], [4, 0, 0]]), torch.tensor([9, 6, 4])
    query = torch.randn(3, 16, **random)
    for leftover in (0.0, 1e6, torch.nan, torch.inf):
        keys, values = torch.full((2, 9, 4, 16), leftover, dtype=torch.float64)
        wanted = []
        for row, length in enumerate(seq_lens.tolist()):
            k, v = torch.randn(2, length, 16, **random)
            where = table[row, torch.arange(length) // 4], torch.arange(length) % 4
            keys[where], values[where] = k, v
            wanted.append((k @ query[row] / 4).softmax(dim=0) @ v)
        before = torch.stack([keys, values])
        got = decode_all(query, keys, values, table, seq_lens)
        if not torch.allclose(torch.stack([keys, values]), before, equal_nan=True):
            raise Mismatch("It changed the cache, which it should only read")
        if not torch.allclose(got, torch.stack(wanted)):
            raise Mismatch(f"The result is wrong when the unwritten slots hold {leftover}")
    return "Nothing that an unwritten slot holds can reach the result."
