"""Two helpers for building a batch's tensors."""

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike
from torch import Tensor


def tensor(values: ArrayLike, dtype: DTypeLike = np.int64) -> Tensor:
    """A list as a tensor on the host, in a third of the time that `torch.tensor` takes."""
    return torch.from_numpy(np.array(values, dtype))


def next_power_of_two(n: int) -> int:
    return 1 << max(0, n - 1).bit_length()
