"""Build a model, or one pipeline stage of it, from a checkpoint."""

import torch

from tinyengine.kernels.interface import Kernels
from tinyengine.kernels.torch import TORCH_KERNELS
from tinyengine.loading.checkpoint import Checkpoint
from tinyengine.loading.weights import Weights
from tinyengine.models import FAMILIES
from tinyengine.models.base import Model
from tinyengine.utils.progress import ProgressBar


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
    dry_run, sizes = Weights(checkpoint.weight_files, dtype, torch.device("meta")), list[int]()
    dry_run.on_read = sizes.append
    family(config, dry_run, TORCH_KERNELS, all_layers)
    dry_run.check_all_used()

    layer_ids = layer_ids or all_layers
    total = sum(sizes) * len(layer_ids) // len(all_layers)  # for a stage, an estimate
    weights = Weights(checkpoint.weight_files, dtype, device)
    with ProgressBar(total=total, desc="Loading weights", unit="B", unit_scale=True) as bar:
        weights.on_read = bar.update
        return family(config, weights, kernels, layer_ids)
