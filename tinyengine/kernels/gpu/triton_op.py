"""Launch a Triton kernel so that PyTorch sees it, and say where one can run at all."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.torch_version import TorchVersion

from tinyengine.kernels.card import check_card

F = TypeVar("F", bound=Callable[..., Any])


def op(*mutated: str) -> Callable[[F], F]:
    """PyTorch cannot see a bare launch. As an op, it can be recorded, counted and run on `meta`.

    Name the arguments that it writes to. Its results must be new tensors.
    """

    def register(function: F) -> F:
        name = f"tinyengine::{function.__name__}"
        custom = torch.library.custom_op(name, function, mutates_args=mutated)
        custom.register_fake(function)  # on `meta`, `launch` does nothing and the shapes remain
        return cast(F, custom)

    return register


def launch(kernel: Any, grid: tuple[int, ...], first: Tensor, *args: Any, **constants: Any) -> None:
    if not first.is_meta:
        with torch.cuda.device_of(first):  # Triton launches on the current device, not the tensors'
            kernel[grid](first, *args, **constants)


def strided(heads: Tensor) -> tuple[Tensor, int, int]:
    """[T, heads, head_dim], often a view of a wider tensor, with its first two strides."""
    heads = heads if heads.stride(2) == 1 else heads.contiguous()
    return heads, heads.stride(0), heads.stride(1)


def check_can_run(dtype: torch.dtype, device: torch.device) -> None:
    """ValueError, with the cause, if the kernels can run neither compiled nor interpreted."""
    if dtype not in (torch.float16, torch.bfloat16, torch.float32):
        raise ValueError(f"Triton takes float16, bfloat16 or float32, not {dtype}")
    # `triton.jit` reads the variable when it is applied: to Triton's own functions, then to ours.
    if any(isinstance(f, triton.JITFunction) for f in (tl.cdiv, _one_of_ours)):
        if device.type == "cpu":
            raise ValueError(
                "on a CPU, Triton runs only in its interpreter, which must be on before Triton is "
                "imported: start Python with TRITON_INTERPRET=1 in the environment"
            )
    elif device.type == "cuda":
        raise ValueError("Triton's interpreter is on: unset TRITON_INTERPRET to run on the GPU")
    elif dtype == torch.bfloat16:
        raise ValueError("Triton's interpreter multiplies bfloat16 wrongly: use float16 or float32")
    elif TorchVersion(triton.__version__) < "3.7" and TorchVersion(np.__version__) >= "2.4":
        raise ValueError("with NumPy 2.4 or later, Triton's interpreter needs Triton 3.7 or later")
    if device.type == "cuda":
        check_card(dtype, device)


@triton.jit
def _one_of_ours() -> None:
    pass
