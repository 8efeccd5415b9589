"""Attention through our own Triton kernels: which one to launch, and on what grid."""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.torch_version import TorchVersion

from tinyengine.attention import triton_kernels as kernels
from tinyengine.attention.backend import Attend, AttentionBackend, AttentionSpec
from tinyengine.attention.card import check_card
from tinyengine.attention.metadata import AttentionMetadata

MAX_SPLITS = 16


class TritonBackend(AttentionBackend):
    def __init__(self, spec: AttentionSpec) -> None:
        super().__init__(spec)
        if spec.dtype not in (torch.float16, torch.bfloat16, torch.float32):
            raise ValueError(f"Triton takes float16, bfloat16 or float32, not {spec.dtype}")
        if not 16 <= spec.head_dim <= 256:
            raise ValueError(f"Triton takes head sizes from 16 to 256, not {spec.head_dim}")
        _check_interpreter(spec)
        self.num_cores = 4  # in the interpreter: few, since it runs one program at a time
        if spec.device.type == "cuda":
            check_card(spec)
            self.num_cores = torch.cuda.get_device_properties(spec.device).multi_processor_count

    def prepare(self, metadata: AttentionMetadata, kv_cache: Tensor) -> Attend:
        spec, m = self.spec, metadata
        num_tokens, num_requests = len(m.positions), len(m.seq_lens)
        group, rows = spec.num_heads // spec.num_kv_heads, tile_size(spec.head_dim, spec.dtype)
        owners, splits = None, 1
        if num_tokens == num_requests and group <= rows:
            # A small batch would leave most of the GPU idle, so each context is split among
            # several programs: a power of two of them, enough for up to two on each core.
            while splits < MAX_SPLITS and num_tokens * spec.num_kv_heads * splits <= self.num_cores:
                splits *= 2
        else:
            owners = find_owners(m.query_start_loc, num_tokens, group, rows)

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            tables = m.slot_mapping, m.block_table, m.seq_lens, m.query_start_loc
            return paged_attention(query, key, value, kv_cache, layer, *tables, owners, splits)

        return attend


def tile_size(head_dim: int, dtype: torch.dtype) -> int:
    """Rows in a tile of queries, keys or values.

    A tile takes 16 KiB at most, to fit the smallest card's shared memory. Narrow heads count as
    128 wide, since the scores of a longer tile would not fit in registers.
    """
    return 2**14 // (max(128, _padded(head_dim)) * dtype.itemsize)


def find_owners(query_start_loc: Tensor, num_tokens: int, group: int, rows: int) -> Tensor:
    """The request that each query tile belongs to.

    Each request gets one tile more than its share, for the remainder. That can leave a tile spare,
    but their number then depends on the batch's shape alone. For 1, 9 and 2 tokens:

    >>> find_owners(torch.tensor([0, 1, 10, 12]), num_tokens=12, group=1, rows=4).tolist()
    [0, 1, 1, 1, 2, 2]
    """
    num_requests, device = len(query_start_loc) - 1, query_start_loc.device
    first_tiles = query_start_loc[:-1] * group // rows + torch.arange(num_requests, device=device)
    tiles = torch.arange(num_tokens * group // rows + num_requests, device=device)
    return torch.searchsorted(first_tiles, tiles, right=True) - 1


# PyTorch cannot see a bare Triton launch. As an op, it can be recorded, compiled and run on `meta`.
@torch.library.custom_op("tinyengine::paged_attention", mutates_args=["kv_cache"])
def paged_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    kv_cache: Tensor,
    layer: int,
    slot_mapping: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    query_start_loc: Tensor,
    owners: Tensor | None,
    splits: int,
) -> Tensor:
    """Store the keys and values, then attend: by the mixed kernel if given `owners`."""
    num_tokens, heads, head_dim = query.shape
    block_size, kv_heads = kv_cache.shape[3:5]
    group, tile = heads // kv_heads, tile_size(head_dim, query.dtype)
    caches = kv_cache[layer].unbind()
    inputs = (*_strided(query), *caches, block_table, block_table.stride(0), seq_lens)
    head = {"HEAD_DIM": head_dim, "DIM": _padded(head_dim)}
    sizes = {"GROUP": group, "KV_HEADS": kv_heads, "BLOCK_SIZE": block_size, "TILE": tile, **head}
    output = query.new_empty(query.shape)

    with torch.cuda.device_of(query):  # Triton launches on the current device, not the tensors'
        kernels.write_kv_kernel[num_tokens, kv_heads](
            *_strided(key), *_strided(value), *caches, slot_mapping, kv_heads, **head, num_warps=1
        )
        if owners is not None:
            kernels.mixed_kernel[len(owners), kv_heads](
                output, *inputs, query_start_loc, owners, **sizes, ROWS=tile
            )
            return output
        parts = output if splits == 1 else query.new_empty(num_tokens, heads, splits, head_dim)
        log_totals = query.new_empty((num_tokens, heads, splits), dtype=torch.float32)
        kernels.decode_kernel[num_tokens, kv_heads, splits](
            parts, log_totals, *inputs, **sizes, ROWS=_padded(group)
        )
        if splits > 1:
            kernels.merge_kernel[(num_tokens * heads,)](output, parts, log_totals, splits, **head)
    return output


@paged_attention.register_fake
def _(query: Tensor, *others: object) -> Tensor:
    return query.new_empty(query.shape)


def _padded(size: int) -> int:
    """The next size that `tl.dot` takes."""
    return max(16, 1 << (size - 1).bit_length())


def _strided(heads: Tensor) -> tuple[Tensor, int, int]:
    return heads, heads.stride(0), heads.stride(1)


def _check_interpreter(spec: AttentionSpec) -> None:
    # `triton.jit` reads the variable when it is applied: to Triton's own functions, then to ours.
    if any(isinstance(f, triton.JITFunction) for f in (tl.cdiv, kernels.decode_kernel)):
        if spec.device.type == "cpu":
            raise ValueError(
                "on a CPU, Triton runs only in its interpreter, which must be on before Triton is "
                "imported: start Python with TRITON_INTERPRET=1 in the environment"
            )
    elif spec.device.type == "cuda":
        raise ValueError("Triton's interpreter is on: unset TRITON_INTERPRET to run on the GPU")
    elif spec.dtype == torch.bfloat16:
        raise ValueError("Triton's interpreter multiplies bfloat16 wrongly: use float16 or float32")
    elif TorchVersion(triton.__version__) < "3.7" and TorchVersion(np.__version__) >= "2.4":
        raise ValueError("with NumPy 2.4 or later, Triton's interpreter needs Triton 3.7 or later")
