"""One test body for both devices, so that CI runs the code of the tests that need a GPU."""

import os

import pytest
import torch

HAS_CUDA = torch.cuda.is_available()
CUDA = [pytest.mark.gpu, pytest.mark.skipif(not HAS_CUDA, reason="needs a CUDA device")]
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=CUDA)])


def need_triton(device):
    pytest.importorskip("triton")
    if device == "cpu" and HAS_CUDA and os.environ.get("TRITON_INTERPRET") != "1":
        pytest.skip("Triton's interpreter is off, so that the GPU can be tested")


def need_dtype(device, dtype):
    if dtype == torch.bfloat16 and device == "cuda" and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this card has no bfloat16")
