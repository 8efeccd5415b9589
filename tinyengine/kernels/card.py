"""What a graphics card must be: for PyTorch to use it at all, and for Triton and FlashInfer."""

import re

import torch


def why_unusable(index: int) -> str | None:
    """None if PyTorch can run on this card. It also counts cards that it cannot run on."""
    if not torch.cuda.is_available():
        return f"the driver does not work with this PyTorch's CUDA {torch.version.cuda}; update it"
    major, minor = torch.cuda.get_device_capability(index)
    built = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    for kind, *version in built:
        # Machine code runs within its own generation, and PTX on any later card.
        is_old_enough = tuple(map(int, version)) <= (major, minor)
        if is_old_enough and (kind == "compute" or int(version[0]) == major):
            return None
    if not built:  # ROCm names its cards in another way
        return None
    return (
        f"this PyTorch was not built for compute capability {major}.{minor}; install one that was"
    )


def check_card(dtype: torch.dtype, device: torch.device) -> None:
    if device.type != "cuda":
        raise ValueError(f"its kernels need a CUDA device, not {device}")
    major, minor = torch.cuda.get_device_capability(device)
    if (major, minor) < (7, 5):
        raise ValueError(f"its kernels need compute capability 7.5 or later, not {major}.{minor}")
    if dtype == torch.bfloat16 and major < 8:
        raise ValueError(f"bfloat16 needs compute capability 8.0 or later, not {major}.{minor}")
