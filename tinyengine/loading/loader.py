"""Build a model, or one pipeline stage of it, from a checkpoint."""

import torch

from tinyengine.loading.checkpoint import Checkpoint
from tinyengine.loading.weights import Weights
from tinyengine.models.base import Model
from tinyengine.models.gpt2 import GPT2
from tinyengine.models.linear import Linear
from tinyengine.models.llama import Llama


def load_model(
    checkpoint: Checkpoint,
    dtype: torch.dtype,
    device: torch.device,
    layer_ids: range | None = None,
    make_linear: type[Linear] = Linear,
) -> Model:
    config = checkpoint.config
    family = GPT2 if config.model_type == "gpt2" else Llama
    all_layers = range(config.num_hidden_layers)

    # A dry run finds a missing, misshapen or extra tensor before gigabytes are read.
    dry_run = Weights(checkpoint.weight_files, dtype, torch.device("meta"))
    family(config, dry_run, all_layers)
    dry_run.check_all_used()
    weights = Weights(checkpoint.weight_files, dtype, device)
    weights.make_linear = make_linear
    return family(config, weights, all_layers if layer_ids is None else layer_ids)
