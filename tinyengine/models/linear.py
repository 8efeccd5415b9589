"""The matrix product, where a decode step spends most of its time.

A decode step multiplies a few rows by every weight in the model, so on a CPU it goes as fast as
the weights can be read. `F.linear` reads them in a layout that suits no kernel. The two fast paths
here lay them out once, at load time, and the first also stores them in half the bytes. All three
compute in float32 with the same weights. docs/performance.md says what each one buys.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

Product = Callable[[Tensor], Tensor]  # x [T, in] -> x @ weight.T + bias [T, out]


class Linear:
    """x [T, in] -> x @ weight.T + bias [T, out], computed in `dtype`.

    `weight` [out, in] and `bias` [out] arrive on their device, in the checkpoint's own dtype.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        bias = None if bias is None else bias.to(dtype)
        packed = None
        if weight.is_cpu and dtype == torch.float32 and _has_x86_vectors():
            packed = half_size_product(weight, bias) or packed_product(weight, bias)
        self.product = packed or plain_product(weight.to(dtype), bias)

    def __call__(self, x: Tensor) -> Tensor:
        return self.product(x)


def plain_product(weight: Tensor, bias: Tensor | None) -> Product:
    """Any device and any dtype."""
    return lambda x: F.linear(x, weight, bias)


def packed_product(weight: Tensor, bias: Tensor | None) -> Product | None:
    """float32 weights, in the order that oneDNN's kernel reads them. None without oneDNN."""
    if not hasattr(torch.ops.mkldnn, "_reorder_linear_weight"):
        return None
    packed = torch.ops.mkldnn._reorder_linear_weight(weight.float().contiguous(), 16)
    return lambda x: torch.ops.mkldnn._linear_pointwise(x, packed, bias, "none", [], "")


def half_size_product(weight: Tensor, bias: Tensor | None) -> Product | None:
    """float16 weights, which FBGEMM's kernel widens to float32 as it reads them.

    None without FBGEMM, or if float16 would change even one weight.
    """
    if torch.backends.quantized.engine not in ("x86", "fbgemm"):
        return None
    # Most checkpoints are bfloat16, which has fewer digits than float16 but a far wider range.
    # Multiplying by a power of two changes no digit, so move each row to the top of float16's
    # range, where there is most room below for its small weights, and move the result back.
    largest = weight.abs().amax(dim=1).float()  # [out]
    scale = torch.ldexp(torch.ones_like(largest), largest.frexp().exponent - 15)  # [out]
    scaled = weight.to(torch.float32, copy=True).div_(scale[:, None])
    for start in range(0, len(weight), 1024):  # in slices, to keep the peak memory down
        rows = slice(start, start + 1024)
        if not torch.equal(scaled[rows].half() * scale[rows, None], weight[rows].float()):
            return None
    if not largest.isfinite().all():  # FBGEMM would clamp an infinity, and hide it
        return None
    packed = torch.ops.quantized.linear_prepack_fp16(scaled.contiguous(), None)

    def product(x: Tensor) -> Tensor:
        y = torch.ops.quantized.linear_dynamic_fp16(x, packed).mul_(scale)
        return y if bias is None else y.add_(bias)

    return product


def _has_x86_vectors() -> bool:
    """The fast paths have been measured on AVX2 and AVX-512 only."""
    return torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
