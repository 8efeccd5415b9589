"""Settle the options that were left at "auto"."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import torch

from tinyengine.attention.backend import AttentionBackend, AttentionSpec
from tinyengine.attention.flashinfer_backend import FlashInferBackend
from tinyengine.attention.torch_backend import TorchBackend
from tinyengine.config import EngineConfig
from tinyengine.interrupts import uninterrupted
from tinyengine.kernels.interface import Kernels
from tinyengine.kernels.torch_ops import TORCH_KERNELS
from tinyengine.loading.checkpoint import Checkpoint
from tinyengine.models.base import Model
from tinyengine.runner.graphs import CpuGraphs, StepGraphs
from tinyengine.startup.self_check import NewRunner, check_backend, check_graphs, check_kernels

T = TypeVar("T")


def choose_device(name: str) -> torch.device:
    count = torch.cuda.device_count()
    device = torch.device(("cuda" if count else "cpu") if name == "auto" else name)
    if device.type != "cuda":
        return device
    if (device.index or 0) >= count:
        raise ValueError(f"device={name!r}, but PyTorch sees {count} CUDA devices; try 'cpu'")
    return device if device.index is not None else torch.device("cuda", torch.cuda.current_device())


def choose_dtype(name: str, device: torch.device) -> torch.dtype:
    if name != "auto":
        dtype: torch.dtype = getattr(torch, name)
        return dtype
    if device.type != "cuda":
        return torch.float32
    return torch.bfloat16 if torch.cuda.get_device_capability(device) >= (8, 0) else torch.float16


def attention_spec(
    checkpoint: Checkpoint, config: EngineConfig, device: torch.device
) -> AttentionSpec:
    model, dtype = checkpoint.config, choose_dtype(config.dtype, device)
    heads = model.num_attention_heads, model.num_key_value_heads, model.head_dim
    return AttentionSpec(*heads, config.block_size, dtype, device)


def is_gpu(device: torch.device) -> bool:
    return device.type == "cuda"


def is_all_numba(model: Model, backend: AttentionBackend) -> bool:
    return model.kernels.name == "numba" and backend.is_numba


def choose_kernels(name: str, dtype: torch.dtype, device: torch.device) -> Kernels:
    def load() -> Kernels:
        with uninterrupted():
            from tinyengine.kernels.cpu import numba_kernels

        check_kernels(numba_kernels())
        return numba_kernels()

    return _try_numba(load, "kernels", name, dtype, device) or TORCH_KERNELS


def choose_backend(name: str, spec: AttentionSpec, graph_mode: str = "off") -> AttentionBackend:
    def load() -> AttentionBackend:
        with uninterrupted():
            from tinyengine.attention.numba_backend import NumbaBackend

        check_backend(NumbaBackend(spec))
        return NumbaBackend(spec)

    if ours := _try_numba(load, "attention_backend", name, spec.dtype, spec.device):
        return ours
    # Triton comes first: it compiles in seconds, and splits a small batch's long contexts.
    automatic = ["triton", "flashinfer"] if is_gpu(spec.device) else []
    for candidate in {"auto": automatic, "torch": []}.get(name, [name]):
        try:
            backend = _new_backend(candidate, spec, graph_mode)
        except Exception as error:
            if name != "auto":
                raise
            if not isinstance(error, ValueError):  # not a refusal, but a broken installation
                warnings.warn(f"{candidate} did not load: {error!r}; falling back", stacklevel=2)
            continue
        option = f"attention_backend={candidate!r}"
        if not is_gpu(spec.device) or _passes(partial(check_backend, backend), option, name):
            return backend
    return TorchBackend(spec)


def choose_graphs(
    config: EngineConfig, model: Model, backend: AttentionBackend, new_runner: NewRunner
) -> StepGraphs | None:
    mode, on_gpu = config.graph_mode, is_gpu(model.device)
    # On a CPU a replay pays only if the step is all launches: recording a PyTorch op saves nothing.
    if is_all_numba(model, backend) and mode in ("auto", "replay"):
        return CpuGraphs(optional=mode == "auto")
    if mode == "auto":
        mode = "cuda" if on_gpu else "off"
    if mode == "off":
        return None
    check = partial(check_graphs, mode, new_runner, config)
    if on_gpu and not _passes(check, f"graph_mode={mode!r}", config.graph_mode):
        return None
    return StepGraphs(mode, model.device)


def _new_backend(name: str, spec: AttentionSpec, graph_mode: str) -> AttentionBackend:
    """ValueError if the back end is not installed, or cannot take this model or device."""
    try:
        if name == "triton":
            with uninterrupted():
                from tinyengine.attention.triton_backend import TritonBackend

            return TritonBackend(spec)
        if graph_mode == "replay":
            raise ValueError("graph_mode='replay' cannot record its launches")
        with uninterrupted():  # it imports FlashInfer
            return FlashInferBackend(spec)
    except ValueError as error:
        raise ValueError(f"attention_backend={name!r}: {error}") from None
    except ModuleNotFoundError as error:
        raise ValueError(
            f"attention_backend={name!r} needs {error.name}: on Linux, install the `cuda` extra"
        ) from error


def _try_numba(
    load: Callable[[], T], option: str, asked_for: str, dtype: torch.dtype, device: torch.device
) -> T | None:
    """What `load` imports, compiles and checks; or None, if something else should be used."""
    is_suitable = dtype == torch.float32 and device.type == "cpu" and not is_gpu(device)
    if asked_for == "numba" and not is_suitable:
        raise ValueError(f"{option}='numba' takes float32 on a CPU, not {dtype} on {device}")
    if asked_for not in ("auto", "numba") or not is_suitable:
        return None
    loaded: list[T] = []
    _passes(lambda: loaded.append(load()), f"{option}='numba'", asked_for)
    return loaded[0] if loaded else None


def _passes(check: Callable[[], object], option: str, asked_for: str) -> bool:
    """Run a start-up check. A failure warns under "auto", and raises for an explicit choice."""
    try:
        check()
    except Exception as error:
        message = f"{option} failed its start-up check: {type(error).__name__}: {error}"
        if asked_for != "auto":
            raise RuntimeError(message) from error
        warnings.warn(f"{message}\nFalling back to a slower way.", stacklevel=2)
        return False
    return True
