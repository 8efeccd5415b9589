"""Settle the options that were left at "auto", and build the runner."""

import torch

from tinyengine.attention.backend import AttentionBackend, AttentionSpec
from tinyengine.attention.torch_backend import TorchBackend
from tinyengine.config import EngineConfig
from tinyengine.models.base import Model
from tinyengine.models.checkpoint import Checkpoint
from tinyengine.models.loader import load_model
from tinyengine.runner.graphs import StepGraphs
from tinyengine.runner.memory import choose_num_blocks
from tinyengine.runner.model_runner import ModelRunner


def load_runner(checkpoint: Checkpoint, config: EngineConfig) -> ModelRunner:
    max_model_len = checkpoint.max_model_len(config.max_model_len)
    device = choose_device(config.device)
    graphs = choose_graphs(config.graph_mode, device)
    model = load_model(checkpoint, choose_dtype(config.dtype, device), device)
    backend = choose_backend(config.attention_backend, attention_spec(model, config))
    num_blocks = choose_num_blocks(config, backend.spec, len(model.layer_ids), max_model_len)
    return ModelRunner(model, config, max_model_len, num_blocks, backend, graphs)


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


def attention_spec(model: Model, config: EngineConfig) -> AttentionSpec:
    heads = (model.num_heads, model.num_kv_heads, model.head_dim)
    return AttentionSpec(*heads, config.block_size, model.dtype, model.device)


def choose_backend(name: str, spec: AttentionSpec) -> AttentionBackend:
    if name == "triton":
        from tinyengine.attention.triton_backend import TritonBackend

        return TritonBackend(spec)
    if name == "flashinfer":
        from tinyengine.attention.flashinfer_backend import FlashInferBackend

        return FlashInferBackend(spec)
    return TorchBackend(spec)


def choose_graphs(mode: str, device: torch.device) -> StepGraphs | None:
    if mode == "auto":
        mode = "cuda" if device.type == "cuda" else "off"
    if mode == "cuda" and device.type != "cuda":
        raise ValueError("graph_mode='cuda' needs a CUDA device; 'replay' runs anywhere")
    return None if mode == "off" else StepGraphs(mode, device)
