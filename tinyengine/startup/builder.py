"""The one builder: for an engine in one process, and for each stage of a pipeline."""

from collections.abc import Callable

from tinyengine.attention.backend import AttentionBackend
from tinyengine.config import EngineConfig
from tinyengine.loading.checkpoint import Checkpoint
from tinyengine.loading.loader import load_model
from tinyengine.models.base import Model
from tinyengine.runner.device import plain_torch
from tinyengine.runner.model_runner import ModelRunner
from tinyengine.runner.overlap import OverlapRunner
from tinyengine.scheduler.overlap import OverlapScheduler
from tinyengine.scheduler.scheduler import Scheduler
from tinyengine.startup.choices import (
    attention_spec,
    choose_backend,
    choose_device,
    choose_graphs,
    choose_kernels,
)
from tinyengine.startup.memory import check_pool_fits, choose_num_blocks, working_memory


def new_scheduler(config: EngineConfig, num_blocks: int) -> Scheduler:
    return (OverlapScheduler if config.async_scheduling else Scheduler)(config, num_blocks)


@plain_torch()
def load_runner(
    checkpoint: Checkpoint,
    config: EngineConfig,
    runner_class: type[ModelRunner] | None = None,
    layer_ids: range | None = None,
    num_sharing: int = 1,
    agree_on_blocks: Callable[[int], int] = lambda num_blocks: num_blocks,
) -> ModelRunner:
    """A stage also gives its class, its layers, how many share its device, and a way to agree."""
    num_layers = checkpoint.config.num_hidden_layers
    layer_ids = layer_ids or range(num_layers)
    max_model_len = checkpoint.max_model_len(config.max_model_len)
    device = choose_device(config.device)
    if config.graph_mode == "cuda" and device.type != "cuda":
        raise ValueError("graph_mode='cuda' needs a CUDA device; 'replay' runs anywhere")
    spec = attention_spec(checkpoint, config, device)
    if config.num_blocks:  # refuse it now, and not after minutes of loading
        check_pool_fits(config.num_blocks, spec, len(layer_ids))
    kernels = choose_kernels(config.kernels, spec.dtype, device)
    backend = choose_backend(config.attention_backend, spec, config.graph_mode)
    model = load_model(checkpoint, spec.dtype, device, layer_ids, kernels)

    # Stages that share a device must leave room for each other's part of the cache.
    cached_layers = min(num_layers, num_sharing * len(layer_ids))
    reserve = num_sharing * working_memory(config, model)
    room = choose_num_blocks(config, spec, cached_layers, max_model_len, reserve)
    return assemble(model, config, max_model_len, agree_on_blocks(room), backend, runner_class)


def assemble(
    model: Model,
    config: EngineConfig,
    max_model_len: int,
    num_blocks: int,
    backend: AttentionBackend,
    runner_class: type[ModelRunner] | None = None,
) -> ModelRunner:
    kind = runner_class or (OverlapRunner if config.async_scheduling else ModelRunner)

    def new_runner(config: EngineConfig, num_blocks: int) -> ModelRunner:
        return kind(model, config, max_model_len, num_blocks, backend)

    graphs = choose_graphs(config, model, backend, new_runner)
    return kind(model, config, max_model_len, num_blocks, backend, graphs)
