"""Llama, and its two near relatives: Qwen2 adds biases to Q, K and V; Qwen3 normalises Q and K."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tinyengine.attention.backend import Attend
from tinyengine.models.base import Model, Weights
from tinyengine.models.layers import ACTIVATIONS, Embedding, RMSNorm, RotaryEmbedding
from tinyengine.models.linear import Linear


class Llama(Model):
    def __init__(self, config: Any, weights: Weights, layer_ids: range) -> None:
        super().__init__(config, weights, layer_ids)
        if self.is_first:
            table = weights.raw("embed_tokens.weight", self.vocab_size, self.hidden_size)
            self.embedding = Embedding(table, self.dtype)
        self.rotary = RotaryEmbedding(config.rope_parameters, self.head_dim, self.device)
        self.layers = [LlamaLayer(self, weights, f"layers.{i}") for i in layer_ids]
        if self.is_last:
            self.norm = RMSNorm(weights.take("norm.weight", self.hidden_size), config.rms_norm_eps)
            self.head = self._load_head(weights, "embed_tokens.weight")

    def embed(self, input_ids: Tensor, positions: Tensor) -> Tensor:
        return self.embedding(input_ids)

    def run_layers(self, hidden: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        rotate = self.rotary.at(positions, self.dtype)
        for index, layer in enumerate(self.layers):
            query, key, value = layer.before_attention(hidden, rotate)
            hidden = layer.after_attention(hidden, attend(index, query, key, value))
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        return self.head(self.norm(hidden))


class LlamaLayer:
    def __init__(self, model: Model, weights: Weights, prefix: str) -> None:
        config, hidden, head_dim = model.config, model.hidden_size, model.head_dim
        self.heads, self.kv_heads = model.num_heads, model.num_kv_heads
        q, kv, inner = self.heads * head_dim, self.kv_heads * head_dim, config.intermediate_size

        def norm(name: str, size: int) -> RMSNorm:
            return RMSNorm(weights.take(f"{prefix}.{name}.weight", size), config.rms_norm_eps)

        def linear(block: str, inputs: int, bias: bool, **outputs: int) -> Linear:
            """Projections of the same input are stacked: one wide product beats several."""
            parts = {f"{prefix}.{block}.{name}_proj": size for name, size in outputs.items()}
            weight = torch.cat([weights.raw(f"{p}.weight", n, inputs) for p, n in parts.items()])
            biases = [weights.take(f"{p}.bias", n) for p, n in parts.items() if bias]
            return weights.make_linear(weight, torch.cat(biases) if bias else None, model.dtype)

        family = config.model_type
        qkv_bias = family == "qwen2" or config.attention_bias
        out_bias = family != "qwen2" and config.attention_bias
        mlp_bias = family == "llama" and config.mlp_bias
        self.attention_norm = norm("input_layernorm", hidden)
        self.qkv = linear("self_attn", hidden, qkv_bias, q=q, k=kv, v=kv)
        self.q_norm = norm("self_attn.q_norm", head_dim) if family == "qwen3" else None
        self.k_norm = norm("self_attn.k_norm", head_dim) if family == "qwen3" else None
        self.out = linear("self_attn", q, out_bias, o=hidden)
        self.mlp_norm = norm("post_attention_layernorm", hidden)
        self.gate_up = linear("mlp", hidden, mlp_bias, gate=inner, up=inner)
        self.down = linear("mlp", inner, mlp_bias, down=hidden)
        self.activation = ACTIVATIONS[config.hidden_act]

    def before_attention(
        self, hidden: Tensor, rotate: Callable[[Tensor], Tensor]
    ) -> tuple[Tensor, Tensor, Tensor]:
        """[T, hidden] -> query [T, heads, head_dim], key and value [T, kv_heads, head_dim]"""
        sizes = [self.heads, self.kv_heads, self.kv_heads]
        qkv = self.qkv(self.attention_norm(hidden)).view(len(hidden), sum(sizes), -1)
        query, key, value = qkv.split_with_sizes(sizes, dim=1)
        if self.q_norm and self.k_norm:
            query, key = self.q_norm(query), self.k_norm(key)
        return rotate(query), rotate(key), value

    def after_attention(self, hidden: Tensor, attended: Tensor) -> Tensor:
        hidden = hidden + self.out(attended.flatten(1))
        gate, up = self.gate_up(self.mlp_norm(hidden)).chunk(2, dim=-1)
        return hidden + self.down(self.activation(gate) * up)
