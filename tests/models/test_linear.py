"""Each fast matrix product against float64 arithmetic on the same weights."""

import pytest
import torch

from tinyengine.models import linear
from tinyengine.models.linear import Linear, half_size_product, packed_product

x86 = pytest.mark.skipif(not linear._has_x86_vectors(), reason="needs AVX2 or AVX-512")


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def assert_is_the_product(layer, weight, bias, rows=5):
    x = randn(rows, 2 * weight.shape[1])[:, ::2]  # not contiguous
    expected = x.double() @ weight.double().T + (0 if bias is None else bias.double())
    torch.testing.assert_close(layer(x), expected.float(), rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("shape", [(1, 1), (37, 19), (1100, 530)])
@pytest.mark.parametrize("has_bias", [False, True])
def test_every_path_computes_in_float32(stored, shape, has_bias):
    weight = randn(*reversed(shape), dtype=stored).T  # as GPT-2 stores it
    bias = randn(shape[0], dtype=stored) if has_bias else None
    original = weight.clone()
    layer = Linear(weight, bias, torch.float32)
    for rows in (0, 1, 8, 150):
        assert_is_the_product(layer, original, bias, rows)
    assert torch.equal(weight, original)


@x86
def test_half_size_weights_are_exact_far_outside_float16s_range():
    row_sizes = torch.logspace(-20, 20, 41)[:, None]
    weight = (randn(41, 64) * row_sizes * torch.logspace(-6, 0, 64)).bfloat16()
    weight[3] = 0
    assert not torch.equal(weight.half().bfloat16(), weight)
    assert torch.equal(half_size_product(weight, None)(torch.eye(64)), weight.float().T)


@x86
@pytest.mark.parametrize("misfit", [1e-13, 1 + 2**-20, float("inf"), float("nan")])
def test_one_weight_that_float16_would_change_rules_it_out(misfit):
    weight = randn(1100, 8, dtype=torch.bfloat16).float()
    assert half_size_product(weight, None) is not None
    weight[-1, -1] = misfit
    assert half_size_product(weight, None) is None
    last_column = Linear(weight, None, torch.float32)(torch.eye(8))[-1]
    torch.testing.assert_close(last_column, weight[:, -1], rtol=0, atol=0, equal_nan=True)


@x86
def test_float32_weights_are_packed_unchanged():
    weight = randn(37, 19)
    assert torch.equal(packed_product(weight, None)(torch.eye(19)), weight.T)


def test_other_cpus_never_reach_the_x86_libraries(monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "SVE256")
    monkeypatch.delattr(linear, "half_size_product")
    monkeypatch.delattr(linear, "packed_product")
    weight, bias = randn(37, 19, dtype=torch.bfloat16), randn(37)
    assert_is_the_product(Linear(weight, bias, torch.float32), weight, bias)


def test_a_build_without_fbgemm_falls_back(monkeypatch):
    monkeypatch.setattr(type(torch.backends.quantized), "engine", "qnnpack")
    weight = randn(37, 19, dtype=torch.bfloat16)
    assert half_size_product(weight, None) is None
    assert_is_the_product(Linear(weight, None, torch.float32), weight, None)


@pytest.mark.parametrize(("device", "dtype"), [("meta", torch.float32), ("cpu", torch.float64)])
def test_other_devices_and_dtypes(device, dtype):
    layer = Linear(randn(37, 19, dtype=torch.bfloat16).to(device), randn(37).to(device), dtype)
    y = layer(randn(5, 19).to(device, dtype))
    assert (y.shape, y.dtype, y.device.type) == ((5, 37), dtype, device)
