"""The sampler's noise, made in registers. `torch_sampler.gumbel_noise` is its definition."""

import triton
import triton.language as tl


@triton.jit
def gumbel_noise(seed, position, token_ids):
    """The hash is the twin's, bit for bit. The logarithms are float32, as float64 is slow here."""
    stream = scramble(scramble(seed.to(tl.uint64)) + position.to(tl.uint64))
    bits = (scramble(stream + token_ids.to(tl.uint64)) & (2**52 - 1)).to(tl.int64)
    uniform = (bits.to(tl.float32) + 0.5) * 2.0**-52
    # The draws that win are those nearest 1, where float32 is coarsest. There, -log(1 - rest)
    # comes from its series, and `rest` from the integer.
    rest = ((2**52 - 1 - bits).to(tl.float32) + 0.5) * 2.0**-52
    series = rest * (1 + rest * (1 / 2 + rest * (1 / 3 + rest * (1 / 4 + rest * (1 / 5)))))
    return -tl.log(tl.where(rest < 1 / 16, series, -tl.log(uniform)))


@triton.jit
def scramble(x):
    """SplitMix64, on uint64."""
    x = (x + 1) * 0x9E3779B97F4A7C15
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return x ^ (x >> 31)
