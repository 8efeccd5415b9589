"""Capture a decode step once, and replay it.

A graph remembers operations and the addresses of their tensors, and nothing else. So each graph
owns one `Window`, and a new batch is copied into it.
"""

import copy
import gc
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tinyengine.protocol import SCRATCH_BLOCK
from tinyengine.runner.device import leaves, next_power_of_two, upload, upload_into
from tinyengine.runner.mega_step import Window

Step = Callable[[], None]
MAX_GRAPHS = 64
MIN_CONTEXT = 256


class StepGraphs:
    """One graph for each shape of window, captured on first use. `mode` is cuda or replay."""

    def __init__(self, mode: str, device: torch.device) -> None:
        self.mode, self.device = mode, device
        self.graphs: OrderedDict[Hashable, tuple[Window, Step]] = OrderedDict()
        if mode == "cuda":
            self.stream = torch.cuda.Stream(device)  # the default stream cannot be captured

    def load(self, window: Window, step: Callable[[Window], None]) -> tuple[Window, Step]:
        """Copy a host window into its graph's own. Returns that one, and the replay function."""
        key = tuple(leaf.shape if isinstance(leaf, Tensor) else leaf for leaf in leaves(window))
        if key not in self.graphs:
            static = upload(copy.deepcopy(window), self.device)
            self.graphs[key] = static, self._capture(static, partial(step, static))
            if len(self.graphs) > MAX_GRAPHS:
                self.graphs.popitem(last=False)
        self.graphs.move_to_end(key)
        static, replay = self.graphs[key]
        upload_into(static, window)
        return static, replay

    def _capture(self, window: Window, step: Step) -> Step:
        # The warm-up really runs, so every row is made a padding row for it.
        window.active.fill_(False)
        window.metadata.positions.zero_()
        window.metadata.seq_lens.fill_(1)
        window.metadata.block_table.fill_(SCRATCH_BLOCK)
        window.metadata.slot_mapping.fill_(SCRATCH_BLOCK * window.metadata.block_size)

        def warm_up() -> None:
            """Do what happens only once, and a graph may not: compile, plan, get workspaces."""
            step()
            window.step.zero_()

        if self.mode == "cuda":
            return self._capture_on_cuda(warm_up, step)
        warm_up()
        with Recording() as recording:
            step()
        return recording.replay

    def _capture_on_cuda(self, warm_up: Step, step: Step) -> Step:
        # Every result goes into the window, so all graphs can share memory for their temporaries.
        if not self.graphs:  # a pool dies with its last graph
            self.pool = torch.cuda.graph_pool_handle()
        graph, was_collecting = torch.cuda.CUDAGraph(), gc.isenabled()
        self.stream.wait_stream(torch.cuda.current_stream(self.device))
        gc.disable()  # collecting some dead engine's graph would wreck this capture
        try:
            with torch.cuda.device(self.device), torch.cuda.stream(self.stream):
                warm_up()  # on this stream, since cuBLAS keeps a workspace for each
                with torch.cuda.graph(graph, self.pool, self.stream, "thread_local"):
                    step()
        finally:
            if was_collecting:
                gc.enable()
        return graph.replay


class Recording(TorchDispatchMode):
    """A stand-in for a CUDA graph on any device, which goes stale in the same ways."""

    def __init__(self) -> None:
        super().__init__()
        self.ops: list[tuple[Any, ...]] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if isinstance(result, int | float) and isinstance(args[0], Tensor):
            raise RuntimeError(f"{op} reads a tensor's value on the host, which a graph cannot do")
        self.ops.append((op, args, kwargs or {}, result))
        return result

    def replay(self) -> None:
        for op, args, kwargs, recorded in self.ops:
            fresh = op(*args, **kwargs)
            for old, new in zip(tree_leaves(recorded), tree_leaves(fresh), strict=True):
                if isinstance(old, Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)  # later ops read the recorded tensor


def bucket_bounds(max_seq_lens: Sequence[int], max_model_len: int, per_row: bool) -> list[int]:
    """Pad a batch's length bounds, longest first, to one of the few shapes that get a graph.

    Rows and lengths are rounded up to powers of two. With `per_row`, rows 0, 1, 2-3, 4-7 and so
    on each get a bound of their own, so that short rows do not pay for a long one.

    >>> bucket_bounds([3000, 300, 20], 8192, per_row=True)
    [4096, 512, 256, 256]
    """
    bounds = []
    for row in range(next_power_of_two(len(max_seq_lens))):
        leader = next_power_of_two(row + 1) // 2 if per_row else 0
        bounds.append(min(max(next_power_of_two(max_seq_lens[leader]), MIN_CONTEXT), max_model_len))
    return bounds
