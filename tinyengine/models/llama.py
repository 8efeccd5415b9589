"""Llama, and its two near relatives: Qwen2 adds biases to Q, K and V; Qwen3 normalises Q and K."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from tinyengine.attention.backend import Attend
from tinyengine.kernels.interface import ACTIVATIONS, Kernels
from tinyengine.models.base import Model, Weights
from tinyengine.models.layers import AddNorm, Embedding, Linear, rope_frequencies


class Llama(Model):
    def __init__(self, config: Any, weights: Weights, kernels: Kernels, layer_ids: range) -> None:
        super().__init__(config, weights, kernels, layer_ids)
        if self.is_first:
            table = weights.raw("embed_tokens.weight", self.vocab_size, self.hidden_size)
            self.embedding = Embedding(table, self.dtype)
        self.frequencies = rope_frequencies(config.rope_parameters, self.head_dim).to(self.device)
        self.layers = [LlamaLayer(self, weights, f"layers.{i}") for i in layer_ids]
        if self.is_last:
            self.norm = _load_norm(self, weights, "norm")
            self.head = self._load_head(weights, "embed_tokens.weight")

    def embed(self, input_ids: Tensor, positions: Tensor) -> Tensor:
        return self.embedding(input_ids)

    def run_layers(self, hidden: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        rotation, update = self.kernels.rotation(positions, self.frequencies, self.dtype), None
        for index, layer in enumerate(self.layers):
            hidden, update = layer(hidden, update, rotation, partial(attend, index))
        return hidden if update is None else hidden + update


class LlamaLayer:
    def __init__(self, model: Model, weights: Weights, prefix: str) -> None:
        config, hidden, head_dim = model.config, model.hidden_size, model.head_dim
        q, kv = model.num_heads * head_dim, model.num_kv_heads * head_dim
        self.kernels, self.eps, inner = model.kernels, config.rms_norm_eps, config.intermediate_size
        self.heads = [model.num_heads, model.num_kv_heads, model.num_kv_heads]

        def linear(block: str, inputs: int, has_bias: bool, **outputs: int) -> Linear:
            """Projections of the same input are stacked: one wide product beats several."""
            parts = {f"{prefix}.{block}.{name}_proj": size for name, size in outputs.items()}
            weight = weights.stack({f"{part}.weight": n for part, n in parts.items()}, inputs)
            biases = {f"{part}.bias": n for part, n in parts.items()}
            bias = weights.stack(biases).to(model.dtype) if has_bias else None
            return Linear(self.kernels, weight, bias, model.dtype)

        family = config.model_type
        qkv_bias = family == "qwen2" or config.attention_bias
        out_bias = family != "qwen2" and config.attention_bias
        mlp_bias = family == "llama" and config.mlp_bias
        self.attention_norm = _load_norm(model, weights, f"{prefix}.input_layernorm")
        self.qkv = linear("self_attn", hidden, qkv_bias, q=q, k=kv, v=kv)
        self.qk_norms = None
        if family == "qwen3":
            norms = {f"{prefix}.self_attn.{name}_norm.weight": head_dim for name in "qk"}
            self.qk_norms = weights.stack(norms).to(model.dtype).view(2, head_dim)
        self.out = linear("self_attn", q, out_bias, o=hidden)
        self.mlp_norm = _load_norm(model, weights, f"{prefix}.post_attention_layernorm")
        self.gate_up = linear("mlp", hidden, mlp_bias, gate=inner, up=inner)
        self.down = linear("mlp", inner, mlp_bias, down=hidden)
        self.activation = ACTIVATIONS[config.hidden_act]

    def __call__(
        self, hidden: Tensor, update: Tensor | None, rotation: Tensor, attend: Callable[..., Tensor]
    ) -> tuple[Tensor, Tensor]:
        """Takes and returns the residual stream [T, hidden], and what is yet to be added to it."""
        hidden, x = self.attention_norm(hidden, update)
        qkv = self.qkv(x).view(len(x), sum(self.heads), -1)
        query, key, value = qkv.split_with_sizes(self.heads, dim=1)  # each [T, heads, head_dim]
        query, key = self.kernels.norm_rotate(query, key, rotation, self.qk_norms, self.eps)
        hidden, x = self.mlp_norm(hidden, self.out(attend(query, key, value).flatten(1)))
        return hidden, self.down(self.kernels.activate(self.gate_up(x), self.activation, True))


def _load_norm(model: Model, weights: Weights, name: str) -> AddNorm:
    weight = weights.take(f"{name}.weight", model.hidden_size)
    return AddNorm(model.kernels, weight, None, model.config.rms_norm_eps)
