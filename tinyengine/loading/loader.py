"""Build a model, or one pipeline stage of it, from a checkpoint."""

import torch

from tinyengine.kernels.interface import Kernels
from tinyengine.kernels.torch_ops import TORCH_KERNELS
from tinyengine.loading.checkpoint import Checkpoint
from tinyengine.loading.families import FAMILIES
from tinyengine.loading.weights import Weights
from tinyengine.models.base import Model


def load_model(
    checkpoint: Checkpoint,
    dtype: torch.dtype,
    device: torch.device,
    layer_ids: range | None = None,
    kernels: Kernels = TORCH_KERNELS,
) -> Model:
    config = checkpoint.config
    family = FAMILIES[config.model_type].model
    all_layers = range(config.num_hidden_layers)

    # A dry run finds a missing, misshapen or extra tensor before gigabytes are read.
    dry_run = Weights(checkpoint.weight_files, dtype, torch.device("meta"))
    family(config, dry_run, TORCH_KERNELS, all_layers)
    dry_run.check_all_used()
    weights = Weights(checkpoint.weight_files, dtype, device)
    return family(config, weights, kernels, all_layers if layer_ids is None else layer_ids)
