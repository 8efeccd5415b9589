"""A forked child has its parent's memory, but none of its other threads."""

import functools
import os

import torch

_first_pid = functools.cache(os.getpid)


def drop_lost_threads() -> None:
    """PyTorch would wait for ever on the threads that a parent's engine started."""
    if os.getpid() != _first_pid():
        torch.set_num_threads(1)
