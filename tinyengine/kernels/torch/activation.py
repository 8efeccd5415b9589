"""The MLP's activation, and its gate."""

from collections.abc import Callable
from functools import partial

import torch.nn.functional as F
from torch import Tensor

FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
}


def activate(x: Tensor, function: str, gated: bool) -> Tensor:
    """function(x), or if `gated`, function(gate) * up, where those are the halves of x [T, 2n]."""
    if not gated:
        return FUNCTIONS[function](x)
    gate, up = x.chunk(2, dim=-1)
    return FUNCTIONS[function](gate) * up
