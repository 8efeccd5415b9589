"""What the Triton and FlashInfer kernels both ask of a graphics card."""

import torch

from tinyengine.attention.backend import AttentionSpec


def check_card(spec: AttentionSpec) -> None:
    if spec.device.type != "cuda":
        raise ValueError(f"its kernels need a CUDA device, not {spec.device}")
    major, minor = torch.cuda.get_device_capability(spec.device)
    if (major, minor) < (7, 5):
        raise ValueError(f"its kernels need compute capability 7.5 or later, not {major}.{minor}")
    if spec.dtype == torch.bfloat16 and major < 8:
        raise ValueError(f"bfloat16 needs compute capability 8.0 or later, not {major}.{minor}")
