"""PyTorch's worker threads, through its C library."""

import ctypes
import functools
import sys

import torch


def release_threads() -> None:
    """End the calling thread's OpenMP workers, before another thread takes over the engine.

    GNU OpenMP gives each thread its own. With more of them than cores, they all sleep between
    launches, and waking them slows a step. They come back when they are next needed.
    """
    # With one thread there are none, or a fork has lost them and they would never answer.
    if torch.get_num_threads() > 1 and hasattr(torch_library(), "omp_pause_resource_all"):
        torch_library().omp_pause_resource_all(1)


@functools.cache
def torch_library() -> ctypes.CDLL:
    # The search for a symbol covers a library's dependencies, except on Windows.
    return ctypes.CDLL("torch_cpu.dll" if sys.platform == "win32" else torch._C.__file__)
