"""Capture CUDA graphs, each set of them on a stream of its own.

The graphs that are captured on one stream share its cuBLAS workspace, and destroying any of them
frees it: https://github.com/pytorch/pytorch/issues/193402. A new `Stream` object is not enough,
since PyTorch hands out the same 32 streams again and again.
"""

import gc
import threading
import weakref
from typing import Any

import torch

from tinyengine.runner.graphs import StepGraphs
from tinyengine.runner.mega_step import RunStep
from tinyengine.utils.interrupts import uninterrupted

POOL_SIZE = 32
_stream_of: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()  # by living graph
_capturing = threading.Lock()  # PyTorch allows one capture at a time in a process


class CudaStepGraphs(StepGraphs):
    """Real CUDA graphs. They share a stream and a pool of memory, and so must die together."""

    def _capture(self, warm_up: RunStep, step: RunStep) -> RunStep:
        """Every result of `step` must go into its inputs: the temporaries' memory is shared."""
        with _capturing, uninterrupted():
            if not self.graphs:
                self.pool, self.stream = torch.cuda.graph_pool_handle(), _unused_stream(self.device)
            graph = torch.cuda.CUDAGraph()
            _stream_of[graph] = self.stream
            self.stream.wait_stream(torch.cuda.current_stream(self.device))
            was_collecting = gc.isenabled()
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


def _unused_stream(device: torch.device) -> Any:
    for _ in range(POOL_SIZE):
        # High priority has a pool of its own, which the caller's graphs are unlikely to use.
        stream = torch.cuda.Stream(device, priority=-1)
        if stream not in _stream_of.values():
            return stream
    raise RuntimeError(f"{POOL_SIZE} engines have graphs on {device}; close some")
