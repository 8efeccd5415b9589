"""The PyTorch back end against textbook attention, and what its padding may cost."""

import random

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.attention.dense import PagedCase, make_spec
from tests.devices import CUDA
from tinyengine.attention.metadata import build_metadata
from tinyengine.attention.torch_backend import SHORT, TorchBackend, group_rows


@pytest.mark.parametrize(("group", "block_size"), [(1, 1), (3, 16), (7, 7)])
@pytest.mark.parametrize(
    ("computed", "query_lens"),
    [
        ([0, 0, 0], [20, 20, 3]),  # whole prompts
        ([9, 0], [20, 20]),  # a later chunk, in one group with a whole prompt
        ([0, 9], [20, 20]),
        ([300, 70, 40, 0, 5], [1, 1, 4, 1, 1]),
    ],
)
def test_one_pass(group, block_size, computed, query_lens):
    spec = make_spec("cpu", torch.float32, group, block_size=block_size)
    PagedCase(spec, computed, query_lens).check(TorchBackend(spec))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_window_that_crosses_block_edges(dtype):
    spec = make_spec("cpu", dtype)
    PagedCase(spec, [200, 15, 0], [1, 1, 1], steps=18).check_window(TorchBackend(spec), 18)


def test_off_the_cpu_each_query_head_gets_its_own_keys(monkeypatch):
    """A CPU that says that it is none runs those lines."""
    real, calls = torch.nn.functional.scaled_dot_product_attention, []

    def spy(q, k, v, *args, **options):
        calls.append((q.shape[1], k.shape[1], v.shape[1], options["enable_gqa"]))
        return real(q, k, v, *args, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", spy)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    spec = make_spec("cpu", torch.float32)
    PagedCase(spec, [9, 0], [20, 7]).check(TorchBackend(spec))
    assert set(calls) == {(6, 6, 6, False)}


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=CUDA)])
def test_cuda_needs_no_kernel_that_holds_every_score(device):
    spec = make_spec(device)
    with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.FLASH_ATTENTION]):
        PagedCase(spec, [9, 0], [20, 7]).check(TorchBackend(spec))


def test_a_decode_step_reads_at_most_twice_its_requests_own_keys():
    draw = random.Random(0)
    for _ in range(50):
        lens = sorted((int(2 ** draw.uniform(0, 12)) for _ in range(32)), reverse=True)
        metadata = build_metadata([n - 1 for n in lens], [1] * 32, [[1]] * 32, block_size=4096)
        groups = list(group_rows(metadata))
        assert [row for rows in groups for row in rows] == list(range(32))
        assert len(groups) <= 7
        assert all(lens[rows[0]] <= max(2 * lens[row], SHORT) for rows in groups for row in rows)
