"""Each op in PyTorch, for any device and dtype. These are the definitions: read them first."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from tinyengine.kernels.interface import Kernels
from tinyengine.kernels.torch_sampler import sample, top_logprobs

FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
}


def pack(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """A checkpoint's matrix [out, in], in the form that `product` wants."""
    return weight.to(dtype).contiguous()


def product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """x [T, in] -> x @ weight.T + bias [T, out]"""
    return F.linear(x, weight, bias)


def add_norm(
    hidden: Tensor, update: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    """hidden + update [T, hidden], and its norm: LayerNorm if there is a bias, else RMSNorm."""
    if update is not None:
        hidden = hidden + update
    if bias is None:
        return hidden, F.rms_norm(hidden, weight.shape, weight, eps)
    return hidden, F.layer_norm(hidden, weight.shape, weight, bias, eps)


def rotation(positions: Tensor, frequencies: Tensor, dtype: torch.dtype) -> Tensor:
    """[T], [half] -> [T, 2, half] the cosine and sine of each angle, for all layers to share."""
    angles = positions[:, None] * frequencies
    return torch.stack([angles.cos(), angles.sin()], dim=1).to(dtype)


def norm_rotate(
    query: Tensor, key: Tensor, rotation: Tensor, norms: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    """RoPE turns each pair of channels (i, i + half) of query and key [T, heads, head_dim].

    Given `norms` [2, head_dim], the query's weights and the key's, RMSNorm comes first.
    """
    if norms is not None:
        query = F.rms_norm(query, norms.shape[1:], norms[0], eps)
        key = F.rms_norm(key, norms.shape[1:], norms[1], eps)
    heads = torch.cat([query, key], dim=1)
    (x, y), (cos, sin) = heads.chunk(2, dim=-1), rotation.chunk(2, dim=1)
    heads = torch.cat([(x * cos).addcmul_(y, sin, value=-1), (y * cos).addcmul_(x, sin)], dim=-1)
    return heads[:, : query.shape[1]], heads[:, query.shape[1] :]


def activate(x: Tensor, function: str, gated: bool) -> Tensor:
    """function(x), or if `gated`, function(gate) * up, where those are the halves of x [T, 2n]."""
    if not gated:
        return FUNCTIONS[function](x)
    gate, up = x.chunk(2, dim=-1)
    return FUNCTIONS[function](gate) * up


TORCH_KERNELS = Kernels(
    "torch", pack, product, add_norm, rotation, norm_rotate, activate, sample, top_logprobs
)
