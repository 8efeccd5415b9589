"""A forked child has its parent's memory, but none of its other threads.

On Linux, PyTorch's worker threads are GNU OpenMP's, and a child would wait for them for ever. So
they are ended before each fork, and both processes start new ones when they next need them.
"""

import os
import sys
from pathlib import Path

FORKED_WITHOUT_EXEC = 0x40  # Linux's PF_FORKNOEXEC, among the flags in /proc/self/stat


def drop_lost_threads() -> None:
    """If the fork came before this module could prepare for it, only one thread is safe."""
    if _MAY_HAVE_LOST_THREADS:
        import torch

        torch.set_num_threads(1)


def _is_forked() -> bool:
    fields = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
    return bool(int(fields[6]) & FORKED_WITHOUT_EXEC)


def _before_fork() -> None:
    from tinyengine.utils.threads import release_threads

    release_threads()


def _after_fork_in_child() -> None:
    """PyTorch has a second pool, and would wait for its lost threads at exit. This replaces it."""
    import torch

    torch.set_num_threads(torch.get_num_threads())


# This module imports no PyTorch at its top, so that it can tell whether someone else has.
_MAY_HAVE_LOST_THREADS = sys.platform == "linux" and "torch" in sys.modules and _is_forked()
if sys.platform == "linux" and not _MAY_HAVE_LOST_THREADS:
    os.register_at_fork(before=_before_fork, after_in_child=_after_fork_in_child)
