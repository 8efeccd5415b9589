"""Build the runner."""

from tinyengine.config import EngineConfig
from tinyengine.loading.checkpoint import Checkpoint
from tinyengine.loading.compiled import load_compiled_model
from tinyengine.loading.loader import load_model
from tinyengine.runner.model_runner import ModelRunner
from tinyengine.startup.choices import attention_spec, choose_backend, choose_device, choose_graphs
from tinyengine.startup.memory import check_pool_fits, choose_num_blocks, working_memory


def load_runner(checkpoint: Checkpoint, config: EngineConfig) -> ModelRunner:
    max_model_len = checkpoint.max_model_len(config.max_model_len)
    device = choose_device(config.device)
    if config.graph_mode == "cuda" and device.type != "cuda":
        raise ValueError("graph_mode='cuda' needs a CUDA device; 'replay' runs anywhere")
    if config.compile and config.graph_mode == "replay":
        raise ValueError("graph_mode='replay' cannot record the kernels of compile=True")
    spec = attention_spec(checkpoint, config, device)
    if config.num_blocks:  # refuse it now, and not after minutes of loading
        check_pool_fits(config.num_blocks, spec, checkpoint.config.num_hidden_layers)
    load = load_compiled_model if config.compile else load_model
    model = load(checkpoint, spec.dtype, device)
    backend = choose_backend(config.attention_backend, spec, config.graph_mode)
    graphs = choose_graphs(config, model, backend, max_model_len)
    reserve = working_memory(config, model)
    num_blocks = choose_num_blocks(config, spec, len(model.layer_ids), max_model_len, reserve)
    return ModelRunner(model, config, max_model_len, num_blocks, backend, graphs)
