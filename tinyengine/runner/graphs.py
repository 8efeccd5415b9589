"""Capture a decode step once, and replay it.

A graph remembers operations and the addresses of their tensors, and nothing else. So each graph
owns one `Window`, and a new batch is copied into it.
"""

import copy
import weakref
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from inspect import ismethod
from typing import Any

import torch
from torch import Tensor

from tinyengine.kernels.cuda_graphs import CudaGraphs
from tinyengine.kernels.interface import next_power_of_two
from tinyengine.kernels.recording import Pool, RecordedInUse, Recording
from tinyengine.observe import unwatched
from tinyengine.protocol import SCRATCH_BLOCK
from tinyengine.runner import mega_step
from tinyengine.runner.device import leaves, upload, upload_into
from tinyengine.runner.mega_step import Window

RunStep = Callable[[], None]
MAX_GRAPHS = 128
MIN_CONTEXT = 256


class StepGraphs:
    """One graph for each shape of window, captured on first use. `mode` is cuda or replay."""

    def __init__(self, mode: str, device: torch.device) -> None:
        self.mode, self.device = mode, device
        self.captured_from: list[Any] = []  # `accept` sets these four
        self.is_stock = False
        self.table_width: int | None = None
        self.simplify: Callable[[Any], Any] | None = None
        self.clear()

    def clear(self) -> None:
        """Graphs are dropped all together or not at all; `kernels/cuda_graphs.py` says why."""
        self.graphs: dict[Hashable, tuple[Window, Any]] = {}
        self.cuda_graphs = CudaGraphs(self.device)

    def accept(self, runner: Any) -> bool:
        """Whether this runner's step is to be graphed. Graphs of any other code are dropped."""
        parts, source = _step_parts(runner), [runner.kv_cache.data_ptr(), torch.get_num_threads()]
        for part in parts:  # weakly, or the runner would keep itself alive
            source += [weakref.ref(part.__self__), part.__func__] if ismethod(part) else [part]
        if source != self.captured_from:
            self.clear()
            homes = (getattr(part, "__globals__", {}).get("__name__", "") for part in parts)
            self.is_stock = all(home.startswith("tinyengine.") for home in homes)
            width = runner.config.blocks_for(runner.max_model_len)
            self.table_width = width if runner.backend.takes_any_length else None
            self.simplify, self.captured_from = runner.kernels.simplify, source
        return True

    def pad(self, max_seq_lens: list[int], max_model_len: int, per_row: bool) -> list[int]:
        """Pad a batch's length bounds, longest first, to one of the few shapes that get a graph.

        Rows and lengths are rounded up to powers of two. With `per_row`, rows 0, 1, 2-3, 4-7 and
        so on each get a bound of their own, so that short rows do not pay for a long one.

        >>> StepGraphs("replay", torch.device("cpu")).pad([3000, 300, 20], 8192, per_row=True)
        [4096, 512, 256, 256]
        """
        bounds = []
        for row in range(next_power_of_two(len(max_seq_lens))):
            leader = max_seq_lens[next_power_of_two(row + 1) // 2 if per_row else 0]
            bounds.append(min(max(next_power_of_two(leader), MIN_CONTEXT), max_model_len))
        return bounds

    def load(self, window: Window, step: Callable[[Window], None]) -> tuple[Window, RunStep]:
        """Copy a host window into its graph's own. Returns that one, and the replay function."""
        if self.simplify:
            window = replace(window, sampling=self.simplify(window.sampling))
        template = _widened(window, self.table_width) if self.table_width else window
        key = tuple(leaf.shape if type(leaf) is Tensor else leaf for leaf in leaves(template))
        if key not in self.graphs:
            if len(self.graphs) >= MAX_GRAPHS:
                self.clear()
            static = upload(copy.deepcopy(template), self.device)
            try:
                self.graphs[key] = static, self._capture(static, partial(step, static))
            except Exception:
                self.clear()  # their pool may have been left in the middle of a capture
                raise
        static, replay = self.graphs[key]
        upload_into(static, window)
        return static, replay

    def _capture(self, window: Window, step: RunStep) -> RunStep:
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
            return self.cuda_graphs.capture(warm_up, step)
        warm_up()
        with Recording() as recording:
            step()
        return recording.replay


class CpuGraphs(StepGraphs):
    """Replay for the CPU kernels. There a padding row, or a rehearsal, costs what a real one does.

    If `optional`, code that is not the package's own runs eagerly: it may read tensors' values.
    """

    def __init__(self, optional: bool) -> None:
        super().__init__("replay", torch.device("cpu"))
        self.optional, self.temporaries = optional, Pool()

    def accept(self, runner: Any) -> bool:
        return super().accept(runner) and (self.is_stock or not self.optional)

    def pad(self, max_seq_lens: list[int], max_model_len: int, per_row: bool) -> list[int]:
        return super().pad(max_seq_lens, max_model_len, per_row)[: len(max_seq_lens)]

    def load(self, window: Window, step: Callable[[Window], None]) -> tuple[Window, RunStep]:
        run: Any
        static, run = super().load(window, step)
        return static, partial(run, partial(step, static))

    def _capture(self, window: Window, step: RunStep) -> Any:
        return RecordedInUse(self.temporaries)


def _widened(window: Window, width: int) -> Window:
    """The window with a block table for any length. Only the columns in use are ever uploaded."""
    old, num_rows = window.metadata, len(window.active)
    table, bounds = old.block_table.new_empty(num_rows, width), (width * old.block_size,) * num_rows
    return replace(window, metadata=replace(old, block_table=table, max_seq_lens=bounds))


def _step_parts(runner: Any) -> list[Any]:
    """The functions inside a decode step that a reader may override or patch, at any time."""
    model, own = runner.model, (runner.decode_step, runner.get_logits, runner.forward)
    others = runner.backend.prepare, mega_step.advance_metadata
    return list(map(unwatched, [*own, model.embed, model.run_layers, model.logits, *others]))
