"""All that a worker is told when it starts."""

from pathlib import Path

from msgspec import Struct

from tinyengine.config import EngineConfig
from tinyengine.loading.checkpoint import Checkpoint
from tinyengine.models.config import ModelConfig


class Job(Struct, kw_only=True):
    stage: int
    local_stage: int  # among those on its machine
    num_local_stages: int
    num_threads: int
    parent_pid: int
    store_file: str | None  # None under torchrun
    config: EngineConfig
    # The checkpoint, already opened: that spares each worker the import of transformers.
    model_config: ModelConfig
    weight_files: list[str]

    def checkpoint(self) -> Checkpoint:
        files = tuple(map(Path, self.weight_files))
        return Checkpoint(files[0].parent, self.model_config, files)
