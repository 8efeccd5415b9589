"""The activation, and with it the gate."""

import math
from typing import Any

from torch import Tensor

from tinyengine.kernels.cpu.arguments import checked
from tinyengine.kernels.cpu.compiler import inlined, kernel
from tinyengine.kernels.cpu.exp import exp
from tinyengine.kernels.cpu.vectors import WIDTH, fma, load, maximum, store, where

SILU, RELU, GELU_TANH, GELU = range(4)
CODES = {"silu": SILU, "relu": RELU, "gelu_tanh": GELU_TANH, "gelu": GELU}


def activate(x: Tensor, function: str, gated: bool) -> Tensor:
    num_tokens, size = x.shape[0], x.shape[1] // (1 + gated)
    out = x.new_empty(num_tokens, size)
    x = checked(x, num_tokens, size * (1 + gated))
    _activate(num_tokens, x, CODES[function], out, task_size=2 * size)
    return out


@kernel
def _activate(token: int, x: Any, function: int, out: Any) -> None:
    gate, up = x[token, : out.shape[1]], x[token, out.shape[1] :]
    for i in range(0, len(gate), WIDTH):
        # With no gate, `up` is empty, and so it reads as ones.
        store(out[token], i, _apply(function, load(gate, i, 0)) * load(up, i, 1))


@inlined
def _apply(function: int, x: Any) -> Any:
    if function == SILU:
        return x / (1 + exp(0 - x))
    if function == RELU:
        return maximum(x, 0)
    if function == GELU_TANH:  # (1 + tanh(y)) / 2 is 1 / (1 + exp(-2y))
        return x / (1 + exp(-math.sqrt(8 / math.pi) * fma(0.044715 * x, x * x, x)))
    # The normal distribution's tail, within 7.5e-8: Abramowitz and Stegun, formula 26.2.17.
    t = 1 / fma(maximum(x, 0 - x), 0.2316419, 1)
    series = fma(fma(fma(t, 1.330274429, -1.821255978), t, 1.781477937), t, -0.356563782)
    tail = fma(series, t, 0.319381530) * t * exp(-0.5 * x * x) * (2 * math.pi) ** -0.5
    return x * where(x < 0, tail, 1 - tail)
