"""What the runner asks of a model."""

from abc import ABC, abstractmethod
from typing import Any, Protocol

import torch
from torch import Tensor

from tinyengine.attention.backend import Attend
from tinyengine.kernels.interface import Kernels
from tinyengine.models.layers import AddNorm, Linear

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


def head_sizes(config: Any) -> tuple[int, int, int]:
    """The number of query heads, the number of key and value heads, and the size of each."""
    heads, head_dim = config.num_attention_heads, config.hidden_size // config.num_attention_heads
    if config.model_type == "gpt2":
        return heads, heads, head_dim
    return heads, config.num_key_value_heads, getattr(config, "head_dim", None) or head_dim


class Model(ABC):
    """A decoder in three parts. A pipeline stage holds only the parts that its layers need.

    There is no training, so these are plain objects. Each takes its tensors from the checkpoint
    as it is built, and so no weight can be left at an initial value.
    """

    norm: AddNorm
    head: Linear

    def __init__(self, config: Any, weights: Weights, kernels: Kernels, layer_ids: range) -> None:
        self.config = config  # transformers' own
        self.kernels = kernels
        self.dtype, self.device = weights.dtype, weights.device
        self.layer_ids = layer_ids
        self.is_first = layer_ids.start == 0
        self.is_last = layer_ids.stop == config.num_hidden_layers
        self.vocab_size: int = config.vocab_size
        self.hidden_size: int = config.hidden_size
        self.num_heads, self.num_kv_heads, self.head_dim = head_sizes(config)
        embedding_name = "wte.weight" if config.model_type == "gpt2" else "embed_tokens.weight"
        # A tied pair is stored once, under either of its names.
        if config.tie_word_embeddings and embedding_name not in weights and HEAD in weights:
            weights.rename(HEAD, embedding_name)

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

    def _load_head(self, weights: Weights, embedding_name: str) -> Linear:
        """A stored head is used even if the config says that it is tied, as in transformers."""
        tied = self.config.tie_word_embeddings and HEAD not in weights
        name = embedding_name if tied else HEAD
        weight = weights.raw(name, self.vocab_size, self.hidden_size)
        return Linear(self.kernels, weight, None, self.dtype)
