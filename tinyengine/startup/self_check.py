"""The start-up check: small cases that cross a block edge, run the fast way and the plain way.

A wrong kernel or a stale graph does not crash. It writes fluent nonsense, so the engine tests
them before it trusts them. Each check raises if the two ways differ.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from tinyengine.attention.backend import AttentionBackend
from tinyengine.attention.metadata import advance_metadata, build_metadata, find_slots
from tinyengine.attention.torch_backend import TorchBackend
from tinyengine.config import EngineConfig, SamplingParams
from tinyengine.kernels.interface import ACTIVATIONS, Kernels
from tinyengine.kernels.torch_ops import TORCH_KERNELS
from tinyengine.protocol import NewRequest, ScheduledRequest, SchedulerOutput
from tinyengine.runner.device import upload
from tinyengine.runner.graphs import RunStep, StepGraphs
from tinyengine.runner.mega_step import Window
from tinyengine.runner.model_runner import ModelRunner
from tinyengine.runner.sampler import build_sampling_batch

STEPS = 4
NewRunner = Callable[[EngineConfig, int], ModelRunner]  # takes num_blocks; it has no graphs


def check_kernels(kernels: Kernels) -> None:
    """Compare every op with its PyTorch twin. That compiles them all, so no request has to."""
    torch.testing.assert_close(_run_ops(kernels), _run_ops(TORCH_KERNELS), atol=1e-4, rtol=1e-4)


def check_backend(backend: AttentionBackend) -> None:
    """Compare with the PyTorch back end in float32 on the CPU, on random keys and values."""
    spec = backend.spec
    reference = TorchBackend(replace(spec, dtype=torch.float32, device=torch.device("cpu")))
    tolerance = max(4 * torch.finfo(spec.dtype).eps, 1e-4)
    ours, expected = (_attend(one, spec.dtype) for one in (backend, reference))
    torch.testing.assert_close(ours, expected, atol=tolerance, rtol=tolerance)


def check_graphs(mode: str, new_runner: NewRunner, config: EngineConfig) -> None:
    """Compare a window of the real model, replayed, with the same window run eagerly."""
    config = replace(config, max_num_seqs=3, max_num_batched_tokens=4, mega_step_size=STEPS)
    (tokens, values), (eager_tokens, eager_values) = (
        _decode(partial(graphs, mode), new_runner, config) for graphs in (StepGraphs, _Uncaptured)
    )
    if tokens != eager_tokens:
        raise AssertionError(f"the graph gave tokens {tokens}, and eager mode {eager_tokens}")
    torch.testing.assert_close(values, eager_values, atol=0.02, rtol=0.02, equal_nan=True)


class _Uncaptured(StepGraphs):
    """Eager mode with a graph's padded shapes, so that both round alike."""

    def _capture(self, window: Window, step: RunStep) -> RunStep:
        return step


def _run_ops(kernels: Kernels) -> dict[str, object]:
    generator, dtype = torch.Generator().manual_seed(0), torch.float32

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=dtype)

    x, positions = random(11, 70), torch.arange(11) * 9
    rotation = kernels.rotation(positions, random(7), dtype)
    params = [
        SamplingParams(temperature=row % 3, top_k=9 * row, top_p=0.9, repetition_penalty=2)
        for row in range(11)
    ]
    tokens = kernels.sample(x, positions, build_sampling_batch(params, [range(30)] * 11, 70))
    results: dict[str, object] = {
        "add_norm": kernels.add_norm(x, random(11, 70), random(70), random(70), 0.1),
        "norm_rotate": kernels.norm_rotate(
            random(11, 3, 14), random(11, 1, 14), rotation, random(2, 14), 0.1
        ),
        "activate": [kernels.activate(x, function, True) for function in ACTIVATIONS.values()],
        "sample": tokens,
        "top_logprobs": kernels.top_logprobs(x, tokens, 3),
    }
    for stored in (torch.bfloat16, torch.float16, torch.float32):
        weight = kernels.pack(random(37, 70).to(stored), dtype)
        results[f"product of {stored}"] = kernels.product(x, weight, random(37))
    return results


@torch.inference_mode()
def _attend(backend: AttentionBackend, rounding: torch.dtype) -> Tensor:
    """The outputs of a mixed batch and then a window, for a long request and a new one."""
    spec, size, generator = backend.spec, backend.spec.block_size, torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        numbers = torch.randn(*shape, spec.head_dim, generator=generator)
        return numbers.to(rounding).to(spec.device, spec.dtype)

    edge = math.ceil(128 / size) * size  # far enough for the kernels to need several tiles
    width = math.ceil((edge + STEPS) / size)
    table = torch.arange(2 * width, 0, -1).view(width, 2).T.contiguous()  # interleaved, backwards
    known = find_slots(table, torch.tensor(0), torch.arange(edge - 4), size).to(spec.device)
    kv_cache = spec.new_kv_cache(1, 2 * width).fill_(torch.nan)
    kv_cache[0].flatten(1, 2).index_copy_(1, known, random(2, len(known), spec.num_kv_heads))

    heads = [spec.num_heads, spec.num_kv_heads, spec.num_kv_heads]
    mixed = upload(build_metadata([edge - 4, 0], [2, 3], table.numpy(), size), spec.device)
    decode = build_metadata([edge - 2, 3], [1, 1], table.numpy(), size, [edge + STEPS] * 2)
    decode = upload(decode, spec.device)
    outputs = []
    for metadata in [mixed] + [decode] * STEPS:
        inputs = random(len(metadata.positions), sum(heads)).split_with_sizes(heads, dim=1)
        outputs.append(backend.prepare(metadata, kv_cache)(0, *inputs))
        if metadata is decode:
            advance_metadata(decode, torch.ones(2, dtype=torch.bool, device=spec.device))
    return torch.cat(outputs).float().cpu()


def _decode(
    new_graphs: Callable[[torch.device], StepGraphs], new_runner: NewRunner, config: EngineConfig
) -> tuple[dict[int, list[int]], tuple[list[float], Tensor]]:
    """Three requests and a padding row: their tokens, their logprobs, and their own KV cache."""
    width = config.blocks_for(config.block_size + STEPS)
    runner = new_runner(config, 3 * width)
    runner.graphs, limit = new_graphs(runner.device), runner.max_model_len
    start = max(0, min(config.block_size - 2, limit - STEPS - 1))
    # Random keys and values stand in for the prompts'.
    runner.kv_cache.normal_(generator=torch.Generator(runner.device).manual_seed(0))
    new, scheduled = [], []
    for row in range(3):
        computed, blocks = start // (row + 1), list(range(1 + row, 1 + 3 * width, 3))
        params = SamplingParams(temperature=row, top_k=5, seed=row, logprobs=0)
        max_len = min(computed + 1 + STEPS - row, limit)
        new.append(NewRequest(row, [0] * (computed + 1), params, max_len))
        scheduled.append(
            ScheduledRequest(row, computed, 1, [], blocks[: config.blocks_for(max_len)])
        )
    output = runner.execute(SchedulerOutput(scheduled, new, num_steps=STEPS))
    logprobs = [p for steps in output.logprobs.values() for step in steps for p in step.values()]
    return output.sampled_token_ids, (logprobs, runner.kv_cache[:, :, 1:])  # all but the scratch
