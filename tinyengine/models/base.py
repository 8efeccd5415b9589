"""What the runner asks of a model."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from tinyengine.attention.backend import Attend
from tinyengine.kernels.interface import Kernels
from tinyengine.models.config import ModelConfig
from tinyengine.models.layers import AddNorm, Head

HEAD = "lm_head.weight"


class Weights(Protocol):
    """A checkpoint's tensors by name. `take` gives one in the model's dtype, `raw` as stored."""

    dtype: torch.dtype
    device: torch.device

    def take(self, name: str, *shape: int) -> Tensor: ...
    def raw(self, name: str, *shape: int) -> Tensor: ...
    def stack(self, sizes: dict[str, int], *shape: int) -> Tensor: ...
    def rename(self, old: str, new: str) -> None: ...
    def __contains__(self, name: str) -> bool: ...


class Model(ABC):
    """A decoder in three parts. A pipeline stage holds only the parts that its layers need.

    There is no training, so these are plain objects. Each takes its tensors from the checkpoint
    as it is built, and so no weight can be left at an initial value.
    """

    embedding_name: str  # in a checkpoint
    norm: AddNorm
    head: Head

    def __init__(
        self, config: ModelConfig, weights: Weights, kernels: Kernels, layer_ids: range
    ) -> None:
        self.config = config
        self.kernels = kernels
        self.dtype, self.device = weights.dtype, weights.device
        self.layer_ids = layer_ids
        self.is_first = layer_ids.start == 0
        self.is_last = layer_ids.stop == config.num_hidden_layers
        self.vocab_size, self.hidden_size = config.vocab_size, config.hidden_size
        # A tied pair is stored once, under either of its names.
        if config.tie_word_embeddings and self.embedding_name not in weights and HEAD in weights:
            weights.rename(HEAD, self.embedding_name)

    @abstractmethod
    def embed(self, input_ids: Tensor, positions: Tensor) -> Tensor:
        """[T], [T] -> [T, hidden]"""

    @abstractmethod
    def run_layers(self, hidden: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """[T, hidden] -> [T, hidden]"""

    def logits(self, hidden: Tensor) -> Tensor:
        """[..., hidden] -> [..., vocab], for just the tokens that are sampled from."""
        _, x = self.norm(hidden.reshape(-1, hidden.shape[-1]), None)
        return self.head(x).view(*hidden.shape[:-1], self.vocab_size)

    def _load_head(self, weights: Weights) -> Head:
        """A stored head is used even if the config says that it is tied, as in transformers."""
        tied = self.config.tie_word_embeddings and HEAD not in weights
        name = self.embedding_name if tied else HEAD
        weight = weights.raw(name, self.vocab_size, self.hidden_size)
        return Head(self.kernels, weight, self.dtype)


class Family(NamedTuple):
    """One `model_type` of transformers."""

    model: type[Model]
    architectures: tuple[str, str]  # that can predict a token: with a head, and tied without
    read: Callable[[Any], ModelConfig]  # from transformers' config
