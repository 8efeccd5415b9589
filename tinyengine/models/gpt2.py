"""GPT-2: learned positions, LayerNorm, and one key head for each query head."""

from typing import Any

from torch import Tensor

from tinyengine.attention.backend import Attend
from tinyengine.models.base import Model, Weights
from tinyengine.models.layers import ACTIVATIONS, Embedding, LayerNorm
from tinyengine.models.linear import Linear


class GPT2(Model):
    def __init__(self, config: Any, weights: Weights, layer_ids: range) -> None:
        super().__init__(config, weights, layer_ids)
        if self.is_first:
            tokens = weights.raw("wte.weight", self.vocab_size, self.hidden_size)
            positions = weights.raw("wpe.weight", config.n_positions, self.hidden_size)
            self.token_embedding = Embedding(tokens, self.dtype)
            self.position_embedding = Embedding(positions, self.dtype)
        self.layers = [GPT2Layer(config, weights, i) for i in layer_ids]
        if self.is_last:
            self.norm = _load_norm(config, weights, "ln_f")
            self.head = self._load_head(weights, "wte.weight")

    def embed(self, input_ids: Tensor, positions: Tensor) -> Tensor:
        return self.token_embedding(input_ids) + self.position_embedding(positions)

    def run_layers(self, hidden: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        for index, layer in enumerate(self.layers):
            query, key, value = layer.before_attention(hidden)
            hidden = layer.after_attention(hidden, attend(index, query, key, value))
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        return self.head(self.norm(hidden))


class GPT2Layer:
    def __init__(self, config: Any, weights: Weights, layer_id: int) -> None:
        prefix = f"h.{layer_id}"

        def linear(name: str, inputs: int, outputs: int) -> Linear:
            weight = weights.raw(f"{prefix}.{name}.weight", inputs, outputs)  # stored transposed
            bias = weights.take(f"{prefix}.{name}.bias", outputs)
            return weights.make_linear(weight.T.contiguous(), bias, weights.dtype)

        hidden, inner = config.n_embd, config.n_inner or 4 * config.n_embd
        self.heads = config.n_head
        # Attention divides by sqrt(head_dim). A config that wants otherwise rescales the query.
        self.query_scale = 1.0 if config.scale_attn_weights else (hidden // self.heads) ** 0.5
        if config.scale_attn_by_inverse_layer_idx:
            self.query_scale /= layer_id + 1
        self.attention_norm = _load_norm(config, weights, f"{prefix}.ln_1")
        self.qkv = linear("attn.c_attn", hidden, 3 * hidden)
        self.out = linear("attn.c_proj", hidden, hidden)
        self.mlp_norm = _load_norm(config, weights, f"{prefix}.ln_2")
        self.up = linear("mlp.c_fc", hidden, inner)
        self.down = linear("mlp.c_proj", inner, hidden)
        self.activation = ACTIVATIONS[config.activation_function]

    def before_attention(self, hidden: Tensor) -> tuple[Tensor, ...]:
        """[T, hidden] -> query, key and value, each [T, heads, head_dim]"""
        qkv = self.qkv(self.attention_norm(hidden)).view(len(hidden), 3, self.heads, -1)
        query, key, value = qkv.unbind(1)
        return (query if self.query_scale == 1 else query * self.query_scale), key, value

    def after_attention(self, hidden: Tensor, attended: Tensor) -> Tensor:
        hidden = hidden + self.out(attended.flatten(1))
        return hidden + self.down(self.activation(self.up(self.mlp_norm(hidden))))


def _load_norm(config: Any, weights: Weights, name: str) -> LayerNorm:
    weight, bias = (weights.take(f"{name}.{part}", config.n_embd) for part in ("weight", "bias"))
    return LayerNorm(weight, bias, config.layer_norm_epsilon)
