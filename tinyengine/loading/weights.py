"""Read a checkpoint's tensors one at a time, checking each against what the model expects."""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from itertools import filterfalse
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from tinyengine.loading.files import damaged, one_line, refuse_lfs_pointer
from tinyengine.models.refusals import MERGE, QUANTISED

# Buffers that older versions of transformers saved beside the weights. They are recomputed here.
NOT_WEIGHTS = re.compile(
    r"(.*\.)?(attn\.bias|attn\.masked_bias|rotary_emb\.\w+|position_ids|_extra_state)"
)
# What torch.compile, DDP, FSDP and activation checkpointing put into the names of a state dict.
WRAPPERS = re.compile(r"\b(?:(?:_orig_mod|module|_(?:fsdp|checkpoint)_wrapped_module)\.)+")
FLOAT_TYPES = {"F16": torch.half, "BF16": torch.bfloat16, "F32": torch.float, "F64": torch.double}
MISMATCH = "check that config.json and the weights come from the same model"


class Weights:
    """On the meta device nothing is read, so a whole model can be checked in a moment."""

    def __init__(self, files: Iterable[Path], dtype: torch.dtype, device: torch.device) -> None:
        self.dtype, self.device = dtype, device
        self.on_read: Callable[[int], object] = lambda num_bytes: None
        self.locations: dict[str, tuple[Path, str]] = {}  # our name -> file, name in the file
        for file in files:
            for key in _weight_types(file):
                name = WRAPPERS.sub("", key).removeprefix("model.").removeprefix("transformer.")
                if name in self:
                    raise ValueError(
                        f"the checkpoint has the tensor {name!r} twice, in {file} and in "
                        f"{self.locations[name][0].name}; save it again, to an empty folder"
                    )
                self.locations[name] = (file, key)
        self.unused = set(self.locations)

    def __contains__(self, name: str) -> bool:
        return name in self.locations

    def rename(self, old: str, new: str) -> None:
        self.locations[new] = self.locations.pop(old)
        self.unused.discard(old)

    def check_all_used(self) -> None:
        if self.unused:
            raise ValueError(
                f"the checkpoint has the tensor {min(self.unused)!r}, which its config has no "
                f"place for ({len(self.unused)} in all); {MISMATCH}"
            )

    def take(self, name: str, *shape: int) -> Tensor:
        """A tensor on the model's device, in the model's dtype."""
        return self.raw(name, *shape).to(self.dtype)

    def stack(self, sizes: dict[str, int], *shape: int) -> Tensor:
        """The raw tensors of these names and lengths, end to end."""
        parts = [self.raw(name, size, *shape) for name, size in sizes.items()]
        if self.device.type == "meta":  # there, `cat` would spend seconds on importing a compiler
            return torch.empty(sum(sizes.values()), *shape, dtype=parts[0].dtype, device="meta")
        return torch.cat(parts)

    def raw(self, name: str, *shape: int) -> Tensor:
        """A tensor on the model's device, in the dtype that it was saved in."""
        if name not in self:
            raise ValueError(
                f"the checkpoint has no tensor {name!r}; {self._explain_missing(name)}"
            )
        self.unused.discard(name)
        file, key = self.locations[name]
        with safe_open(file, "pt") as tensors:
            stored = tensors.get_slice(key)
            found, kind = tuple(stored.get_shape()), stored.get_dtype()
            if found != shape:
                raise ValueError(f"the tensor {key!r} has shape {found}, not {shape}; {MISMATCH}")
            if self.device.type == "meta":
                tensor = torch.empty(shape, dtype=FLOAT_TYPES[kind], device="meta")
            else:  # a copy, since the tensor maps a file that someone may overwrite while we run
                tensor = tensors.get_tensor(key).to(self.device, copy=True)
        self.on_read(tensor.nbytes)
        return tensor

    def _explain_missing(self, name: str) -> str:
        for found, (_, key) in self.locations.items():
            if found.endswith(f".{name}"):
                prefix = key.removesuffix(name).removesuffix("model.").removesuffix("transformer.")
                return (
                    f"it has {key!r}, so save the model without the wrapper that added {prefix!r}"
                )
        return MISMATCH


def stored_dtype(files: Iterable[Path]) -> torch.dtype:
    """The dtype that most of the tensors were saved in. config.json may name another, or none."""
    counts = Counter(kind for file in files for kind in _weight_types(file).values())
    return FLOAT_TYPES[max(counts, key=counts.__getitem__, default="F32")]


def _weight_types(file: Path) -> dict[str, str]:
    """Opening a file reads its header only, and checks that against the file's length."""
    refuse_lfs_pointer(file)
    try:
        with safe_open(file, "pt") as tensors:
            keys = list(filterfalse(NOT_WEIGHTS.fullmatch, tensors.keys()))
            kinds = {key: tensors.get_slice(key).get_dtype() for key in keys}
    except SafetensorError as error:
        raise damaged(file, one_line(error)) from error
    for key, kind in kinds.items():
        if re.search(r"\.(lora_[AB]|base_layer)\.", key):
            raise ValueError(f"the tensor {key!r} in {file} is part of an adapter; {MERGE}")
        if kind not in FLOAT_TYPES:
            raise ValueError(f"the tensor {key!r} in {file} is {kind}: {QUANTISED}")
    return kinds
