"""The FlashInfer back end. On a CPU its wrappers are real and its kernels are not."""

import pytest
import torch

from tests.attention.dense import TOLERANCE, PagedCase, make_spec
from tests.attention.flashinfer_stand_in import need_flashinfer
from tests.devices import need_dtype, on_each_device
from tinyengine.attention.flashinfer_backend import FlashInferBackend, Pages
from tinyengine.attention.metadata import build_metadata
from tinyengine.attention.torch_backend import TorchBackend


@on_each_device
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("group", [1, 3, 7])
def test_sixteen_steps_across_pages_give_the_torch_back_ends_result(
    device, dtype, group, monkeypatch
):
    need_flashinfer(device, monkeypatch)
    need_dtype(device, dtype)
    spec = make_spec(device, dtype, group)
    ours, reference = (
        PagedCase(spec, [250, 120, 36, 14, 0], [1] * 5, steps=16).check_window(backend, steps=16)
        for backend in (FlashInferBackend(spec), TorchBackend(spec))
    )
    torch.testing.assert_close(ours, reference, atol=2 * TOLERANCE[dtype], rtol=0)


@on_each_device
@pytest.mark.parametrize("block_size", [1, 5, 16])
def test_one_back_end_serves_batches_of_changing_shape(device, block_size, monkeypatch):
    need_flashinfer(device, monkeypatch)
    spec = make_spec(device, block_size=block_size)
    backend = FlashInferBackend(spec)
    for computed, query_lens in [
        ([3, 1], [1, 1]),
        ([70, 0, 0, 59, 16], [1, 1, 67, 22, 2]),
        ([400, 300], [1, 1]),  # as many requests as before, and a far wider table
        ([0], [9]),
        ([2, 3], [1, 1]),
    ]:
        PagedCase(spec, computed, query_lens).check(backend)


def test_decoding_is_planned_once(monkeypatch):
    need_flashinfer("cpu", monkeypatch)
    spec = make_spec("cpu")
    backend = FlashInferBackend(spec)
    PagedCase(spec, [20, 5], [1, 1]).check(backend)
    monkeypatch.delattr("flashinfer.BatchDecodeWithPagedKVCacheWrapper.plan")
    PagedCase(spec, [30, 14], [1, 1], steps=4).check_window(backend, steps=4)


def test_a_planted_split_plan_is_caught(monkeypatch):
    need_flashinfer("cpu", monkeypatch)
    from flashinfer import BatchDecodeWithPagedKVCacheWrapper as Wrapper

    plan = Wrapper.plan
    monkeypatch.setattr(Wrapper, "plan", lambda *a, disable_split_kv, **k: plan(*a, **k))
    spec = make_spec("cpu")
    with pytest.raises(AssertionError, match="not close"):
        PagedCase(spec, [120], [1], steps=16).check_window(FlashInferBackend(spec), steps=16)


def test_page_lists_are_updated_without_a_value_from_the_device():
    metadata = PagedCase(make_spec("meta"), [30, 14], [1, 1]).metadata
    pages = Pages.new(2, 4, torch.device("meta"))
    pages.update(metadata)
    assert all(tensor.is_meta and tensor._version > 0 for tensor in pages)


def test_page_lists_hold_a_full_table_whose_requests_share_blocks():
    pages = Pages.new(2, 2, torch.device("cpu"))
    pages.update(build_metadata([7, 7], [1, 1], [[1, 2], [1, 3]], block_size=4))
    assert [t.tolist() for t in pages] == [[0, 2, 4], [1, 2, 1, 3, 0], [4, 4]]


@pytest.mark.parametrize(
    ("device", "capability", "options", "cause"),
    [
        ("cuda", (9, 0), {"dtype": torch.float32}, "not torch.float32"),
        ("cuda", (9, 0), {"head_dim": 80}, "not 80"),
        ("cuda", (7, 0), {}, "7.5 or later, not 7.0"),
        ("cuda", (7, 5), {"dtype": torch.bfloat16}, "bfloat16 needs compute capability 8.0"),
        ("cpu", None, {}, "need a CUDA device"),
    ],
)
def test_refusals_name_their_cause(device, capability, options, cause, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    with pytest.raises(ValueError, match=cause):
        FlashInferBackend(make_spec(device, **options))


def test_an_old_flashinfer_is_refused(monkeypatch):
    need_flashinfer("cpu", monkeypatch)
    monkeypatch.setattr("flashinfer.__version__", "0.7.7")
    with pytest.raises(ValueError, match="0.7.8 or later"):
        FlashInferBackend(make_spec("cpu"))
