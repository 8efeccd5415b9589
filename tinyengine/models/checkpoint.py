"""Find a checkpoint, and read everything in it but the weights."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download

from tinyengine.models.layers import ACTIVATIONS
from tinyengine.progress import ProgressBar

FAMILIES = ("llama", "qwen2", "qwen3", "gpt2")
TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    config: Any  # transformers' own
    weight_files: tuple[Path, ...]
    eos_token_ids: tuple[int, ...]

    def max_model_len(self, requested: int | None) -> int:
        limit: int = self.config.max_position_embeddings
        if requested and requested > limit:
            raise ValueError(f"max_model_len={requested} is over this model's limit of {limit}")
        return requested or limit

    def load_tokenizer(self) -> Any:
        """None for a folder without one, which then takes token ids only."""
        from transformers import AutoTokenizer

        if not any((self.folder / name).exists() for name in TOKENIZER_FILES):
            return None
        return AutoTokenizer.from_pretrained(self.folder, trust_remote_code=False)


def open_checkpoint(model: str | os.PathLike[str]) -> Checkpoint:
    """`model` is a folder or a Hub id."""
    from transformers import AutoConfig  # slow to import, so not before it is needed

    if not isinstance(model, str | os.PathLike):
        raise TypeError(f"model must be a Hub id or a folder, not {type(model).__name__}")
    folder = Path(model).expanduser().resolve()
    if not folder.is_dir():
        folder = _download(str(model))
    settings = json.loads((folder / "config.json").read_text())
    if (family := settings.get("model_type")) not in FAMILIES:
        raise ValueError(f"architecture {family!r} is not supported; use {', '.join(FAMILIES)}")
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    _check_supported(config)
    return Checkpoint(folder, config, _weight_files(folder), _eos_token_ids(folder, config))


def _download(repo_id: str) -> Path:
    wanted = ["*.json", "model*.safetensors", "merges.txt", "tokenizer.model", "*.jinja"]
    try:
        return Path(snapshot_download(repo_id, allow_patterns=wanted, tqdm_class=ProgressBar))
    except (OSError, ValueError) as error:
        raise OSError(f"{repo_id!r} is neither a folder nor a Hub model within reach") from error


def _check_supported(config: Any) -> None:
    if config.model_type == "gpt2":
        activation = config.activation_function
    else:
        activation = config.hidden_act
        if (rope_type := config.rope_parameters["rope_type"]) not in ("default", "llama3"):
            raise ValueError(f"RoPE type {rope_type!r} is not supported; use default or llama3")
    if activation not in ACTIVATIONS:
        raise ValueError(f"activation {activation!r} is not supported")


def _weight_files(folder: Path) -> tuple[Path, ...]:
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if single.exists():
        return (single,)
    if not index.exists():
        raise FileNotFoundError(f"{folder} has no model.safetensors")
    shards = set(json.loads(index.read_text())["weight_map"].values())
    return tuple(folder / name for name in sorted(shards))


def _eos_token_ids(folder: Path, config: Any) -> tuple[int, ...]:
    file = folder / "generation_config.json"
    ids = json.loads(file.read_text()).get("eos_token_id") if file.exists() else None
    ids = config.eos_token_id if ids is None else ids
    return () if ids is None else (ids,) if isinstance(ids, int) else tuple(ids)
