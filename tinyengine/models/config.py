"""A model's shape and settings. Each family's file reads them from its config.json."""

from dataclasses import dataclass
from typing import Any

from tinyengine.models.refusals import SIZES


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """Where transformers has one name for all families, that is the name here."""

    model_type: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int  # the width inside the MLP
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    max_position_embeddings: int
    tie_word_embeddings: bool
    norm_eps: float
    activation: str

    # Llama and its relatives.
    rope_parameters: dict[str, Any] | None = None
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False  # RMSNorm on each query and key head

    # GPT-2.
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False


def common_settings(theirs: Any) -> dict[str, Any]:
    """From transformers' config, the fields that every family has under the same names."""
    return {name: getattr(theirs, name) for name in ("model_type", "tie_word_embeddings", *SIZES)}
