"""A stream of its own for each set of CUDA graphs.

The graphs that are captured on one stream share its cuBLAS workspace, and destroying any of them
frees it: https://github.com/pytorch/pytorch/issues/193402. A new `Stream` object is not enough,
since PyTorch hands out the same 32 streams in turn.
"""

import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from tinyengine.interrupts import uninterrupted

POOL_SIZE = 32
_stream_of: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()  # by living graph
_capturing = threading.Lock()  # PyTorch allows one capture at a time in a process


@contextmanager
def new_graph(siblings: list[Any], device: torch.device) -> Iterator[tuple[Any, Any]]:
    """A graph, and the stream to capture it on. It joins `siblings`, which must die together."""
    with _capturing, uninterrupted():
        stream = _stream_of[siblings[0]] if siblings else _unused_stream(device)
        graph = torch.cuda.CUDAGraph()
        _stream_of[graph] = stream
        siblings.append(graph)
        yield graph, stream


def _unused_stream(device: torch.device) -> Any:
    for _ in range(POOL_SIZE):
        # High priority has a pool of its own, which the caller's graphs are unlikely to use.
        stream = torch.cuda.Stream(device, priority=-1)
        if stream not in _stream_of.values():
            return stream
    raise RuntimeError(f"{POOL_SIZE} engines have graphs on {device}; close some")
