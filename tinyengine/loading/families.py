"""The model families: which forward pass each one runs, and how its config.json is read."""

from collections.abc import Callable
from typing import Any, NamedTuple

from tinyengine.interrupts import uninterrupted
from tinyengine.loading import refusals
from tinyengine.loading.files import quietly
from tinyengine.models.base import Model
from tinyengine.models.config import ModelConfig
from tinyengine.models.gpt2 import GPT2
from tinyengine.models.llama import Llama


class Family(NamedTuple):
    model: type[Model]
    architectures: tuple[str, str]  # that can predict a token: with a head, and tied without
    read: Callable[[Any], ModelConfig]  # from transformers' config


def _like_llama(theirs: Any, **differences: Any) -> ModelConfig:
    theirs.standardize_rope_params()  # as transformers does again in its model
    refusals.check_multiple(theirs, "num_attention_heads", "num_key_value_heads")
    refusals.check_rope(theirs.rope_parameters, head_dim := getattr(theirs, "head_dim", None))
    return ModelConfig(
        **_common(theirs),
        intermediate_size=theirs.intermediate_size,
        num_key_value_heads=theirs.num_key_value_heads,
        head_dim=head_dim or theirs.hidden_size // theirs.num_attention_heads,
        norm_eps=theirs.rms_norm_eps,
        activation=theirs.hidden_act,
        rope_parameters=dict(theirs.rope_parameters),
        **differences,
    )


def _gpt2(theirs: Any) -> ModelConfig:
    refusals.check_multiple(theirs, "n_embd", "n_head")
    return ModelConfig(
        **_common(theirs),
        intermediate_size=theirs.n_inner or 4 * theirs.n_embd,
        num_key_value_heads=theirs.n_head,
        head_dim=theirs.n_embd // theirs.n_head,
        norm_eps=theirs.layer_norm_epsilon,
        activation=theirs.activation_function,
        scale_attn_weights=theirs.scale_attn_weights,
        scale_attn_by_inverse_layer_idx=theirs.scale_attn_by_inverse_layer_idx,
    )


def _common(theirs: Any) -> dict[str, Any]:
    names = "model_type", "tie_word_embeddings", *refusals.SIZES
    return {name: getattr(theirs, name) for name in names}


FAMILIES = {
    "llama": Family(
        Llama,
        ("LlamaForCausalLM", "LlamaModel"),
        lambda c: _like_llama(
            c, qkv_bias=c.attention_bias, out_bias=c.attention_bias, mlp_bias=c.mlp_bias
        ),
    ),
    "mistral": Family(Llama, ("MistralForCausalLM", "MistralModel"), _like_llama),
    "qwen2": Family(
        Llama, ("Qwen2ForCausalLM", "Qwen2Model"), lambda c: _like_llama(c, qkv_bias=True)
    ),
    "qwen3": Family(
        Llama,
        ("Qwen3ForCausalLM", "Qwen3Model"),
        lambda c: _like_llama(
            c, qkv_bias=c.attention_bias, out_bias=c.attention_bias, qk_norm=True
        ),
    ),
    "gpt2": Family(GPT2, ("GPT2LMHeadModel", "GPT2Model"), _gpt2),
}


def parse_config(settings: dict[str, Any]) -> tuple[ModelConfig, Any]:
    """The content of config.json as our config, and as transformers'."""
    refusals.check_settings(settings, list(FAMILIES))
    family = FAMILIES[settings["model_type"]]
    with uninterrupted():
        from transformers import AutoConfig  # slow to import, so not before it is needed

    with uninterrupted(), quietly():
        theirs = AutoConfig.for_model(**settings)  # it fills in defaults, and knows the old names
        refusals.check_config(theirs, family.architectures)
        config = family.read(theirs)
    refusals.check_activation(config.activation)
    return config, theirs
