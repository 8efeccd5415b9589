"""All that a worker is told when it starts."""

from pathlib import Path
from types import SimpleNamespace
from typing import Any

from msgspec import Struct

from tinyengine.config import EngineConfig
from tinyengine.loading.checkpoint import Checkpoint


class Job(Struct, kw_only=True):
    stage: int
    local_stage: int  # among those on its machine
    num_local_stages: int
    num_threads: int
    parent_pid: int
    store_file: str | None  # None under torchrun
    config: EngineConfig
    # The checkpoint, already opened: that spares each worker the import of transformers.
    model_config: dict[str, Any]
    weight_files: list[str]

    def checkpoint(self) -> Checkpoint:
        files = tuple(map(Path, self.weight_files))
        return Checkpoint(files[0].parent, SimpleNamespace(**self.model_config), files, ())


def plain_config(config: Any) -> dict[str, Any]:
    """transformers' config as a dict, with its aliases, such as GPT-2's `hidden_size`."""
    return config.to_dict() | {alias: getattr(config, alias) for alias in config.attribute_map}
