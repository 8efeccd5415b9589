"""Figures and checkers for chapter 9, and a way to run its kernels where there is no Triton."""

import inspect
import itertools
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from types import FunctionType, SimpleNamespace

import numpy as np
import torch
from torch.torch_version import TorchVersion

from support.ch06 import what_ran
from support.example import reference_tokens, run_example, toy_llm
from support.exercises import Mismatch, exercise, expect
from tinyengine.viz import picture
from tinyengine.viz.style import GREY, INK, cell, colour, grid_axes, legend, subplots

BOOK = Path(__file__).resolve().parents[1]


class Pointer:
    """Addresses within one of a kernel's tensor arguments."""

    def __init__(self, name, memory, offsets=0):
        self.name, self.memory, self.offsets = name, memory, offsets

    def __add__(self, offsets):
        return Pointer(self.name, self.memory, self.offsets + offsets)

    def select(self, mask):
        offsets, mask = np.broadcast_arrays(self.offsets, mask)
        if ((offsets < 0) | (offsets >= len(self.memory)))[mask].any():
            raise IndexError(f"the kernel reaches outside {self.name}")
        return offsets, mask


class StandIn:
    """The few words of `triton.language` that the chapter uses, in NumPy, for one program.

    It also notes every load, which is how the explorer knows what a program reads.
    """

    constexpr, float32 = int, np.float32
    arange, zeros, where, exp, maximum, sum, max = map(
        staticmethod, (np.arange, np.zeros, np.where, np.exp, np.maximum, np.sum, np.max)
    )

    def __init__(self, program):
        self.program, self.loads = program, []

    def program_id(self, axis):
        return self.program[axis]

    def load(self, pointer, mask=True, other=0):
        offsets, mask = pointer.select(mask)
        self.loads.append((pointer.name, offsets, mask))
        return np.where(mask, pointer.memory[np.where(mask, offsets, 0)], other)[()]

    def store(self, pointer, value, mask=True):
        offsets, mask = pointer.select(mask)
        pointer.memory[offsets[mask]] = np.broadcast_to(value, mask.shape)[mask]


def run_program(fn, program, *args, **constants):
    """Run one program of a kernel's Python function on the stand-in. Returns its loads."""
    language = StandIn(program)
    arguments = inspect.signature(fn).bind(*args, **constants).arguments
    for name, value in arguments.items():
        if torch.is_tensor(value):
            arguments[name] = Pointer(name, value.view(-1).numpy())
    FunctionType(fn.__code__, fn.__globals__ | {"tl": language})(**arguments)
    return language.loads


class StandInKernel:
    def __init__(self, fn):
        self.fn = fn

    def __getitem__(self, grid):
        def launch(*args, **constants):
            for program in itertools.product(*map(range, grid)):
                run_program(self.fn, program, *args, **constants)

        return launch


try:
    import triton
    import triton.language as tl

    too_old = TorchVersion(triton.__version__) < "3.7" and TorchVersion(np.__version__) >= "2.4"
    NO_TRITON = "needs Triton 3.7 or later" if too_old else None
except ImportError:
    NO_TRITON = "Triton is not installed"
if NO_TRITON:
    triton, tl = SimpleNamespace(jit=StandInKernel), StandIn


def dense_attention(query, keys, values):
    """query [heads, dim] over keys and values [K, kv_heads, dim], with no paging and no tiles."""
    k, v = (x.repeat_interleave(len(query) // x.shape[1], dim=1) for x in (keys, values))
    weights = (torch.einsum("hd,khd->hk", query, k) / query.shape[1] ** 0.5).softmax(dim=-1)
    return torch.einsum("hk,khd->hd", weights, v)


def paged_case(tables, lengths):
    """Random queries and caches with the toy's shapes, and the right answer.

    Every slot that no request has written holds NaN.
    """
    random = {"generator": torch.Generator().manual_seed(0)}
    query = torch.randn(len(lengths), 4, 16, **random)
    caches, wanted = torch.full((2, 20 * 4, 2, 16), torch.nan), []
    for q, blocks, length in zip(query, tables, lengths, strict=True):
        written = torch.randn(2, length, 2, 16, **random)
        caches[:, [blocks[p // 4] * 4 + p % 4 for p in range(length)]] = written
        wanted.append(dense_attention(q, *written))
    return query, caches[0], caches[1], torch.stack(wanted)


# Triton's interpreter is on or off for a whole process, so these two scripts get their own.
COMPILE = """
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

constants = dict(HEADS=4, KV_HEADS=2, DIM=16, BLOCK=4)
types = ["*fp32"] * 4 + ["*i64", "i32", "*i64"] + ["constexpr"] * 4
source = ASTSource(decode_kernel, dict(zip(decode_kernel.arg_names, types)), constants)
assert triton.compile(source, target=GPUTarget("cuda", 80, 32)).asm["cubin"]
"""
LAUNCH = """
from support import ch09

ch09.check_kernels(decode_kernel, "cuda", "cuda")
"""


def run_apart(kernel, script):
    """Run `script` in a new Python, after the source of the reader's kernel."""
    source = f"import triton\nimport triton.language as tl\n\n{inspect.getsource(kernel.fn)}"
    env = os.environ | {"TRITON_INTERPRET": "0"}
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(BOOK), env.get("PYTHONPATH")]))
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "kernel.py"
        file.write_text(f"{source}\n{script}", encoding="utf-8")
        done = subprocess.run([sys.executable, file], env=env, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr)


def check_kernels(kernel, device, graph_mode):
    """The reader's kernel against dense attention, and the engine's against transformers."""
    tables, lengths = [[1, 2, 8], [3, 7, 0], [4, 5, 6]], [9, 6, 12]
    *inputs, wanted = paged_case(tables, lengths)
    inputs = [x.to(device) for x in (*inputs, torch.tensor(tables))]
    out, lengths = torch.empty_like(inputs[0]), torch.tensor(lengths, device=device)
    kernel[3, 4](out, *inputs, 3, lengths, HEADS=4, KV_HEADS=2, DIM=16, BLOCK=4)
    torch.testing.assert_close(out.cpu(), wanted)
    options = {"dtype": "float32", "attention_backend": "triton", "mega_step_size": 16}
    with toy_llm(device=device, graph_mode=graph_mode, **options) as llm:
        expect(run_example(llm)[0], reference_tokens(), "outputs")


def run_what_we_can(kernel):
    """Make each check that this machine allows, and raise if one fails."""
    no_gpu = NO_TRITON or (None if torch.cuda.is_available() else "no CUDA device")
    if not NO_TRITON:
        check_kernels(kernel, "cpu", "replay")
        run_apart(kernel, COMPILE)
    if not no_gpu:
        run_apart(kernel, LAUNCH)
    return what_ran(
        {
            "Your kernel, in Triton's own interpreter": NO_TRITON,
            "The engine's kernels, interpreted and replayed": NO_TRITON,
            "Your kernel, compiled for an A100 but not launched": NO_TRITON,
            "Your kernel, on a GPU": no_gpu,
            "The engine's kernels in a CUDA graph, on a GPU": no_gpu,
        }
    )


@picture
def stale_tokens(outputs):
    figure, ax = subplots(8.6, 3.0)
    rows = [label for name in "ABC" for label in (f"{name} should be", f"{name} replayed")]
    grid_axes(ax, 17, rows, "output token")
    firsts = []
    for index, pair in enumerate(zip(reference_tokens(), outputs, strict=True)):
        wanted, got = pair
        firsts.append(next(x for x, (a, b) in enumerate(zip(*pair, strict=False)) if a != b))
        for x, token in enumerate(wanted):
            cell(ax, x, 2 * index, token, "light", colour("ABC"[index]))
        for x, token in enumerate(got):
            kind = "light" if x < firsts[-1] else "alert"
            cell(ax, x, 2 * index + 1, token, kind, colour("ABC"[index]))
    ax.set_title("The exact back end, replayed")
    legend(figure, light="transformers' tokens", alert="from the first difference on")
    return figure, (
        f"The replayed tokens of A, B and C under the right ones. They first differ at {firsts}."
    )


@picture
def running_weights(scores, tile):
    """exp(score - best) for the keys seen so far, after each tile."""
    ends = range(tile, len(scores) + tile, tile)
    figure, axes = subplots(8.6, 2.7, 1, len(ends), sharey=True)
    bests = [scores[:end].max().item() for end in ends]
    for index, (ax, end, best) in enumerate(zip(axes, ends, bests, strict=True)):
        weights, start = (scores[:end] - best).exp().tolist(), end - tile
        if index:
            before = (scores[:start] - bests[index - 1]).exp()
            ax.bar(range(start), before, color="white", edgecolor=GREY, linewidth=0.9)
        ax.bar(range(start), weights[:start], color="#D6D9DC", edgecolor=GREY, linewidth=0.9)
        ax.bar(range(start, len(weights)), weights[start:], color=GREY)
        ax.set(title=f"Keys {start} to {len(weights) - 1}: best = {best:g}")
        ax.set_xlabel("position of the key")
        ax.set(xlim=(-0.7, len(scores) - 0.3), xticks=range(len(scores)))
    axes[0].set_ylabel("exp(score − best)")
    legend(figure, solid="this block", light="earlier blocks", outline="before they shrank")
    return figure, (
        f"The weights of {len(scores)} keys after each block. The best score so far is {bests}, "
        "and when it rises, all the earlier weights shrink by one factor."
    )


@picture
def program_reads(kernel, run, step, name, head):
    """Run one program of the reader's kernel on a traced step's metadata, and draw its loads."""
    forward = [forward for plan in run.steps[1:] for forward in plan.forwards][step - 1]
    names = [run.names[request_id] for request_id in forward.request_ids]
    figure, axes = subplots(8.6, 4.0, 2, 1)
    loaded, masked = [], []
    if name in names:
        *inputs, _ = paged_case(forward.block_table, forward.seq_lens)
        table, lengths = torch.tensor(forward.block_table), torch.tensor(forward.seq_lens)
        arguments = (torch.empty_like(inputs[0]), *inputs, table, table.shape[1], lengths)
        sizes = {"HEADS": 4, "KV_HEADS": 2, "DIM": 16, "BLOCK": 4}
        program = (names.index(name), head)
        for tensor, offsets, mask in run_program(kernel.fn, program, *arguments, **sizes):
            if tensor == "keys":  # each row of 16 is one (slot, KV head)
                for offset, on in zip(offsets[:, 0], mask[:, 0], strict=True):
                    (loaded if on else masked).append(divmod(int(offset) // 16, 2))
    owners = {
        blocks[position // 4] * 4 + position % 4: owner
        for owner, blocks, length in zip(names, forward.block_table, forward.seq_lens, strict=True)
        for position in range(length)
    }
    for kv_head, ax in enumerate(axes):
        grid_axes(ax, 13, list("0123"), "block" if kv_head else "", f"KV head {kv_head}\noffset")
        ax.tick_params(labelcolor=INK)
        for slot in range(13 * 4):
            owner, place = owners.get(slot, ""), (slot, kv_head)
            if place in loaded:
                cell(ax, *divmod(slot, 4), f"{name}{loaded.index(place)}", "solid", colour(name))
            elif owner:
                cell(ax, *divmod(slot, 4), owner, "light", colour(owner))
            else:
                cell(ax, *divmod(slot, 4), kind="hatched" if place in masked else "empty")
    blocks = list(dict.fromkeys(slot // 4 for slot, _ in loaded))
    title = f"Step {step}: the program for {name}, query head {head}, reads {len(loaded)} keys"
    title = f"{title} from blocks {blocks}" if loaded else f"Step {step}: {name} has ended"
    axes[0].set_title(title)
    legend(figure, solid="loaded, by position", hatched="masked", light="written, and not read")
    return figure, f"The key cache by block, offset and KV head. {title}."


@exercise(hint="Position to block, block to slot, query head to KV head; then count in numbers.")
def check_key_offset(answer):
    addresses = torch.arange(20 * 4 * 2 * 16).view(20, 4, 2, 16)
    wanted = addresses[[4, 5, 6, 15, 16]].flatten(0, 1).repeat_interleave(2, dim=1)[13, 2, 0]
    expect(answer, wanted, "The offset", reveal=False)
    return "That is slot 61, and KV head 1."


@exercise(hint="A part's share of the softmax is its total, over the sum of all the totals.")
def check_merge(merge):
    random = {"generator": torch.Generator().manual_seed(0), "dtype": torch.float64}
    for sizes, shift in (([4, 4], 0), ([8, 4, 1], 0), ([4, 4, 2], 1000)):
        scores = 3 * torch.randn(sum(sizes), **random) + shift
        values = torch.randn(sum(sizes), 16, **random)
        parts = list(zip(scores.split(sizes), values.split(sizes), strict=True))
        outs = torch.stack([s.softmax(0) @ v for s, v in parts])
        got = merge(outs, torch.stack([s.logsumexp(0) for s, _ in parts]))
        expect(list(got.shape), [16], "The result's shape")
        if not torch.allclose(got, scores.softmax(0) @ values):
            raise Mismatch(
                f"For parts of {sizes} keys with scores near {shift}, the result is not attention "
                "over all the keys"
            )
    return "However the keys are split, the result is the same."


@exercise(hint="A masked key is all zeros. What is its score, and what is its weight?")
def check_one_block(kernel):
    random = {"generator": torch.Generator().manual_seed(0)}
    for score, length in itertools.product((0, -200), (4, 3, 1)):
        query, out = torch.ones(16), torch.zeros(16)
        keys, values = torch.randn(2, 4, 16, **random)
        keys += score / 4
        wanted = dense_attention(query[None], keys[:length, None], values[:length, None])[0]
        keys[length:], values[length:] = torch.nan, torch.nan
        with np.errstate(all="ignore"):
            run_program(kernel.fn, (0,), out, query, keys, values, length, BLOCK=4, DIM=16)
        if not torch.allclose(out, wanted, atol=1e-3):
            raise Mismatch(
                f"With {length} of 4 slots written and scores near {score}, the result is not "
                "attention over the written keys"
            )
    return "A key has to be masked twice: when it is loaded, and when it is scored."
