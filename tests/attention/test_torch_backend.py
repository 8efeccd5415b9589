"""The PyTorch back end against textbook attention, and what its padding may cost."""

import random

import pytest
import torch

from tests.attention.dense import PagedCase, make_spec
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


def test_a_decode_step_reads_at_most_twice_its_requests_own_keys():
    draw = random.Random(0)
    for _ in range(50):
        lens = sorted((int(2 ** draw.uniform(0, 12)) for _ in range(32)), reverse=True)
        metadata = build_metadata([n - 1 for n in lens], [1] * 32, [[1]] * 32, block_size=4096)
        groups = list(group_rows(metadata))
        assert [row for rows in groups for row in rows] == list(range(32))
        assert len(groups) <= 7
        assert all(lens[rows[0]] <= max(2 * lens[row], SHORT) for rows in groups for row in rows)
