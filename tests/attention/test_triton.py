"""The Triton kernels against dense attention: in the interpreter on a CPU, compiled on a GPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.attention.dense import PagedCase, make_spec
from tests.devices import need_dtype, need_triton, on_each_device

pytest.importorskip("triton")
from tinyengine.attention.triton_backend import TritonBackend  # noqa: E402

# name: (tokens already in the cache, new tokens), per request
BATCHES = {
    "decode": ([130, 64, 63, 15, 0], [1, 1, 1, 1, 1]),
    "split decode": ([300], [1]),
    "split decode, most splits empty": ([2], [1]),
    "mixed": ([70, 0, 0, 59, 16], [1, 1, 67, 22, 2]),
}


def check(device, batch, **spec_options):
    need_triton(device)
    spec = make_spec(device, **spec_options)
    need_dtype(device, spec.dtype)
    PagedCase(spec, *BATCHES[batch]).check(TritonBackend(spec))


@on_each_device
@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize("group", [1, 3, 7])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_kernels_match_dense_attention(device, batch, group, dtype):
    check(device, batch, group=group, dtype=dtype)


@on_each_device
@pytest.mark.parametrize("batch", ["split decode", "mixed"])
@pytest.mark.parametrize(("head_dim", "block_size"), [(16, 1), (24, 5), (80, 48), (256, 256)])
def test_any_head_size_and_block_size(device, batch, head_dim, block_size):
    check(device, batch, head_dim=head_dim, block_size=block_size, group=2)


@on_each_device
@pytest.mark.parametrize("group", [20, 71])
def test_groups_wider_than_a_tile(device, group):
    check(device, "decode", group=group, kv_heads=1)


@on_each_device
@pytest.mark.parametrize("batch", BATCHES)
def test_bfloat16_is_right_on_a_gpu_and_refused_in_the_interpreter(device, batch):
    if device == "cuda":
        check(device, batch, dtype=torch.bfloat16)
    else:
        with pytest.raises(ValueError, match="interpreter multiplies bfloat16 wrongly"):
            check(device, batch, dtype=torch.bfloat16)


@on_each_device
@pytest.mark.parametrize("batch", BATCHES)
def test_the_small_tiles_of_a_card_without_tensor_cores(device, batch):
    need_triton(device)
    spec = make_spec(device, head_dim=128, kv_heads=1)
    backend = TritonBackend(spec)
    backend.has_tensor_cores = False
    PagedCase(spec, *BATCHES[batch]).check(backend)


@on_each_device
def test_a_window_that_crosses_blocks_and_tiles(device):
    need_triton(device)
    spec = make_spec(device, block_size=4, kv_heads=1)
    PagedCase(spec, [61, 2], [1, 1], steps=6).check_window(TritonBackend(spec), steps=6)


@on_each_device
def test_a_batch_too_large_to_split(device):
    need_triton(device)
    spec = make_spec(device)
    backend = TritonBackend(spec)
    PagedCase(spec, range(backend.num_cores), [1] * backend.num_cores).check(backend)


@pytest.mark.parametrize("batch", BATCHES)
def test_no_launch_needs_a_value_from_the_device(batch):
    spec = make_spec("meta")
    case = PagedCase(spec, *BATCHES[batch])
    query, key, value = torch.empty(
        len(case.metadata.positions), 10, 64, dtype=spec.dtype, device="meta"
    ).split(case.heads, dim=1)
    output = TritonBackend(spec).bind(case.metadata, case.kv_cache)(0, query, key, value)
    assert (output.shape, output.dtype, output.is_meta) == (query.shape, query.dtype, True)


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"dtype": torch.float64}, "float64"), ({"head_dim": 8}, "not 8"), ({"head_dim": 512}, "512")],
)
def test_refusals_name_their_cause(options, cause):
    with pytest.raises(ValueError, match=cause):
        TritonBackend(make_spec("cpu", **options))


def test_a_cpu_without_the_interpreter_is_told_how_to_turn_it_on():
    # Setting the variable after Triton's import is too late, and must get the same answer.
    code = (
        "import os, triton; os.environ['TRITON_INTERPRET'] = '1'\n"
        "from tests.attention.dense import make_spec\n"
        "from tinyengine.attention.triton_backend import TritonBackend\n"
        "TritonBackend(make_spec('cpu'))"
    )
    result = subprocess.run(
        [sys.executable, "-c", code],
        env={**os.environ, "TRITON_INTERPRET": "0"},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert "ValueError" in result.stderr
    assert "start Python with TRITON_INTERPRET=1" in result.stderr
