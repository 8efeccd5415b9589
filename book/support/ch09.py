"""Figures and checkers for chapter 9, and stand-ins for Triton, CUDA and FlashInfer's kernels."""

import importlib
import inspect
import itertools
import os
import subprocess
import sys
from collections import Counter
from contextlib import ExitStack, contextmanager, nullcontext
from importlib import metadata
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from pathlib import Path
from types import FunctionType, SimpleNamespace
from unittest.mock import Mock, patch

import numpy as np
import torch
from mine.ch06 import Recording
from torch.torch_version import TorchVersion
from torch.utils._python_dispatch import TorchDispatchMode

from support.example import reference_tokens, silence
from support.exercises import Mismatch, exercise, expect
from support.scores import READBACKS
from tinyengine.viz import picture
from tinyengine.viz.style import ALERT, GREY, INK, cell, colour, grid_axes, legend, subplots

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


class Block(np.ndarray):
    """What a load gives."""

    def to(self, dtype):
        return self.astype(dtype)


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
        return np.where(mask, pointer.memory[np.where(mask, offsets, 0)], other).view(Block)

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


def lend_triton_if_missing():
    """Make `import triton` give the stand-in, where the real one cannot be used."""
    if not NO_TRITON:
        return
    # PyTorch and transformers look for Triton as they load, and must not find ours.
    importlib.import_module("torch._dynamo")
    reference_tokens()
    module = module_from_spec(ModuleSpec("triton", None))
    module.jit, module.language = triton.jit, tl
    sys.modules.update({"triton": module, "triton.language": tl})


class _Undo(TorchDispatchMode):
    """On leaving, puts back every tensor that was written in place."""

    def __init__(self):
        super().__init__()
        self.saved = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        for argument, value in zip(op._schema.arguments, args, strict=False):
            if argument.alias_info and argument.alias_info.is_write:
                self.saved.append((value, value.clone()))
        return op(*args, **(kwargs or {}))

    def __exit__(self, *error):
        super().__exit__(*error)
        for tensor, before in reversed(self.saved):
            tensor.copy_(before)


class _Capture(Recording):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if getattr(function, "__name__", "") in READBACKS:
            raise RuntimeError(f"{function.__name__} is a readback, which a capture does not allow")
        return super().__torch_function__(function, types, args, kwargs)


@contextmanager
def simulated_cuda():
    """`torch.cuda`'s graphs, on a CPU. Streams do nothing. Yields counts of what was called."""
    counts = Counter()

    class Graph:
        def replay(self):
            counts["replays"] += 1
            self.capture.replay()

    @contextmanager
    def capture(graph, stream=None):
        counts["captures"] += 1
        with _Undo(), _Capture() as graph.capture:
            yield

    streams = {"Stream": Mock(), "current_stream": Mock(), "stream": nullcontext}
    with patch.multiple(torch.cuda, CUDAGraph=Graph, graph=capture, **streams):
        yield counts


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


FLASHINFER = "0.7.8"  # `_Compiled` knows the order of this version's arguments


def _why_no_flashinfer():
    try:
        version = metadata.version("flashinfer-python")
    except metadata.PackageNotFoundError:
        return "FlashInfer is not installed"
    return None if version == FLASHINFER else f"needs FlashInfer {FLASHINFER}"


class _Compiled:
    """FlashInfer's compiled fa2 module, as read from its source, for one token a request."""

    def __init__(self, *options):
        pass

    def plan(self, *args):
        lengths, disable_split_kv = args[5].tolist(), args[17]
        # A split plan launches chunks of 128 keys or more, and only as many as it then needed.
        return [None if disable_split_kv else -(-n // 128) * 128 for n in lengths]

    def paged_run(self, workspace, int_workspace, reaches, query, keys, values, *args):
        _, indptr, indices, last_page_len, out = args[:5]
        for row, reach in enumerate(reaches):
            pages = indices[indptr[row] : indptr[row + 1]]
            length = (len(pages) - 1) * keys.shape[1] + last_page_len[row]
            k, v = (x[pages].flatten(0, 1)[:length][:reach].float() for x in (keys, values))
            out[row] = dense_attention(query[row].float(), k, v)


@contextmanager
def _flashinfer_on_a_cpu():
    with silence():
        flashinfer = importlib.import_module("flashinfer")
    empty = torch.empty
    with ExitStack() as stack:
        card = {"get_batch_prefill_module": _Compiled, "get_compute_capability": lambda _: (8, 0)}
        for replacement in (
            patch.multiple(flashinfer.decode, **card),
            patch.multiple(flashinfer.prefill, **card),
            patch.multiple(torch.cuda, device=nullcontext, Event=Mock(), current_stream=Mock()),
            patch("torch.empty", lambda *args, pin_memory=False, **kwargs: empty(*args, **kwargs)),
        ):
            stack.enter_context(replacement)
        yield flashinfer


def long_request():
    """A float16 query, a cache of 10 blocks of 16, and attention at any length from block 1."""
    random = {"generator": torch.Generator().manual_seed(0)}
    query = torch.randn(1, 4, 64, **random).half()
    cache = tuple(torch.randn(2, 10, 16, 2, 64, **random).half())

    def right_at(length):
        k, v = (x[1:].flatten(0, 1)[:length].float() for x in cache)
        return dense_attention(query[0].float(), k, v)

    return query, cache, right_at


@picture
def try_flashinfer(window_errors):
    """Whether it ran depends on the machine, so that is in the pixels, which no test compares."""
    figure, ax = subplots(7.2, 3.0)
    if why_not := _why_no_flashinfer():
        ax.axis("off")
        ax.text(0.5, 0.5, f"Skipped: {why_not}.\nThe text above says how to get it.", ha="center")
    else:
        with _flashinfer_on_a_cpu() as flashinfer:
            split, whole = (window_errors(flashinfer, split_kv) for split_kv in (True, False))
        for name, errors, last_right in (("split", split, 128), ("unsplit", whole, max(whole))):
            right = [length for length, error in errors.items() if error < 1e-3]
            wanted = [length for length in errors if length <= last_right]
            expect(right, wanted, f"The lengths at which the {name} plan is right")
        ax.plot(list(split), list(split.values()), "s--", color=ALERT, label="split-KV", ms=6)
        ax.plot(list(whole), list(whole.values()), "o-", color=GREY, label="unsplit", ms=3)
        ax.set(xlabel="keys in the cache", ylabel="largest error", xticks=list(whole))
        ax.set_title("Planned once, at 120 keys (real wrappers, simulated kernels)")
        ax.legend()
    return figure, (
        "With FlashInfer installed, its simulated error from 120 to 135 keys: the split plan is "
        "wrong from 129 on, and the unsplit one never is. Without it, a note that it was skipped."
    )


# Triton's interpreter is on or off for a whole process, so these two scripts get their own.
COMPILE = """
import triton
from mine.ch09 import decode_kernel
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

constants = dict(HEADS=4, KV_HEADS=2, DIM=16, BLOCK=4)
types = ["*fp32"] * 4 + ["*i64", "i32", "*i64"] + ["constexpr"] * 4
source = ASTSource(decode_kernel, dict(zip(decode_kernel.arg_names, types)), constants)
assert triton.compile(source, target=GPUTarget("cuda", 80, 32)).asm["cubin"]
"""
LAUNCH = """
import torch
from support import PARAMS, PROMPTS, assert_reference, toy_folder
from mine.ch09 import build_engine
from tinyengine.startup.builder import open_model

model = open_model(toy_folder(), "cuda", "float32", "torch")
with torch.device("cuda"):
    outputs = build_engine(model, use_kernel=True, use_cuda_graphs=True).generate(PROMPTS, PARAMS)
assert_reference(outputs)
"""


def _run_apart(script):
    env = os.environ | {"TRITON_INTERPRET": "0"}
    command = [sys.executable, "-c", script]
    done = subprocess.run(command, cwd=BOOK, env=env, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr)


@picture
def run_what_we_can():
    """Compile and launch where this machine can, and list those beside what the cells above ran."""
    no_gpu = NO_TRITON or (None if torch.cuda.is_available() else "no CUDA device")
    if not NO_TRITON:
        _run_apart(COMPILE)
    if not no_gpu:
        _run_apart(LAUNCH)
    interpreter = "the NumPy stand-in" if NO_TRITON else "Triton's interpreter"
    checks = {  # the name for the alt text: what the picture says, and why it was skipped
        "your kernel on the CPU": (f"Above: your kernel, on the CPU, in {interpreter}", None),
        "a simulated capture": ("Above: your CudaGraph, on the CPU, with simulated CUDA", None),
        "FlashInfer": ("Above: FlashInfer's wrappers, simulated kernels", _why_no_flashinfer()),
        "compiling for an A100": ("Your kernel, compiled for an A100 but not launched", NO_TRITON),
        "your engine on a GPU": ("Your engine, kernel and CUDA graph, on a GPU", no_gpu),
    }
    figure, ax = subplots(8.6, 2.1)
    grid_axes(ax, 10, [""] * len(checks), "")
    ax.set(title="On the machine that ran this notebook", xticks=[])
    for y, (check, why_not) in enumerate(checks.values()):
        ax.text(-0.5, y, check, va="center_baseline")
        verdict = f"skipped: {why_not}" if why_not else "ran"
        cell(ax, 6.4, y, verdict, "empty" if why_not else "solid", INK, width=3.6)
    return figure, f"Whether each of these ran here or was skipped: {'; '.join(checks)}."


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
def program_reads(kernel, run, step, request, head):
    """Run one program of the reader's kernel on a traced step's metadata, and draw its loads."""
    forward, name = run.steps[1].forwards[step - 1], request
    names = [run.names[request_id] for request_id in forward.request_ids]
    figure, axes = subplots(8.6, 4.0, 2, 1)
    loaded, masked = [], []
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
        grid_axes(ax, 17, list("0123"), "block" if kv_head else "", f"KV head {kv_head}\noffset")
        ax.tick_params(labelcolor=INK)
        for slot in range(17 * 4):
            owner, place = owners.get(slot, ""), (slot, kv_head)
            if place in loaded:
                cell(ax, *divmod(slot, 4), f"{name}{loaded.index(place)}", "solid", colour(name))
            elif owner:
                cell(ax, *divmod(slot, 4), owner, "light", colour(owner))
            else:
                cell(ax, *divmod(slot, 4), kind="hatched" if place in masked else "empty")
    blocks = list(dict.fromkeys(slot // 4 for slot, _ in loaded))
    title = f"Step {step}: the program for {name}, query head {head}, reads {len(loaded)} keys"
    title = f"{title} from blocks {blocks}"
    axes[0].set_title(title)
    legend(figure, solid="loaded, by position", hatched="masked", light="written, and not read")
    return figure, f"The key cache by block, offset and KV head. {title}."


@exercise(hint="Position to block, block to slot, query head to KV head; then count in numbers.")
def check_key_offset(answer):
    if not isinstance(answer, int | torch.Tensor):
        raise Mismatch("Give one integer: the count of numbers that come before the key")
    addresses = torch.arange(20 * 4 * 2 * 16).view(20, 4, 2, 16)
    wanted = addresses[[4, 5, 6, 15, 16]].flatten(0, 1).repeat_interleave(2, dim=1)[13, 2, 0]
    expect(answer, wanted, "The offset", reveal=False)
    return "That is slot 61, and KV head 1."


@exercise(hint="A part's share of the softmax is its total, over the sum of all the totals.")
def check_merge(merge):
    if not callable(merge):
        raise Mismatch("Give a function of outs and log_totals")
    random = {"generator": torch.Generator().manual_seed(0), "dtype": torch.float64}
    for sizes, shift in (([4, 4], 0), ([8, 4, 1], 0), ([4, 4, 2], 1000)):
        scores = 3 * torch.randn(sum(sizes), **random) + shift
        values = torch.randn(sum(sizes), 16, **random)
        parts = list(zip(scores.split(sizes), values.split(sizes), strict=True))
        outs = torch.stack([s.softmax(0) @ v for s, v in parts])
        got = merge(outs, torch.stack([s.logsumexp(0) for s, _ in parts]))
        if not torch.is_tensor(got) or got.shape != (16,):
            raise Mismatch("Return a tensor of the shape [dim], which is [16] here")
        if not torch.allclose(got.double(), scores.softmax(0) @ values):
            raise Mismatch(
                f"For parts of {sizes} keys with scores near {shift}, the result is not attention "
                "over all the keys"
            )
    return "However the keys are split, the result is the same."


@exercise(hint="A masked key is all zeros. What is its score, and what is its weight?")
def check_one_block(kernel):
    if not hasattr(kernel, "fn"):
        raise Mismatch("Give a kernel: a function under @triton.jit")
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
