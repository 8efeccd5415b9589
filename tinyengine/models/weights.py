"""Read a checkpoint's tensors one at a time, checking each against what the model expects."""

import re
from collections.abc import Iterable
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

# Buffers that older versions of transformers saved beside the weights. They are recomputed here.
NOT_WEIGHTS = re.compile(r".*\.(attn\.bias|attn\.masked_bias|rotary_emb\.inv_freq)|rotary_emb\..*")
FLOAT_TYPES = {"F16": torch.half, "BF16": torch.bfloat16, "F32": torch.float, "F64": torch.double}


class Weights:
    """On the meta device nothing is read, so a whole model can be checked in a moment."""

    def __init__(self, files: Iterable[Path], dtype: torch.dtype, device: torch.device) -> None:
        self.dtype, self.device = dtype, device
        self.locations: dict[str, tuple[Path, str]] = {}  # our name -> file, name in the file
        for file in files:
            try:
                with safe_open(file, "pt") as tensors:
                    keys = tensors.keys()
            except SafetensorError as error:
                raise ValueError(f"{file} is damaged or cut off ({error})") from error
            for key in keys:
                name = key.removeprefix("model.").removeprefix("transformer.")
                if not NOT_WEIGHTS.fullmatch(name):
                    self.locations[name] = (file, key)
        self.unused = set(self.locations)

    def __contains__(self, name: str) -> bool:
        return name in self.locations

    def take(self, name: str, *shape: int) -> Tensor:
        """A tensor on the model's device, in the model's dtype."""
        return self.raw(name, *shape).to(self.dtype)

    def raw(self, name: str, *shape: int) -> Tensor:
        """A tensor on the model's device, in the dtype that it was saved in."""
        if name not in self:
            raise ValueError(f"the checkpoint has no tensor {name}, which its config calls for")
        self.unused.discard(name)
        file, key = self.locations[name]
        with safe_open(file, "pt") as tensors:
            stored = tensors.get_slice(key)
            found, kind = tuple(stored.get_shape()), stored.get_dtype()
            if kind not in FLOAT_TYPES:
                raise ValueError(f"{key} is {kind}: quantised weights are not supported")
            if found != shape:
                raise ValueError(f"{key} has shape {found}, but the config calls for {shape}")
            if self.device.type == "meta":
                return torch.empty(shape, dtype=FLOAT_TYPES[kind], device="meta")
            # A copy, since the tensor maps a file that someone may overwrite while we run.
            return tensors.get_tensor(key).to(self.device, copy=True)
