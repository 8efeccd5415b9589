"""exp for a vector. The C library's takes one number at a time."""

import math
from typing import Any

from tinyengine.kernels.cpu.compiler import inlined
from tinyengine.kernels.cpu.vectors import fma, power_of_two, where

ROUNDER = 1.5 * 2**23  # a float32 of this size has no bits left for a fraction
LN2 = math.log(2)
LN2_HEAD = 355 / 512  # so few bits that a multiple of it is exact


@inlined
def exp(x: Any) -> Any:
    """Within 3e-7 of the true value from -80 to 88. Below, it is 0; above, exp(88). NaN stays."""
    x = where(x > 88, 88, x)
    # e^x = 2^n e^r, where r is small enough for seven terms of Taylor's series.
    n = fma(x, 1 / LN2, ROUNDER) - ROUNDER
    r = fma(n, LN2_HEAD - LN2, fma(n, -LN2_HEAD, x))
    series = fma(fma(fma(r, 1 / 720, 1 / 120), r, 1 / 24), r, 1 / 6)
    series = fma(fma(fma(series, r, 1 / 2), r, 1), r, 1)
    return where(x < -80, 0, series * power_of_two(n))
