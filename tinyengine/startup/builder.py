"""Build the runner."""

from tinyengine.config import EngineConfig
from tinyengine.loading.checkpoint import Checkpoint
from tinyengine.loading.loader import load_model
from tinyengine.runner.device import plain_torch
from tinyengine.runner.model_runner import ModelRunner
from tinyengine.startup.choices import (
    attention_spec,
    choose_backend,
    choose_device,
    choose_graphs,
    choose_kernels,
)
from tinyengine.startup.memory import check_pool_fits, choose_num_blocks, working_memory


@plain_torch()
def load_runner(checkpoint: Checkpoint, config: EngineConfig) -> ModelRunner:
    max_model_len = checkpoint.max_model_len(config.max_model_len)
    device = choose_device(config.device)
    if config.graph_mode == "cuda" and device.type != "cuda":
        raise ValueError("graph_mode='cuda' needs a CUDA device; 'replay' runs anywhere")
    spec = attention_spec(checkpoint, config, device)
    if config.num_blocks:  # refuse it now, and not after minutes of loading
        check_pool_fits(config.num_blocks, spec, checkpoint.config.num_hidden_layers)
    kernels = choose_kernels(config.kernels, spec.dtype, device)
    backend = choose_backend(config.attention_backend, spec, config.graph_mode)
    model = load_model(checkpoint, spec.dtype, device, kernels=kernels)
    graphs = choose_graphs(config, model, backend, max_model_len)
    reserve = working_memory(config, model)
    num_blocks = choose_num_blocks(config, spec, len(model.layer_ids), max_model_len, reserve)
    return ModelRunner(model, config, max_model_len, num_blocks, backend, graphs)
