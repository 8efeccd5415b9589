"""Each setting of config.json that is not implemented is refused by name."""

import pytest

from tests.checkpoints import LLAMA3, edit_config, refusal

WINDOW = {"use_sliding_window": True, "sliding_window": 8}


def llama3(**changed):
    return {"rope_scaling": {"rope_type": "llama3", **LLAMA3, **changed}}


@pytest.mark.parametrize(
    ("family", "settings", "cause"),
    [
        ("llama", {"model_type": "mixtral"}, "'mixtral' is not supported; use one of llama, "),
        ("llama", {"model_type": None}, "model_type=None"),
        ("llama", {"model_type": ["llama"]}, "model_type"),
        ("llama", {"architectures": ["LlamaForSequenceClassification"]}, "use a LlamaForCausalLM"),
        ("gpt2", {"architectures": ["GPT2DoubleHeadsModel"]}, "GPT2DoubleHeadsModel"),
        ("qwen2", {"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "auto_map.*never run"),
        ("llama", {"quantization_config": {"quant_method": "gptq"}}, "quantised.*original"),
        ("llama", {"quantization": {"bits": 4}}, "quantised"),
        ("qwen3", {"is_causal": False}, "is_causal"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
        ("gpt2", {"is_encoder_decoder": True}, "is_encoder_decoder"),
        ("llama", {"hidden_act": "mish"}, "activation 'mish'.*silu"),
        ("gpt2", {"activation_function": "mish"}, "activation 'mish'"),
        ("qwen2", {"rope_scaling": {"type": "yarn", "factor": 4.0}}, "RoPE type 'yarn'"),
        ("llama", {"rope_scaling": {"type": "linear", "factor": 2.0}}, "RoPE type 'linear'"),
        ("llama", {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, "type 'dynamic'"),
        # transformers 5.17 cannot parse this one at all.
        ("qwen3", {"rope_parameters": {"full_attention": {"rope_theta": 5.0}}}, "RoPE|config.json"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5"),
        ("llama", llama3(partial_rotary_factor=0.5), "partial_rotary_factor=0.5"),
        ("qwen2", WINDOW | {"max_window_layers": 1}, "active sliding window"),
        ("qwen3", WINDOW | {"layer_types": ["sliding_attention"] * 2}, "active sliding window"),
        ("mistral", {"sliding_window": 4095}, "active sliding window"),
        ("llama", {"sliding_window": 8}, "active sliding window"),
        ("qwen3", {"layer_types": ["full_attention", "linear_attention"]}, "linear_attention"),
        ("llama", {"attention_chunk_size": 8}, "attention_chunk_size"),
        ("llama", {"per_layer_config": {"1": {"rms_norm_eps": 0.1}}}, "per_layer_config"),
        ("llama", {"transformers_weights": "other.safetensors"}, "transformers_weights"),
        ("llama", {"configuration_files": ["config.5.0.json"]}, "configuration_files"),
        # Values that no model could have.
        ("llama", {"hidden_size": "64"}, "hidden_size"),
        ("llama", {"num_hidden_layers": 0}, "num_hidden_layers=0"),
        ("llama", {"num_key_value_heads": 3}, "multiple of num_key_value_heads=3"),
        ("llama", {"head_dim": -2}, "head_dim=-2"),
        ("gpt2", {"n_head": 5}, "multiple of n_head=5"),
        ("llama", {"rope_parameters": None, "rope_theta": -1.0}, "rope_theta=-1"),
        ("llama", {"rope_scaling": {"rope_type": "llama3"}}, "factor"),
        ("llama", llama3(factor=0), "factor=0"),
        ("llama", llama3(low_freq_factor=9.0), "below low_freq_factor"),
    ],
    ids=lambda value: ",".join(value) if isinstance(value, dict) else None,
)
def test_refused_settings(copy_of, family, settings, cause):
    folder = copy_of(family)
    edit_config(folder, "layer_types", **settings)
    assert f"config.json of {folder}" in refusal(folder, ValueError, cause)
