"""Run a compiled CPU kernel on PyTorch's threads.

Numba has thread pools of its own, and we use none. A second OpenMP beside PyTorch's crashes on
macOS, and two pools that spin take each other's cores. So a kernel is a plain C function, handed
to `torch_parallel_for` of PyTorch's stable C interface, which follows `torch.get_num_threads()`.
"""

import ctypes
import functools
import sys
from typing import Any

import torch
from torch import Tensor

# A launch is a row of 64-bit words: this header, and then the kernel's arguments.
FUNCTION, NUM_TASKS, GRAIN, FAILED, HEADER = range(5)


class Launch:
    """A kernel that is bound to its arguments. It knows tensors only by their addresses."""

    def __init__(self, words: list[Any]) -> None:
        self.words = (ctypes.c_int64 * len(words))()
        self.words[:] = words
        loop = map(ctypes.c_int64, (0, words[NUM_TASKS], words[GRAIN]))
        self.args = (*loop, ctypes.c_void_p(words[FUNCTION]), self.words)

    def __call__(self) -> None:
        if _library().torch_parallel_for(*self.args) or self.words[FAILED]:
            self.words[FAILED] = 0
            raise IndexError("a kernel got an index out of range; check the attention metadata")


def launch(words: list[int], tensors: list[Tensor]) -> None:
    # A mode, such as a recording, sees nothing but ops. Unwatched, we save their cost.
    if torch._C._len_torch_dispatch_stack() or torch._C._len_torch_function_stack():
        LAUNCH_OP(words, tensors)
    else:
        Launch(words)()


def release_threads() -> None:
    """End the calling thread's OpenMP workers, before another thread takes over the engine.

    GNU OpenMP gives each thread its own. With more of them than cores, they all sleep between
    launches, and waking them slows a step. They come back when they are next needed.
    """
    # With one thread there are none, or a fork has lost them and they would never answer.
    if torch.get_num_threads() > 1 and hasattr(_library(), "omp_pause_resource_all"):
        _library().omp_pause_resource_all(1)


@functools.cache
def _library() -> Any:
    # The search for a symbol covers a library's dependencies, except on Windows.
    return ctypes.CDLL("torch_cpu.dll" if sys.platform == "win32" else torch._C.__file__)


torch.library.define("tinyengine::launch", "(int[] words, Tensor(a!)[] tensors) -> ()")
torch.library.impl("tinyengine::launch", "cpu", lambda words, tensors: Launch(words)())
LAUNCH_OP = torch.ops.tinyengine.launch.default
