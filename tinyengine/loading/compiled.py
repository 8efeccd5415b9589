"""`compile=True`: fuse the work of a one-token pass into a few C++ kernels.

With one row, a matrix product is a multiply and a sum, which `torch.compile` turns into a single
pass over the weights as the checkpoint stores them. The norms, rotation and activation fuse in
too. Attention stays outside, so no length reaches compiled code and nothing compiles twice.
Passes with more rows run as usual, since a tuned library beats generated code there.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tinyengine.loading.checkpoint import Checkpoint
from tinyengine.loading.loader import load_model
from tinyengine.models.base import Model
from tinyengine.models.linear import Linear


class CompilableLinear(Linear):
    """Keeps the stored weights beside the packed ones, which a compiler cannot read."""

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        super().__init__(weight, bias, dtype)
        self.weight = weight if weight.itemsize <= dtype.itemsize else weight.to(dtype)
        self.bias = bias

    def __call__(self, x: Tensor) -> Tensor:
        if not torch.compiler.is_compiling():
            return super().__call__(x)
        # The four parts fuse into one loop, whose four sums do not have to wait for each other.
        parts = [(x[:, None] * part.to(x.dtype)).sum(dim=-1) for part in self.weight.chunk(4)]
        y = torch.cat(parts, dim=1)
        return y if self.bias is None else y + self.bias


def load_compiled_model(checkpoint: Checkpoint, dtype: torch.dtype, device: torch.device) -> Model:
    _check_can_compile(dtype, device)
    model: Any = load_model(checkpoint, dtype, device, make_linear=CompilableLinear)
    # The layers differ only in their weights, which are inputs, so they share their kernels.
    for layer in model.layers:
        original = copy.copy(layer)  # a layer that held its own methods would outlive close()
        layer.before_attention = _compile_for_one_row(original.before_attention)
        layer.after_attention = _compile_for_one_row(original.after_attention)
    model.logits = _compile_for_one_row(copy.copy(model).logits)

    # Compile now. By default PyTorch would give up at the ninth model shape in a process.
    with torch.inference_mode(), torch._dynamo.config.patch(recompile_limit=256):
        zero = torch.zeros(1, dtype=torch.int64)
        hidden = model.embed(zero, zero)
        model.logits(model.run_layers(hidden, zero, lambda _, q, k, v: q.new_zeros(q.shape)))
    return model


def _compile_for_one_row(method: Callable[..., Any]) -> Callable[..., Any]:
    # Without the option, a norm is worked out again for every row of the weights that follow it.
    compiled = torch.compile(method, dynamic=False, options={"realize_reads_threshold": 1})
    return lambda hidden, *rest: (compiled if len(hidden) == 1 else method)(hidden, *rest)


def _check_can_compile(dtype: torch.dtype, device: torch.device) -> None:
    from torch._inductor.cpp_builder import get_cpp_compiler  # slow to import

    if device.type != "cpu":
        raise ValueError("compile=True is for device='cpu'; on a GPU, CUDA graphs do its job")
    if dtype not in (torch.float32, torch.float64):
        raise ValueError(f"compile=True needs dtype float32 or float64, not {dtype}")
    try:
        get_cpp_compiler()
    except RuntimeError as error:
        raise OSError(
            "compile=True needs a C++ compiler, and PyTorch found none; install g++ or clang++, "
            "name one in the CXX environment variable, or leave compile off"
        ) from error
